"""The metric and direction behind "best"."""

import math
import re
from dataclasses import dataclass

from framework.core.errors import require, require_choice

_LOWER = {"loss", "error", "perplexity", "mse", "mae", "rmse", "nll", "wer", "cer"}
_HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "bleu", "reward", "r2"}


@dataclass
class Objective:
    """`direction` is `min` or `max`. It may be left out where the metric's name settles it."""

    metric: str = "val/loss"
    direction: str | None = None

    def __post_init__(self) -> None:
        if self.direction is None:
            words = set(re.split(r"[^a-z0-9]+", self.metric.lower().rsplit("/")[-1]))
            lower, higher = bool(words & _LOWER), bool(words & _HIGHER)
            require(lower != higher, f"Is {self.metric} better low or high? Set objective.direction=min or max.")
            self.direction = "min" if lower else "max"
        require_choice("objective.direction", self.direction, ["min", "max"])

    def cost(self, score: float | None) -> float:
        """Lower is better. A missing or non-finite score is the worst."""
        if score is None or not math.isfinite(score):
            return math.inf
        return score if self.direction == "min" else -score
