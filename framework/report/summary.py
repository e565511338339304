"""summary.csv: a row for each job."""

import csv
import io

from framework.core.files import escape_formula
from framework.report.ranking import Comparison, text

_BEFORE = ("folder", "status", "step")
_AFTER = ("objective", "objective_metric", "objective_checkpoint")


def summary_csv(comparison: Comparison) -> str:
    metrics = list(dict.fromkeys(name for run in comparison.runs for name in run.metrics))
    taken = {*_BEFORE, *_AFTER, *metrics, "reason"}
    settings = [f"config.{key}" if key in taken else key for key in comparison.differing]
    rows: list[list[object]] = [[*_BEFORE, *settings, *_AFTER, *metrics, "reason"]]
    for run in comparison.runs:
        values = [None if value is None else text(value) for value in map(run.setting, comparison.differing)]
        score = [run.value, run.objective.metric, run.checkpoint] if run.objective and run.ranked else [None] * 3
        rows.append([run.name, run.status, run.step, *values, *score, *map(run.metrics.get, metrics), run.reason])
    file = io.StringIO()
    csv.writer(file).writerows(map(escape_formula, row) for row in rows)
    return file.getvalue()
