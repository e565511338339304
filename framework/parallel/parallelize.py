"""Building the model, checkpointing and compiling its repeated blocks, and placing it on the ranks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.compat.pytorch import compile_in_place
from framework.compat.torch_distributed import broadcast_coalesced
from framework.core.catalog import find_modules
from framework.core.errors import require, require_choice
from framework.distributed.memory import tune_allocator
from framework.distributed.world import World
from framework.parallel.options import Parallel
from framework.parallel.replicated import ReplicatedStrategy
from framework.parallel.strategy import ParallelStrategy

Model = nn.Module | Callable[[], nn.Module]

COMPILE_MODES = (False, True, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_FEW_BLOCKS = 6  # A model with no more than this is compiled whole.


def parallelize(
    source: Model,
    world: World,
    options: Parallel,
    cast: Callable[[nn.Module], None],
    gradient_dtype: torch.dtype | None,
    compile: bool | str,
) -> ParallelStrategy:
    """Return the strategy that runs the model, which is its `model`. Collective.

    `source` is the model, which is changed in place, or a function that builds it. `cast` changes the model's dtypes
    before anything is sharded. `gradient_dtype` is None if gradients have the dtype of their weights.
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
        if options.blocks is None:
            return _repeated(model, "")
        return find_modules(model, options.blocks, "parallel.blocks")

    def wrap_blocks(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        if options.activation_checkpointing:
            _checkpoint_activations(model, blocks)
        if compile:
            _compile_blocks(model, blocks, compile, options, world)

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


def _repeated(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """Return the default blocks, which are the outermost members of lists that repeat a class."""
    children = {name: child for name, child in module.named_children() if next(child.parameters(), None) is not None}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    classes = Counter(type(child) for child in children.values())
    blocks: dict[str, nn.Module] = {}
    for name, child in children.items():
        # A ModuleList or ModuleDict is never called, so it cannot be a block.
        if is_list and classes[type(child)] > 1 and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks[prefix + name] = child
        else:
            blocks |= _repeated(child, f"{prefix}{name}.")
    return blocks


def _checkpoint_activations(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
    """Make each block recompute its activations in the backward pass. No wrapper is added, so no name changes."""
    require(blocks, f"{type(model).__name__} has no repeated blocks to checkpoint. Name them in parallel.blocks.")
    for block in blocks.values():
        norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
        block.forward = partial(_checkpointed, block.forward, norms)


def _checkpointed(forward: Callable[..., Any], norms: list[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    # Dynamo compiles nothing under `checkpoint` unless, as here, it is called from code other than torch's.
    if norms and not torch.compiler.is_compiling():  # A compiled graph changes its buffers only once anyway.
        kwargs["context_fn"] = lambda: (nullcontext(), _scratch_statistics(norms))
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


@contextmanager
def _scratch_statistics(norms: list[nn.Module]) -> Iterator[None]:
    """Give normalisation layers copies of their statistics, so that the recomputation does not count a batch again."""
    originals = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)


def _compile_blocks(
    model: nn.Module, blocks: dict[str, nn.Module], mode: bool | str, parallel: Parallel, world: World
) -> None:
    """Compile each block in place, so that blocks that are alike compile only once.

    An undivided model is compiled whole if it has few blocks, if those are single layers, or under CUDA graphs.
    """
    require_choice("compile", mode, COMPILE_MODES)
    degrees = parallel.degrees(world.size)
    options: dict[str, Any] = {
        "mode": None if mode is True else mode,
        # Tracing a tensor-parallel backward pass with symbolic shapes recurses without end.
        "dynamic": False if degrees["tensor"] > 1 else None,
    }
    if degrees["replicate"] < world.size:
        require(blocks, f"{type(model).__name__} has no repeated blocks to compile. Name them in parallel.blocks.")
        for block in blocks.values():
            # Only `forward` is compiled. After FSDP's hooks, the compiler would skip torch's own layers.
            block.forward = torch.compile(block.forward, **options)
        return
    wants_blocks = len(blocks) > _FEW_BLOCKS or parallel.blocks or parallel.activation_checkpointing
    if mode is True and world.device.type == "cpu" and not wants_blocks:
        options["options"] = {"cpp_wrapper": True}  # Calling small kernels from Python costs what fusing them gains.
    single_layers = all(next(block.children(), None) is None for block in blocks.values())
    cuda_graphs = mode in ("reduce-overhead", "max-autotune")
    by_block = wants_blocks and not single_layers and not cuda_graphs
    for module in blocks.values() if by_block else [model]:
        compile_in_place(module, **options)
