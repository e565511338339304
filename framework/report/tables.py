"""The report's words and tables, which the terminal and the page share, and printing them."""

from collections import Counter
from pathlib import Path
from typing import Any

from rich.cells import cell_len

from framework.report.ranking import Comparison, Ranking, text
from framework.report.runs import Run
from framework.terminal.console import console, number

Table = list[list[str]]  # the first row is the header
_MOST_ROWS = 15
_MOST_KEYS = 6


def printable(line: str) -> str:
    """Line breaks and a terminal's control codes are spelt out."""
    return line if line.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def clipped(line: str, width: int) -> str:
    """Cut in the middle, because paths and class names tend to differ at the end."""
    return line if len(line) <= width else f"{line[: width // 2 - 1]}…{line[-(width // 2) :]}"


def brief(value: Any) -> str:
    """A setting for a table or a label. A number that a person could have typed keeps all its digits."""
    full = text(value)
    return number(value) if isinstance(value, float) and len(full) > 10 else clipped(printable(full), 40)


def cell(run: Run, key: str) -> str:
    return brief(run.setting(key)) if key in run.settings or key in run.swept else "-"


def tally(comparison: Comparison) -> str:
    count, statuses = len(comparison.runs), Counter(run.status for run in comparison.runs)
    return f"{count:,} run{'s' * (count != 1)}: " + ", ".join(f"{n:,} {status}" for status, n in statuses.most_common())


def heading(ranking: Ranking) -> str:
    used = {run.checkpoint for run in ranking.runs}
    where = f"each run's {used.pop()} checkpoint" if len(used) == 1 else "the checkpoint that the table names"
    first = "lowest" if ranking.objective.direction == "min" else "highest"
    return f"Ranked by {ranking.objective.metric}, {first} first, at {where}"


def ranking_table(comparison: Comparison, ranking: Ranking) -> Table:
    configurations, keys = ranking.configurations, comparison.keys[:_MOST_KEYS]
    leaders = [each.runs[0] for each in configurations]
    columns = [["#", *(str(place) for place, _ in enumerate(leaders, 1))]]
    columns += [[key, *(cell(run, key) for run in leaders)] for key in keys]
    columns.append([ranking.objective.metric, *(number(each.mean) for each in configurations)])
    if any(len(each.runs) > 1 for each in configurations):
        counts = [(len(each.values), len(each.runs)) for each in configurations]
        columns.append(["± std", *("-" if each.spread is None else f"{each.spread:.2g}" for each in configurations)])
        columns.append(["seeds", *(f"{done}" if done == total else f"{done} of {total}" for done, total in counts)])
    if len({run.checkpoint for run in ranking.runs}) > 1:
        columns.append(["checkpoint", *(run.checkpoint for run in leaders)])
    if not keys or keys != comparison.keys or not all(run.swept for run in leaders):
        columns.append(["best run", *(run.name for run in leaders)])
    return [list(row) for row in zip(*columns)]


def winners(ranking: Ranking) -> dict[str, Run]:
    """A lucky seed can make the best run one of a configuration that is worse on average."""
    best, leader = min(ranking.runs, key=lambda run: run.cost), ranking.runs[0]
    return {"Best run": best} if best is leader else {"Best run": best, "Best run of #1": leader}


def unranked_table(comparison: Comparison) -> Table:
    rows = [["run", "status", "step", "so far", "reason"]]
    for run in comparison.unranked:
        so_far = f"{run.objective.metric} {number(run.value)}" if run.objective and run.value is not None else "-"
        rows.append([run.name, run.status, number(run.step) if run.step else "-", so_far, run.reason])
    return rows


def _lines(table: Table) -> list[str]:
    rows = [[clipped(printable(each), 240) for each in row] for row in table[: _MOST_ROWS + 1]]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    lines = ["".join(f"  {each}{' ' * (width - cell_len(each))}" for each, width in zip(row, widths)) for row in rows]
    if len(rows) < len(table):
        lines.append(f"  and {len(table) - len(rows):,} more, in the report")
    return [line.rstrip() for line in lines]


def show(comparison: Comparison) -> None:
    lines = ["", tally(comparison)]
    for ranking in comparison.rankings:
        lines += ["", printable(f"{heading(ranking)}:"), *_lines(ranking_table(comparison, ranking))]
        lines += [printable(f"{label}: {run.directory}") for label, run in winners(ranking).items()]
    if comparison.unranked:
        lines += ["", "Not ranked:", *_lines(unranked_table(comparison)), ""]
    console.print("\n".join(lines))


def announce(path: Path) -> None:
    console.print(printable(f"Report: {path}"))
