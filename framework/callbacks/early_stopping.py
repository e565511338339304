"""Stopping when the objective no longer improves."""

import math
from typing import Any

from framework.core.directives import Stop
from framework.core.errors import require, require_count
from framework.core.events import Evaluated, RunStart


class EarlyStopping:
    """Stops after `patience` evaluations in a row that do not beat the best by more than `min_delta`.

    In a run with stages, it watches only the last.
    """

    def __init__(self, patience: int = 3, min_delta: float = 0.0):
        require_count("early_stopping.patience", patience)
        require(min_delta >= 0, f"early_stopping.min_delta must be at least 0, not {min_delta!r}.")
        self.patience, self.min_delta = patience, min_delta
        self.objective, self.best, self.waited = "", math.inf, 0

    def on_run_start(self, event: RunStart) -> None:
        objective = event.run.objective
        require(
            event.run.stages[-1].data.named("val") or not objective.metric.startswith("val/"),
            f"early_stopping watches {objective.metric}, but data.val is not set.",
        )
        event.run.require_repeatable_evaluation("early_stopping")
        watched = f"{objective.direction} {objective.metric}"
        if not event.step or watched != self.objective:
            self.objective, self.best, self.waited = watched, math.inf, 0

    def on_evaluated(self, event: Evaluated) -> Stop | None:
        run = event.run
        if run.progress.stage < len(run.stages) - 1:
            return None
        cost = run.objective.cost(event.score)
        self.best, self.waited = (cost, 0) if cost < self.best - self.min_delta else (self.best, self.waited + 1)
        if self.waited < self.patience or run.timeline.finished:
            return None
        return Stop(f"{run.objective.metric} has not improved in {self.waited} evaluations")

    def state_dict(self) -> dict[str, Any]:
        return {"objective": self.objective, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
