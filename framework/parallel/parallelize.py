"""Building the model and putting it where the `parallel` option says."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from framework.core.errors import require
from framework.distributed.world import World
from framework.parallel.allocator import tune_allocator
from framework.parallel.blocks import checkpoint_activations, compile_blocks, find_blocks
from framework.parallel.options import Parallel
from framework.parallel.replicated import Replicated
from framework.parallel.strategy import ParallelStrategy

Model = nn.Module | Callable[[], nn.Module]


def parallelize(
    source: Model,
    world: World,
    options: Parallel,
    cast: Callable[[nn.Module], None],
    gradient_dtype: torch.dtype | None,
    compile: bool | str,
) -> ParallelStrategy:
    degrees = options.degrees(world.size)
    divided = degrees["replicate"] < world.size
    if isinstance(source, nn.Module) and divided:  # ranks may have built it under different seeds
        _take_leaders(source.to(world.device), world)

    def build() -> nn.Module:
        model: Any = source if isinstance(source, nn.Module) else source()
        require(isinstance(model, nn.Module), f"model must be a torch.nn.Module, not {type(model).__name__}.")
        return model

    if divided:
        from framework.parallel.deferred import Deferred

        deferred = Deferred(build)
        model = deferred.model
    else:
        model = build().to(world.device)
    cast(model)
    blocks = find_blocks(model, options)
    if world.device.type == "cpu":
        tune_allocator(model, sharded=degrees["shard"] > 1)

    layout: Any
    if degrees["pipeline"] > 1:
        from framework.parallel.pipeline import Pipelined

        layout = Pipelined(model, world, options, gradient_dtype, list(blocks))
    elif divided:
        from framework.parallel.sharded import Sharded

        layout = Sharded(model, world, options, gradient_dtype)
    else:
        layout = Replicated(model, world, options.bucket_mb) if world.size > 1 else ParallelStrategy(model, world)
        _take_leaders(model, world)
        for parameter in model.parameters() if gradient_dtype else ():
            parameter.grad_dtype = gradient_dtype
    if options.activation_checkpointing:
        checkpoint_activations(model, blocks)
    if compile:
        compile_blocks(model, blocks, compile, options, world)
    if divided:
        layout.distribute(deferred, blocks)
    return layout


def _take_leaders(model: nn.Module, world: World) -> None:
    if world.size > 1:
        tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        dist._broadcast_coalesced(dist.group.WORLD, tensors, 2**25, 0)  # type: ignore[arg-type]
