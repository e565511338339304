"""Compare runs and sweeps: `python -m framework.report DIR [DIR ...]`."""

import argparse
import sys
from pathlib import Path

from framework.core.errors import EXIT_STATUS, ConfigError, RunError, require
from framework.core.files import write_text
from framework.report.page import render_page
from framework.report.ranking import Comparison, find_runs
from framework.report.tables import print_location, print_rankings
from framework.rundir.directory import SweepDir
from framework.terminal.console import errors


def _report(directories: list[Path], output: Path | None) -> None:
    comparison = Comparison(find_runs(directories))
    if output is None:
        output = directories[0] if len(directories) == 1 else Path()
    if output.is_dir():
        output = SweepDir(output).report  # The page has the same name in any kind of directory.
    require(output.suffix in (".html", ".htm"), f"--output must be a directory or an .html file, not {output}.")
    require(output.parent.is_dir(), f"--output cannot be {output}, because {output.parent} is not a directory.")
    print_rankings(comparison)
    page = render_page(comparison, title=", ".join(directory.resolve().name for directory in directories))
    try:
        write_text(output, page)
    except RunError as error:
        raise RunError(f"{error}. Choose another place with --output.") from error
    print_location(output)


def main() -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m framework.report",
        description="Rank runs and sweeps, finished or not, and plot them in one HTML file that needs no network.",
    )
    parser.add_argument("directories", metavar="DIR", type=Path, nargs="+", help="a run, a sweep, or a folder of them")
    output_help = "the file to write (default: report.html in DIR, or with several in the working directory)"
    parser.add_argument("--output", metavar="PATH", type=Path, help=output_help)
    arguments = parser.parse_args()
    try:
        _report(arguments.directories, arguments.output)
    except (RunError, OSError) as error:
        errors.print(f"Error: {error}", style="red")
        return EXIT_STATUS["refused" if isinstance(error, ConfigError) else "failed"]
    return 0


if __name__ == "__main__":
    sys.exit(main())
