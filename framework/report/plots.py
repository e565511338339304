"""The page's figures, limited so that the page stays small however many and however long the runs are.

They are plotly's JSON, built by hand, because importing plotly's classes takes longer than the whole report.
"""

import html
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar

from framework.core.errors import DamagedFileError
from framework.report.ranking import Comparison, Ranking, Run, is_finite, setting_text
from framework.report.tables import clipped, printable, short_setting
from framework.rundir.directory import RunDir

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#c026d3", "#0891b2", "#ca8a04", "#dc2626", "#7c3aed")
_GREY = "#b6bdc9"
_STEP_AXIS = {"title": {"text": "step"}, "exponentformat": "B"}

_MOST_RUNS = 200  # whose curves are drawn
_UNRANKED_RUNS_FIRST = 40  # of those, how many unranked runs are drawn before ranked ones
_MOST_HEATMAP_RUNS = 4
_MOST_FIGURES = 30  # of one kind
_POINTS_IN_FIGURE = 24_000
_POINTS_IN_CURVE = 1000
_CELLS_IN_HEATMAP = 3000
_MOST_TICKS = 12

# A point is a step and its value, or None if that was not finite. There can be millions, so they are plain tuples.
Curve = list[tuple[int, float | None]]
T = TypeVar("T")


@dataclass
class Figure:
    """One plot, as the `data` and `layout` that plotly.js takes."""

    title: str  # The page shows it itself, so that plotly never reads it as markup.
    data: list[dict[str, Any]]
    layout: dict[str, Any]


class Plots:
    """All the figures for a comparison of runs."""

    def __init__(self, comparison: Comparison):
        # A run's place is the index of its configuration, which is 0 for the best. It decides the run's colour.
        self.places = {run: place for place, each in enumerate(comparison.configurations) for run in each.runs}
        self.notes: list[str] = []  # sentences that tell the reader what was left out
        self.heatmaps: dict[Run, list[Figure]] = {}  # for a few runs, the statistics of their layers by step
        self.curves: list[Figure] = []  # each metric by step
        self._plot_histories(comparison)
        keys = [key for key in comparison.naming_keys if key != "trial"] or ["seed"]
        effects = (_effect_figure(ranking, key, self.places) for ranking in comparison.rankings for key in keys)
        self.effects = [figure for figure in effects if figure][:_MOST_FIGURES]

    def _plot_histories(self, comparison: Comparison) -> None:
        """Fill `curves` and `heatmaps`. Each log is thinned as it is read, because all might not fit in memory."""
        runs = _by_interest(comparison)
        if len(runs) > _MOST_RUNS:
            self.notes.append(f"Curves are drawn for {_MOST_RUNS} of {len(runs):,} runs; the worst are left out.")
            runs = runs[:_MOST_RUNS]
        curves: dict[str, dict[Run, Curve]] = defaultdict(dict)
        for run in runs:
            layer_curves = {}
            for name, curve in _read_curves(run, self.notes).items():
                if name.startswith("stats/") and name.count("/") >= 3:
                    layer_curves[name] = curve
                else:
                    curves[name][run] = _thin(curve, min(_POINTS_IN_CURVE, _POINTS_IN_FIGURE // len(runs)))
            if layer_curves and len(self.heatmaps) < _MOST_HEATMAP_RUNS:
                self.heatmaps[run] = _heatmap_figures(layer_curves)[:_MOST_FIGURES]

        objectives = [ranking.objective.metric for ranking in comparison.rankings]
        rates = [name for name in curves if _is_learning_rate(name)]
        metrics = sorted(
            (name for name in curves if name not in (*rates, "epoch")),
            key=lambda name: (name not in objectives, name != "train/loss", not name.startswith(("val/", "train/"))),
        )
        shown = [*metrics[:_MOST_FIGURES], *rates[:_MOST_FIGURES]]
        if hidden := len(metrics) + len(rates) - len(shown):
            self.notes.append(f"{hidden:,} more metrics are not plotted.")
        self.curves += [_curve_figure(name, curves[name], self.places) for name in shown]


def colour(place: int) -> str:
    """Return the colour of the configuration at this place. All but the best few are grey."""
    return COLOURS[place] if place < len(COLOURS) else _GREY


def _by_interest(comparison: Comparison) -> list[Run]:
    """Order the started runs: the best, then the unranked, whose curves explain failures, then the rest by rank."""
    ranked = [run for ranking in comparison.rankings for run in ranking.runs]
    unranked = [run for run in comparison.unranked if run.status != "pending"]
    return [*ranked[:1], *unranked[:_UNRANKED_RUNS_FIRST], *ranked[1:], *unranked[_UNRANKED_RUNS_FIRST:]]


def _curve_figure(metric: str, curves: Mapping[Run, Curve], places: Mapping[Run, int]) -> Figure:
    traces = []
    for run in sorted(curves, key=lambda run: -places[run]):  # The best is drawn last, and so lies on top.
        values = [value for _, value in curves[run]]
        traces.append(
            {
                "x": [step for step, _ in curves[run]],
                "y": [_rounded(value) for value in values],
                "name": _escape_label(run.name),
                "legendgroup": str(places[run]),
                # A lone point has no line to show it.
                "mode": "lines" if sum(value is not None for value in values) > 3 else "lines+markers",
                "line": {"color": colour(places[run]), "width": 1.6 if places[run] < len(COLOURS) else 0.7},
                "hovertemplate": "%{fullData.name}<br>step %{x:,}: %{y:.4~g}<extra></extra>",
            }
        )
    if _is_learning_rate(metric):
        # A schedule's shape shows best on a linear axis, unless that flattens the schedules of other runs.
        peaks = (max(value or 0 for _, value in curve) for curve in curves.values())
        logarithmic = _suits_log_axis(peaks, least_ratio=200)
    else:
        logarithmic = _suits_log_axis((value for curve in curves.values() for _, value in curve), least_ratio=20)
    return Figure(metric, traces, {"xaxis": _STEP_AXIS, "yaxis": _axis(logarithmic)})


def _effect_figure(ranking: Ranking, key: str, places: Mapping[Run, int]) -> Figure | None:
    """Plot the objective against one setting, with a point for each run. A setting with one value gives None."""
    runs = [run for run in ranking.runs if run.settings]
    values = {setting_text(run.setting(key)): run.setting(key) for run in runs}
    if len(values) < 2:
        return None
    numeric = all(is_finite(value) and not isinstance(value, bool) for value in values.values())
    # Names are plotted at 0, 1, 2 and so on, because plotly would take some of them for dates or numbers.
    positions = values if numeric else {text: position for position, text in enumerate(sorted(values))}
    x_axis = _axis(numeric and _suits_log_axis(values.values(), least_ratio=8))
    x_axis["title"] = {"text": _escape_label(clipped(key, 50))}
    if len(values) <= _MOST_TICKS or not numeric:
        labels = [_escape_label(clipped(short_setting(values[text]), 24)) for text in positions]
        x_axis |= {"tickvals": list(positions.values()), "ticktext": labels, "ticklabeloverflow": "allow"}
    if not numeric:
        x_axis["range"] = [-0.5, len(values) - 0.5]
    y_axis = _axis(_suits_log_axis((run.value for run in runs), least_ratio=10))
    runs.reverse()  # The best is drawn last, and so lies on top.
    hover_lines = [(f"{key}={short_setting(run.setting(key))}", run.name) for run in runs]
    trace = {
        "x": [positions[setting_text(run.setting(key))] for run in runs],
        "y": [run.value for run in runs],
        "text": ["<br>".join(map(_escape_label, lines)) for lines in hover_lines],
        "customdata": [str(places[run]) for run in runs],
        "mode": "markers",
        "marker": {"color": [colour(places[run]) for run in runs], "size": 8, "line": {"color": "white", "width": 0.5}},
        "hovertemplate": "%{text}<br>%{y:.4~g}<extra></extra>",
    }
    return Figure(f"{ranking.objective.metric} by {key}", [trace], {"xaxis": x_axis, "yaxis": y_axis})


def _heatmap_figures(curves: Mapping[str, Curve]) -> list[Figure]:
    """Plot curves named `stats/WHAT/MEASURE/LAYER`, with a figure for each WHAT and MEASURE. The norms come first."""
    by_title: dict[str, dict[str, dict[int, float | None]]] = defaultdict(dict)
    for name, curve in curves.items():
        _, what, measure, layer = name.split("/", 3)
        by_title[f"{what} {measure}"][layer] = dict(curve)
    titles = sorted(by_title, key=lambda title: not title.endswith(" norm"))
    return [_heatmap_figure(title, by_title[title]) for title in titles]


def _heatmap_figure(title: str, layers: Mapping[str, Mapping[int, float | None]]) -> Figure:
    """Plot each layer's values by step, as a row. A column stands for several steps if there are many."""
    steps = sorted({step for values in layers.values() for step in values})
    columns = _chunks(steps, min(200, max(20, _CELLS_IN_HEATMAP // len(layers))))
    cells = [
        [_rounded(_most_extreme([values[step] for step in column if step in values])) for column in columns]
        for values in layers.values()
    ]
    trace = {
        "type": "heatmap",
        "x": [column[-1] for column in columns],
        "y": [_escape_label(layer) for layer in layers],
        "z": cells,
        "colorscale": "Viridis",
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y}<br>step %{x:,}: %{z:.4~g}<extra></extra>",
    }
    if _suits_log_axis((value for row in cells for value in row), least_ratio=100):
        trace["z"] = [[None if value is None else round(math.log10(value), 3) for value in row] for row in cells]
        trace |= {"customdata": cells, "hovertemplate": "%{y}<br>step %{x:,}: %{customdata:.4~g}<extra></extra>"}
        title += " (log₁₀)"
    layout = {
        "xaxis": _STEP_AXIS | {"showgrid": False},
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
        "height": min(900, max(260, 60 + 14 * len(layers))),
    }
    return Figure(title, [trace], layout)


def _most_extreme(values: list[float | None]) -> float | None:
    """Return the value furthest from zero, or None, which is drawn as a gap, if any value was not finite."""
    finite = [value for value in values if value is not None]
    return max(finite, key=abs) if values and len(finite) == len(values) else None


def _is_learning_rate(metric: str) -> bool:
    return metric == "lr" or metric.startswith("lr/")


def _escape_label(label: str) -> str:
    """Keep plotly from reading tags and entities, as it does in every label, or `%{...}` and `$...$`, as in some."""
    return html.escape(printable(label), quote=False).replace("%", "&#37;").replace("$", "&#36;")


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _suits_log_axis(values: Iterable[float | None], least_ratio: float) -> bool:
    """Whether the values are positive, span `least_ratio`, and have their median nearer the middle of a log axis."""
    distinct = sorted({value for value in values if value is not None})
    if not distinct:
        return False
    low, high = distinct[0], distinct[-1]
    if low <= 0 or high < least_ratio * low:
        return False
    if len(distinct) == 2:
        return True
    median = statistics.median_low(distinct)
    on_log = (math.log(median) - math.log(low)) / (math.log(high) - math.log(low))
    on_linear = (median - low) / (high - low)
    return abs(on_log - 0.5) < abs(on_linear - 0.5)


def _axis(logarithmic: bool) -> dict[str, Any]:
    return {"type": "log" if logarithmic else "linear"}


def _read_curves(run: Run, notes: list[str]) -> dict[str, Curve]:
    """Return the curve of each logged metric. A damaged log gives the rows before the damage, and adds a note."""
    curves: dict[str, Curve] = defaultdict(list)
    try:
        for row in RunDir(run.directory).metrics.rows():
            step = row.pop("step")
            for name, value in row.items():
                curves[name].append((step, value if is_finite(value) else None))
    except (DamagedFileError, OSError) as error:
        notes.append(f"The curves of {run.name} end early: {error}")
    return curves


def _chunks(items: Sequence[T], most: int) -> list[Sequence[T]]:
    """Cut the items into at most `most` consecutive chunks of equal length, of which the last may be shorter."""
    size = math.ceil(len(items) / most)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _thin(curve: Curve, most: int) -> Curve:
    """Keep about `most` points: both ends, and of each chunk the lowest, the highest, and a gap if it has one."""
    if len(curve) <= most:
        return curve
    kept = {curve[0], curve[-1]}
    for chunk in _chunks(curve, most // 2):
        if finite := [(step, value) for step, value in chunk if value is not None]:
            kept |= {min(finite, key=itemgetter(1)), max(finite, key=itemgetter(1))}
        if len(finite) < len(chunk):
            kept.add(next((step, value) for step, value in chunk if value is None))
    return sorted(kept, key=itemgetter(0))
