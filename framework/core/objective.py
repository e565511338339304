"""The metric that decides which checkpoint, and which run of a sweep, is the best."""

import math
import re
from dataclasses import dataclass

from framework.core.errors import require, require_choice

_BETTER_LOW = {"loss", "error", "perplexity", "mse", "mae", "rmse", "nll", "wer", "cer"}
_BETTER_HIGH = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "bleu", "reward", "r2"}


@dataclass
class Objective:
    """The metric by which checkpoints and runs are ranked, and which early stopping watches.

    Args:
        metric: The name under which the metric is logged.
        direction: `min` if lower is better, or `max`. It may be left out if a word in the metric's name settles it,
            such as `loss`, `error`, `accuracy` or `f1`.

    Example:
        Runner(model, task, data, objective=Objective("val/accuracy"))
    """

    metric: str = "val/loss"
    direction: str | None = None

    def __post_init__(self) -> None:
        if self.direction is None:
            words = set(re.split(r"[^a-z0-9]+", self.metric.lower().rpartition("/")[2]))
            low = bool(words & _BETTER_LOW)
            high = bool(words & _BETTER_HIGH)
            require(low != high, f"Is {self.metric} better low or high? Set objective.direction=min or max.")
            self.direction = "min" if low else "max"
        require_choice("objective.direction", self.direction, ["min", "max"])

    def cost(self, score: float | None) -> float:
        """Turn a value of the metric into one where lower is better. A missing or non-finite value is the worst."""
        if score is None or not math.isfinite(score):
            return math.inf
        return score if self.direction == "min" else -score
