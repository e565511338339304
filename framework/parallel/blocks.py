"""A model's repeated blocks, such as a transformer's layers: finding, checkpointing and compiling them."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.compat.torch_modules import compile_in_place
from framework.core.catalog import find_modules
from framework.core.errors import require, require_choice
from framework.distributed.world import World
from framework.parallel.options import Parallel

COMPILE_MODES = (False, True, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_FEW_BLOCKS = 6  # A model with no more than this is compiled whole.


def find_blocks(model: nn.Module, options: Parallel) -> dict[str, nn.Module]:
    """Return the modules that `parallel.blocks` names, or else the outermost members of lists that repeat a class."""
    if options.blocks is not None:
        return find_modules(model, options.blocks, "parallel.blocks")
    return _repeated(model, "")


def _repeated(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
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


def checkpoint_activations(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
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


def compile_blocks(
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
