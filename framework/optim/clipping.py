"""Clipping, once a step, on the true gradient. A user's own is any callable that takes `Gradients`."""

from dataclasses import dataclass

from framework.core.errors import require_positive
from framework.optim.gradients import Gradients


@dataclass
class ClipNorm:
    max_norm: float = 1.0
    norm_type: float | str = 2.0  # or "inf"

    def __post_init__(self) -> None:
        if self.norm_type == "inf":
            self.norm_type = float("inf")
        require_positive("clipping.max_norm", self.max_norm)
        require_positive("clipping.norm_type", self.norm_type)

    def __call__(self, gradients: Gradients) -> None:
        gradients.clip(self.max_norm)


class ClipPerGroup(ClipNorm):
    def __call__(self, gradients: Gradients) -> None:
        gradients.clip_groups(dict.fromkeys(range(len(gradients.groups)), self.max_norm))


@dataclass
class ClipValue:
    max_value: float = 1.0

    def __post_init__(self) -> None:
        require_positive("clipping.max_value", self.max_value)

    def __call__(self, gradients: Gradients) -> None:
        for group in range(len(gradients.groups)):
            for tensor in gradients.apply(group):
                tensor.clamp_(-self.max_value, self.max_value)


@dataclass
class NoClipping:
    def __call__(self, gradients: Gradients) -> None:
        pass
