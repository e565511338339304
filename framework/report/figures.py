"""Plotly figures as plain JSON. Plotly's own classes take longer to import than the whole report takes to write."""

import html
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from framework.report.history import Point, is_finite, stretches
from framework.report.ranking import Ranking, text
from framework.report.runs import Run
from framework.report.tables import brief, clipped, printable

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#c026d3", "#0891b2", "#ca8a04", "#dc2626", "#7c3aed")
GREY = "#b6bdc9"
_MOST_CELLS = 3000
_MOST_TICKS = 12
_STEPS = {"title": {"text": "step"}, "exponentformat": "B"}

Places = Mapping[Run, int]  # each run's configuration, counted from the best


@dataclass
class Figure:
    title: str  # the page shows it, so plotly never reads it as markup
    data: list[dict[str, Any]]
    layout: dict[str, Any]


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else GREY


def is_rate(metric: str) -> bool:
    return metric.split("/")[0] == "lr"


def _literal(label: str) -> str:
    """Plotly reads tags and entities in every label, and `%{...}` and `$...$` in some."""
    return html.escape(printable(label), quote=False).replace("%", "&#37;").replace("$", "&#36;")


def _short(value: float | None) -> float | None:
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _is_logarithmic(values: Iterable[float | None], ratio: float) -> bool:
    """Whether the values span `ratio`, and a log axis would spread them more evenly."""
    finite = sorted({value for value in values if value is not None})
    if not finite or finite[0] <= 0 or finite[-1] < ratio * finite[0]:
        return False
    low, high, middle = finite[0], finite[-1], statistics.median_low(finite)
    on_log = (math.log(middle) - math.log(low)) / (math.log(high) - math.log(low))
    return len(finite) == 2 or abs(on_log - 0.5) < abs((middle - low) / (high - low) - 0.5)


def _axis(logarithmic: bool) -> dict[str, Any]:
    return {"type": "log" if logarithmic else "linear"}


def curves(metric: str, points: Mapping[Run, list[Point]], places: Places) -> Figure:
    data = [
        {
            "x": [step for step, _ in curve],
            "y": [_short(value) for _, value in curve],
            "name": _literal(run.name),
            "legendgroup": str(places[run]),
            # A lone point has no line to show it.
            "mode": "lines" if sum(value is not None for _, value in curve) > 3 else "lines+markers",
            "line": {"color": colour(places[run]), "width": 1.6 if places[run] < len(COLOURS) else 0.7},
            "hovertemplate": "%{fullData.name}<br>step %{x:,}: %{y:.4~g}<extra></extra>",
        }
        for run, curve in sorted(points.items(), key=lambda item: -places[item[0]])  # the best on top
    ]
    if is_rate(metric):  # a schedule's shape shows best on a linear axis, unless that flattens the other runs'
        logarithmic = _is_logarithmic((max(value or 0 for _, value in curve) for curve in points.values()), 200)
    else:
        logarithmic = _is_logarithmic((value for curve in points.values() for _, value in curve), 20)
    return Figure(metric, data, {"xaxis": _STEPS, "yaxis": _axis(logarithmic)})


def effect(ranking: Ranking, key: str, places: Places) -> Figure | None:
    """The objective against one setting, with a point for each run. None if it has just one value."""
    runs = [run for run in ranking.runs if run.settings]
    values = {text(run.setting(key)): run.setting(key) for run in runs}
    if len(values) < 2:
        return None
    numeric = all(is_finite(value) and not isinstance(value, bool) for value in values.values())
    # Plotly would guess at the type of a name, and take some for dates or numbers.
    positions = values if numeric else {name: position for position, name in enumerate(sorted(values))}
    axis = _axis(numeric and _is_logarithmic(values.values(), 8)) | {"title": {"text": _literal(clipped(key, 50))}}
    if len(values) <= _MOST_TICKS or not numeric:
        labels = [_literal(clipped(brief(values[name]), 24)) for name in positions]
        axis |= {"tickvals": list(positions.values()), "ticktext": labels, "ticklabeloverflow": "allow"}
    if not numeric:
        axis["range"] = [-0.5, len(values) - 0.5]
    runs.reverse()  # the best on top
    points = {
        "x": [positions[text(run.setting(key))] for run in runs],
        "y": [run.value for run in runs],
        "text": [_literal(f"{key}={brief(run.setting(key))}") + f"<br>{_literal(run.name)}" for run in runs],
        "customdata": [str(places[run]) for run in runs],
        "mode": "markers",
        "marker": {"color": [colour(places[run]) for run in runs], "size": 8, "line": {"color": "white", "width": 0.5}},
        "hovertemplate": "%{text}<br>%{y:.4~g}<extra></extra>",
    }
    layout = {"xaxis": axis, "yaxis": _axis(_is_logarithmic((run.value for run in runs), 10))}
    return Figure(f"{ranking.objective.metric} by {key}", [points], layout)


def heatmaps(by_layer: Mapping[str, list[Point]]) -> list[Figure]:
    """One for each `stats/<what>/<measure>`, with its layers down the side. The norms come first."""
    groups: dict[str, dict[str, dict[int, float | None]]] = defaultdict(dict)
    for name, curve in by_layer.items():
        _, what, measure, layer = name.split("/", 3)
        groups[f"{what} {measure}"][layer] = dict(curve)
    return [_heatmap(title, groups[title]) for title in sorted(groups, key=lambda title: not title.endswith(" norm"))]


def _extreme(values: list[float | None]) -> float | None:
    finite = [value for value in values if value is not None]
    return max(finite, key=abs) if values and len(finite) == len(values) else None


def _heatmap(title: str, layers: Mapping[str, Mapping[int, float | None]]) -> Figure:
    steps = sorted({step for values in layers.values() for step in values})
    columns = stretches(steps, min(200, max(20, _MOST_CELLS // len(layers))))
    cells = [
        [_short(_extreme([values[step] for step in column if step in values])) for column in columns]
        for values in layers.values()
    ]
    trace = {
        "type": "heatmap",
        "x": [column[-1] for column in columns],
        "y": [_literal(layer) for layer in layers],
        "z": cells,
        "colorscale": "Viridis",
        "colorbar": {"thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y}<br>step %{x:,}: %{z:.4~g}<extra></extra>",
    }
    if _is_logarithmic((value for row in cells for value in row), 100):
        trace["z"] = [[value and round(math.log10(value), 3) for value in row] for row in cells]
        trace |= {"customdata": cells, "hovertemplate": "%{y}<br>step %{x:,}: %{customdata:.4~g}<extra></extra>"}
        title += " (log₁₀)"
    layout = {
        "xaxis": _STEPS | {"showgrid": False},
        "yaxis": {"type": "category", "autorange": "reversed", "showgrid": False},
        "height": min(900, max(260, 60 + 14 * len(layers))),
    }
    return Figure(title, [trace], layout)
