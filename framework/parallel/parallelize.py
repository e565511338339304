"""Building the model, and placing it on the ranks as the `parallel` setting says."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from framework.compat.torch_distributed import broadcast_coalesced
from framework.core.errors import require
from framework.distributed.allocator import tune_allocator
from framework.distributed.world import World
from framework.parallel.blocks import checkpoint_activations, compile_blocks, find_blocks
from framework.parallel.options import Parallel
from framework.parallel.replicated import ReplicatedStrategy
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
    """Return the strategy that runs the model, which is its `model`. Collective.

    Args:
        source: The model, which is changed in place, or a function that builds it.
        world: The ranks.
        options: The `parallel` setting.
        cast: Changes the model's dtypes in place, before anything is sharded.
        gradient_dtype: The dtype of the gradients, if it is not that of their weights.
        compile: The `compile` setting.
    """
    degrees = options.degrees(world.size)

    def build() -> nn.Module:
        model = source if isinstance(source, nn.Module) else source()
        require(isinstance(model, nn.Module), f"model must be a torch.nn.Module, not {type(model).__name__}.")
        return model

    def prepare(model: nn.Module) -> dict[str, nn.Module]:
        cast(model)
        if world.device.type == "cpu":
            tune_allocator(sum(parameter.nbytes for parameter in model.parameters()) if degrees["shard"] > 1 else 0)
        return find_blocks(model, options)

    def wrap_blocks(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        if options.activation_checkpointing:
            checkpoint_activations(model, blocks)
        if compile:
            compile_blocks(model, blocks, compile, options, world)

    if degrees["replicate"] == world.size:  # Every rank holds the whole model.
        model = build().to(world.device)
        blocks = prepare(model)
        _copy_from_rank0(model, world)
        if gradient_dtype:
            for parameter in model.parameters():
                parameter.grad_dtype = gradient_dtype
        wrap_blocks(model, blocks)
        return ReplicatedStrategy(model, world, options.bucket_mb) if world.size > 1 else ParallelStrategy(model, world)

    # These modules import DTensor and the compiler, which other runs should not wait for.
    from framework.parallel.deferred import DeferredModel
    from framework.parallel.sharded import ShardedStrategy

    if isinstance(source, nn.Module):  # Ranks may have built it under different seeds.
        _copy_from_rank0(source.to(world.device), world)
    deferred = DeferredModel(build)
    blocks = prepare(deferred.model)
    if degrees["pipeline"] > 1:
        from framework.parallel.pipeline import PipelineStrategy

        strategy: ShardedStrategy = PipelineStrategy(deferred.model, world, options, gradient_dtype, list(blocks))
    else:
        strategy = ShardedStrategy(deferred.model, world, options, gradient_dtype)
    wrap_blocks(deferred.model, blocks)
    strategy.distribute(deferred, blocks)
    if isinstance(source, nn.Module):  # The caller still has the model after the run, and it stays sharded.
        world.keep([dist.group.WORLD, *strategy.groups_used_by_model()])
    elif compile and 1 < degrees["tensor"] < world.size:  # Cached graphs name this group, and a later run reuses them.
        world.keep([strategy.mesh.get_group("tensor")])
    return strategy


def _copy_from_rank0(model: nn.Module, world: World) -> None:
    if world.size > 1:
        broadcast_coalesced([tensor.detach() for tensor in (*model.parameters(), *model.buffers())])
