"""Tables and plots of runs and sweeps. Nothing here imports torch."""

from pathlib import Path

from framework.core.files import write_text
from framework.report.find import find_runs
from framework.report.page import page
from framework.report.ranking import Comparison
from framework.report.summary import summary_csv
from framework.report.tables import announce, show


def conclude(directory: Path, write: bool) -> None:
    """Print a sweep's ranking. With `write`, also bring its summary.csv and report.html up to date."""
    comparison = Comparison(find_runs([directory]))
    show(comparison)
    if write:
        write_text(directory / "summary.csv", summary_csv(comparison))
        write_text(directory / "report.html", page(comparison, directory.resolve().name))
    announce(directory / "report.html")
