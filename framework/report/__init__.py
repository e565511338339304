"""Tables and plots of runs and sweeps."""

from pathlib import Path


def conclude(directory: Path, write: bool) -> None:
    """Print a sweep's ranking. With `write`, also bring its summary.csv and report.html up to date."""
