"""The `parallel` options. They share their keys, and differ in which degree takes the ranks left over."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from framework.core.duration import Duration, Length
from framework.core.errors import require, require_choice, require_count, require_positive

AXES = ("pipeline", "replicate", "shard", "tensor")
STYLES = ("colwise", "rowwise", "colwise_gathered", "rowwise_scattered", "summed")


@dataclass
class Parallel:
    """The base of the `parallel` options."""

    axis: ClassVar[str] = "replicate"

    replicate: int | None = None
    shard: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    blocks: str | Sequence[str] | None = None  # patterns of module names; by default the repeated ones
    plan: Mapping[str, str | None] = field(default_factory=dict)  # for tensor parallel: pattern to style
    split_points: Sequence[str] | None = None  # the modules that begin a stage; by default evenly by block
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    activation_checkpointing: bool = False
    bucket_mb: float = 25
    timeout: Length = "10min"  # how long a rank waits for the others

    def __post_init__(self) -> None:
        for axis in AXES:
            if getattr(self, axis) is not None:
                require_count(f"parallel.{axis}", getattr(self, axis))
        for pattern, style in self.plan.items():
            require_choice(f"parallel.plan.{pattern}", style, [*STYLES, None])
        require_choice("parallel.schedule", self.schedule, ["1f1b", "gpipe", "interleaved"])
        require_positive("parallel.bucket_mb", self.bucket_mb)
        self.seconds = float(Duration.parse(self.timeout, "parallel.timeout", ("seconds",)).amount)

    def degrees(self, ranks: int) -> dict[str, int]:
        given = {axis: getattr(self, axis) for axis in AXES if getattr(self, axis)}
        left, remainder = divmod(ranks, math.prod(given.values()))
        takers = [axis for axis in (self.axis, "replicate") if axis not in given]
        require(
            not remainder and (takers or left == 1),
            f"The degrees {', '.join(f'parallel.{axis}={degree}' for axis, degree in given.items())} "
            f"do not fit {ranks} rank{'s' * (ranks > 1)}. Their product must divide ranks.",
        )
        degrees = dict.fromkeys(AXES, 1) | given | dict.fromkeys(takers[:1], left)
        require(
            degrees["tensor"] == 1 or any(self.plan.values()),
            "Tensor parallel needs parallel.plan, such as {'blocks.*.up': colwise, 'blocks.*.down': rowwise}.",
        )
        return degrees


class DDP(Parallel):
    """Every rank holds the whole model."""


class FSDP(Parallel):
    """Each rank holds a part of every parameter, gradient and optimizer state."""

    axis = "shard"


class HSDP(FSDP):
    """Shards within a machine and replicates across machines. On one machine, shards in pairs."""

    def degrees(self, ranks: int) -> dict[str, int]:
        degrees = super().degrees(ranks)
        if self.shard is None and self.replicate is None:
            here = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            shard = math.gcd(degrees["shard"], max(1, here // degrees["tensor"]) if here < ranks else 2)
            degrees |= {"shard": shard, "replicate": degrees["shard"] // shard}
        return degrees


class TensorParallel(Parallel):
    """Ranks share each batch, and divide the layers that `plan` names."""

    axis = "tensor"


class Pipeline(Parallel):
    """Ranks share each batch, and hold consecutive stages of the model."""

    axis = "pipeline"
