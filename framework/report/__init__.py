"""Tables and plots of runs and sweeps. Nothing here imports torch."""

from pathlib import Path

from framework.core.errors import require
from framework.core.files import write_text
from framework.report.find import find_runs
from framework.report.page import page
from framework.report.ranking import Comparison
from framework.report.summary import summary_csv
from framework.report.tables import announce, show, winners


def best_run(sweep: Path) -> Path:
    rankings = Comparison(find_runs([sweep])).rankings
    require(rankings, f"{sweep} is a sweep with no finished run. Continue it with resume={sweep}.")
    require(len(rankings) == 1, f"The runs of {sweep} have different objectives. Give the directory of one of them.")
    return winners(rankings[0])["Best run"].directory


def conclude(directory: Path, write: bool) -> None:
    """Print a sweep's ranking. With `write`, also bring its summary.csv and report.html up to date."""
    comparison = Comparison(find_runs([directory]))
    show(comparison)
    if write:
        write_text(directory / "summary.csv", summary_csv(comparison))
        write_text(directory / "report.html", page(comparison, directory.resolve().name))
    announce(directory / "report.html")
