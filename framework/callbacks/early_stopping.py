"""Stopping when the objective no longer improves."""

import math
from typing import Any

from framework import Callback, Evaluated, RunStart, Stop
from framework.core.errors import require, require_count
from framework.core.timeline import require_repeatable_evaluation


class EarlyStopping(Callback):
    """Stops the run when its objective has stopped improving. In a run with stages, it watches only the last.

    Args:
        patience: The evaluations in a row without an improvement after which the run stops.
        min_delta: How much an evaluation must beat the best by to count as an improvement.
    """

    def __init__(self, patience: int = 3, min_delta: float = 0.0):
        require_count("early_stopping.patience", patience)
        require(min_delta >= 0, f"early_stopping.min_delta must be at least 0, not {min_delta!r}.")
        self.patience = patience
        self.min_delta = min_delta
        self._watch("")

    def _watch(self, objective: str) -> None:
        self.objective = objective
        self.best = math.inf
        self.waited = 0

    def on_run_start(self, event: RunStart) -> None:
        objective = event.run.objective
        require(
            event.run.validates or not objective.metric.startswith("val/"),
            f"early_stopping watches {objective.metric}, but data.val is not set.",
        )
        require_repeatable_evaluation(event.run.evaluate_every, "early_stopping")
        watched = f"{objective.direction} {objective.metric}"
        if not event.resumed or watched != self.objective:
            self._watch(watched)

    def on_evaluated(self, event: Evaluated) -> Stop | None:
        run = event.run
        if not run.progress.in_last_stage:
            return None
        cost = run.objective.cost(event.score)
        if cost < self.best - self.min_delta:
            self.best = cost
            self.waited = 0
        else:
            self.waited += 1
        if self.waited < self.patience or run.progress.fraction == 1:
            return None
        return Stop(f"{run.objective.metric} has not improved in {self.waited} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return {"objective": self.objective, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
