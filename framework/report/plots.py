"""Choosing what to plot, so that the page stays small however many and long the runs are."""

from collections import defaultdict

from framework.report import figures
from framework.report.figures import Figure
from framework.report.history import History, Point, thin
from framework.report.ranking import Comparison
from framework.report.runs import Run

_MOST_RUNS = 200
_MOST_UNRANKED = 40  # of those, where ranked runs compete for the room
_MOST_FIGURES = 30  # in a section
_MOST_HEATMAP_RUNS = 4
_POINTS_IN_FIGURE = 24_000
_POINTS_IN_CURVE = 1000


class Plots:
    def __init__(self, comparison: Comparison):
        self.places = {run: place for place, each in enumerate(comparison.configurations) for run in each.runs}
        self.notes: list[str] = []
        self.layers: dict[Run, list[Figure]] = {}
        points = self._read(self._choose(comparison))

        objectives = [ranking.objective.metric for ranking in comparison.rankings]
        rates = [name for name in points if figures.is_rate(name)]
        metrics = sorted(
            (name for name in points if name not in (*rates, "epoch")),
            key=lambda name: (name not in objectives, name != "train/loss", not name.startswith(("val/", "train/"))),
        )
        shown = [*metrics[:_MOST_FIGURES], *rates[:_MOST_FIGURES]]
        if hidden := len(metrics) + len(rates) - len(shown):
            self.notes.append(f"{hidden:,} more metrics are not plotted.")
        self.curves = [figures.curves(name, points[name], self.places) for name in shown]
        keys = [key for key in comparison.keys if key != "trial"] or ["seed"]
        effects = (figures.effect(ranking, key, self.places) for ranking in comparison.rankings for key in keys)
        self.effects = [figure for figure in effects if figure][:_MOST_FIGURES]

    def _choose(self, comparison: Comparison) -> list[Run]:
        """The best run, then the unranked, whose curves explain failures, then the rest by rank."""
        ranked = [run for ranking in comparison.rankings for run in ranking.runs]
        unranked = [run for run in comparison.unranked if run.status != "pending"]
        runs = [*ranked[:1], *unranked[:_MOST_UNRANKED], *ranked[1:], *unranked[_MOST_UNRANKED:]]
        if len(runs) > _MOST_RUNS:
            self.notes.append(f"Curves are drawn for {_MOST_RUNS} of {len(runs):,} runs; the worst are left out.")
        return runs[:_MOST_RUNS]

    def _read(self, runs: list[Run]) -> dict[str, dict[Run, list[Point]]]:
        """One run at a time, because all the logs in full might not fit in memory."""
        points: dict[str, dict[Run, list[Point]]] = defaultdict(dict)
        for run in runs:
            history, statistics = History(run.directory), {}
            if history.damage:
                self.notes.append(f"The curves of {run.name} end early: {history.damage}")
            for name, curve in history.curves.items():
                if name.startswith("stats/") and name.count("/") >= 3:
                    statistics[name] = curve
                else:
                    points[name][run] = thin(curve, min(_POINTS_IN_CURVE, _POINTS_IN_FIGURE // len(runs)))
            if statistics and len(self.layers) < _MOST_HEATMAP_RUNS:
                self.layers[run] = figures.heatmaps(statistics)[:_MOST_FIGURES]
        return points
