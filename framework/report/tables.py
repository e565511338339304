"""The report's tables and headings, which the terminal and the page share, and a sweep's summary.csv."""

import csv
import io
from collections import Counter
from pathlib import Path

from rich.cells import cell_len

from framework.core.files import escape_formula
from framework.report.ranking import Comparison, Ranking, Run, setting_text
from framework.terminal.console import console, number

Table = list[list[str]]  # The first row is the header.
_MOST_PRINTED_ROWS = 15
_MOST_SETTING_COLUMNS = 6


def printable(text: str) -> str:
    """Spell out line breaks and a terminal's control codes as escapes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def clipped(text: str, width: int) -> str:
    """Shorten a text in the middle, because paths and class names tend to differ at the end."""
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"


def short_setting(value: object) -> str:
    """Return a setting's value for a table or a label. A number that a person could have typed keeps all its digits."""
    text = setting_text(value)
    return number(value) if isinstance(value, float) and len(text) > 10 else clipped(printable(text), 40)


def setting_cell(run: Run, key: str) -> str:
    """Return a run's value for a key in short, or a dash if the run has no such key."""
    return short_setting(run.setting(key)) if key in run.settings or key in run.swept else "-"


def status_counts(comparison: Comparison) -> str:
    """Return a line such as `5 runs: 4 completed, 1 failed`."""
    total = "1 run" if len(comparison.runs) == 1 else f"{len(comparison.runs):,} runs"
    counts = Counter(run.status for run in comparison.runs)
    return f"{total}: " + ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def heading(ranking: Ranking) -> str:
    """Say by which metric, in which order and at which checkpoint the runs are ranked."""
    checkpoints = {run.checkpoint for run in ranking.runs}
    where = "the checkpoint that the table names"
    if len(checkpoints) == 1:
        where = f"each run's {checkpoints.pop()} checkpoint"
    first = "lowest" if ranking.objective.direction == "min" else "highest"
    return f"Ranked by {ranking.objective.metric}, {first} first, at {where}"


def ranking_table(comparison: Comparison, ranking: Ranking) -> Table:
    """Return a row for each configuration, with only the columns that tell the reader something."""
    configurations = ranking.configurations
    best_runs = [configuration.best_run for configuration in configurations]
    keys = comparison.naming_keys[:_MOST_SETTING_COLUMNS]
    columns = [["#", *(str(rank) for rank in range(1, len(configurations) + 1))]]
    columns += [[key, *(setting_cell(run, key) for run in best_runs)] for key in keys]
    columns.append([ranking.objective.metric, *(number(each.mean) for each in configurations)])
    if any(len(each.runs) > 1 for each in configurations):
        counts = [(len(each.scores), len(each.runs)) for each in configurations]
        columns.append(["± std", *("-" if each.std is None else f"{each.std:.2g}" for each in configurations)])
        columns.append(["seeds", *(f"{done}" if done == total else f"{done} of {total}" for done, total in counts)])
    if len({run.checkpoint for run in ranking.runs}) > 1:
        columns.append(["checkpoint", *(run.checkpoint for run in best_runs)])
    keys_identify_runs = keys and keys == comparison.naming_keys and all(run.swept for run in best_runs)
    if not keys_identify_runs:
        columns.append(["best run", *(run.name for run in best_runs)])
    return [list(row) for row in zip(*columns)]


def winners(ranking: Ranking) -> dict[str, Run]:
    """Return, by their labels, the best run, and the best run of the best configuration if that is another."""
    labelled = {"Best run": ranking.best_run}
    if (of_first := ranking.configurations[0].best_run) is not ranking.best_run:
        labelled["Best run of #1"] = of_first
    return labelled


def unranked_table(comparison: Comparison) -> Table:
    """Return a row for each run without a final score, with its score so far and the reason."""
    rows = [["run", "status", "step", "so far", "reason"]]
    for run in comparison.unranked:
        so_far = f"{run.objective.metric} {number(run.value)}" if run.objective and run.value is not None else "-"
        rows.append([run.name, run.status, number(run.step) if run.step else "-", so_far, run.reason])
    return rows


def print_rankings(comparison: Comparison) -> None:
    """Print each ranking with its winners, and then the runs that have no rank."""
    lines = ["", status_counts(comparison)]
    for ranking in comparison.rankings:
        lines += ["", printable(f"{heading(ranking)}:"), *_aligned_lines(ranking_table(comparison, ranking))]
        lines += [printable(f"{label}: {run.directory}") for label, run in winners(ranking).items()]
    if comparison.unranked:
        lines += ["", "Not ranked:", *_aligned_lines(unranked_table(comparison)), ""]
    console.print("\n".join(lines))


def print_location(page: Path) -> None:
    """Print where the page is."""
    console.print(printable(f"Report: {page}"))


def _aligned_lines(table: Table) -> list[str]:
    rows = [[clipped(printable(cell), 240) for cell in row] for row in table[: _MOST_PRINTED_ROWS + 1]]
    widths = [max(map(cell_len, column)) for column in zip(*rows)]  # `cell_len` counts a wide character as two.
    lines = ["".join(f"  {cell}{' ' * (width - cell_len(cell))}" for cell, width in zip(row, widths)) for row in rows]
    if len(rows) < len(table):
        lines.append(f"  and {len(table) - len(rows):,} more, in the report")
    return [line.rstrip() for line in lines]


def summary_csv(comparison: Comparison) -> str:
    """Return the text of summary.csv, which has a row for each run."""
    metrics = list(dict.fromkeys(name for run in comparison.runs for name in run.metrics))
    before = ["folder", "status", "step"]
    after = ["objective", "objective_metric", "objective_checkpoint", *metrics, "reason"]
    setting_names = [f"config.{key}" if key in before or key in after else key for key in comparison.differing]
    rows: list[list[object]] = [[*before, *setting_names, *after]]
    for run in comparison.runs:
        settings = [None if value is None else setting_text(value) for value in map(run.setting, comparison.differing)]
        score = [run.value, run.objective.metric, run.checkpoint] if run.objective and run.ranked else [None] * 3
        rows.append([run.name, run.status, run.step, *settings, *score, *map(run.metrics.get, metrics), run.reason])
    file = io.StringIO()
    csv.writer(file).writerows(map(escape_formula, row) for row in rows)
    return file.getvalue()
