"""Ranking runs and sweeps, and showing them in tables and plots. Nothing here imports torch."""

from pathlib import Path

from framework.core.errors import require
from framework.core.files import write_text
from framework.report.page import render_page
from framework.report.ranking import Comparison, find_runs
from framework.report.tables import print_location, print_rankings, summary_csv
from framework.rundir.directory import SweepDir


def best_run(sweep: Path) -> Path:
    """Return the directory of the run with the best score in a sweep."""
    rankings = Comparison(find_runs([sweep])).rankings
    require(rankings, f"{sweep} is a sweep with no finished run. Continue it with resume={sweep}.")
    require(len(rankings) == 1, f"The runs of {sweep} have different objectives. Give the directory of one of them.")
    return rankings[0].best_run.directory


def conclude(directory: Path, write: bool) -> None:
    """Print a sweep's ranking. With `write`, also bring its summary.csv and report.html up to date."""
    sweep = SweepDir(directory)
    comparison = Comparison(find_runs([directory]))
    print_rankings(comparison)
    if write:
        write_text(sweep.summary, summary_csv(comparison))
        write_text(sweep.report, render_page(comparison, title=directory.resolve().name))
    print_location(sweep.report)
