"""The options of the `parallel` setting. They share their arguments, and differ in which degree takes spare ranks."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from framework.core.errors import require, require_choice, require_count, require_positive
from framework.core.timeline import Duration, Length

AXES = ("pipeline", "replicate", "shard", "tensor")  # the axes of the device mesh, the outermost first
STYLES = ("colwise", "rowwise", "colwise_gathered", "rowwise_scattered", "summed")


@dataclass
class Parallel:
    """The arguments that all `parallel` options share.

    The product of the four degrees must divide the number of ranks. The option's own degree takes the ranks that are
    left over; if it is given, `replicate` takes them. In a pattern, `*` stands for one level of a module's name.

    Args:
        replicate: The number of data-parallel copies of the model.
        shard: The number of data-parallel ranks among which FSDP shards each copy.
        tensor: The number of ranks that divide each layer in `plan`.
        pipeline: The number of ranks in a pipeline.
        blocks: Patterns of the modules that are sharded, checkpointed and compiled one at a time. By default, the
            outermost members of lists that repeat a class.
        plan: For tensor parallel, maps patterns of modules to "colwise", "rowwise", "colwise_gathered",
            "rowwise_scattered" or "summed".
        split_points: For a pipeline, the modules that begin a stage. By default, the blocks are divided evenly.
        schedule: The order in which a pipeline runs its microbatches.
        activation_checkpointing: Whether to recompute each block in the backward pass, to save memory.
        bucket_mb: For DDP, the size of one message of gradients, in MiB.
        timeout: How long a rank waits for the others.
    """

    axis: ClassVar[str] = "replicate"  # the option's own degree

    replicate: int | None = None
    shard: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    blocks: str | Sequence[str] | None = None
    plan: Mapping[str, str | None] = field(default_factory=dict)
    split_points: Sequence[str] | None = None
    schedule: Literal["1f1b", "gpipe", "interleaved"] = "1f1b"
    activation_checkpointing: bool = False
    bucket_mb: float = 25
    timeout: Length = "10min"

    def __post_init__(self) -> None:
        for axis, degree in self._given_degrees().items():
            require_count(f"parallel.{axis}", degree)
        for pattern, style in self.plan.items():
            require_choice(f"parallel.plan.{pattern}", style, [*STYLES, None])
        require_choice("parallel.schedule", self.schedule, ["1f1b", "gpipe", "interleaved"])
        require_positive("parallel.bucket_mb", self.bucket_mb)
        self.seconds = float(Duration.parse(self.timeout, "parallel.timeout", ("seconds",)).amount)

    def _given_degrees(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXES if getattr(self, axis) is not None}

    def degrees(self, ranks: int) -> dict[str, int]:
        """Return the degree of each of `AXES` for this number of ranks, or refuse degrees that do not fit it."""
        given = self._given_degrees()
        left_over, remainder = divmod(ranks, math.prod(given.values()))
        taker = next((axis for axis in (self.axis, "replicate") if axis not in given), None)
        require(
            not remainder and (taker or left_over == 1),
            f"The degrees {', '.join(f'parallel.{axis}={degree}' for axis, degree in given.items())} "
            f"do not fit {ranks} {'ranks' if ranks > 1 else 'rank'}. Their product must divide ranks.",
        )
        degrees = dict.fromkeys(AXES, 1) | given
        if taker:
            degrees[taker] = left_over
        require(
            degrees["tensor"] == 1 or any(self.plan.values()),
            "Tensor parallel needs parallel.plan, such as {'blocks.*.up': colwise, 'blocks.*.down': rowwise}.",
        )
        return degrees


# This makes `help()` explain the arguments of the options, which inherit the constructor.
Parallel.__init__.__doc__ = Parallel.__doc__


class DDP(Parallel):
    """Every rank holds the whole model, and takes its share of each batch. It takes the arguments of `Parallel`."""


class FSDP(Parallel):
    """Each rank holds a part of every parameter, gradient and optimizer state. It takes the arguments of `Parallel`."""

    axis = "shard"


class HSDP(FSDP):
    """FSDP within each machine, or on one machine within pairs, and DDP across. See `Parallel` for the arguments."""

    def degrees(self, ranks: int) -> dict[str, int]:
        degrees = super().degrees(ranks)
        if self.shard is None and self.replicate is None:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
            wanted = max(1, local_ranks // degrees["tensor"]) if local_ranks < ranks else 2
            shard = math.gcd(degrees["shard"], wanted)
            degrees |= {"shard": shard, "replicate": degrees["shard"] // shard}
        return degrees


class TensorParallel(Parallel):
    """Ranks get the same examples, and divide the layers that `plan` names. It takes the arguments of `Parallel`."""

    axis = "tensor"


class Pipeline(Parallel):
    """Ranks get the same examples, and hold consecutive stages of the model. It takes the arguments of `Parallel`."""

    axis = "pipeline"
