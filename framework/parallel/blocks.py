"""A model's repeated blocks: the units of sharding, activation checkpointing and compilation."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.core.catalog import find_modules
from framework.core.errors import require, require_choice
from framework.distributed.world import World
from framework.parallel.options import Parallel

_FEW_BLOCKS = 6
COMPILE_MODES = (False, True, "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def find_blocks(model: nn.Module, options: Parallel) -> dict[str, nn.Module]:
    """Those that `parallel.blocks` names, or else the outermost members of lists that repeat a class."""
    if options.blocks is not None:
        return find_modules(model, options.blocks, "parallel.blocks")
    return _repeated(model, "")


def _repeated(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
    children = {name: child for name, child in module.named_children() if next(child.parameters(), None) is not None}
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    kinds = Counter(type(child) for child in children.values())
    blocks: dict[str, nn.Module] = {}
    for name, child in children.items():
        if is_list and kinds[type(child)] > 1 and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            blocks[prefix + name] = child
        else:
            blocks |= _repeated(child, f"{prefix}{name}.")
    return blocks


def checkpoint_activations(model: nn.Module, blocks: dict[str, nn.Module]) -> None:
    require(blocks, f"{type(model).__name__} has no repeated blocks to checkpoint. Name them in parallel.blocks.")
    for block in blocks.values():  # in place, so that parameters keep their names
        norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
        block.forward = partial(_recomputed, block.forward, norms)


def _recomputed(forward: Any, norms: list[nn.Module], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo compiles nothing under `checkpoint` unless the call is in code other than torch's."""
    if norms and not torch.compiler.is_compiling():  # a compiled graph changes its buffers only once
        kwargs["context_fn"] = lambda: (nullcontext(), _scratch_statistics(norms))
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


@contextmanager
def _scratch_statistics(norms: list[nn.Module]) -> Iterator[None]:
    """The second pass must not count the batch again."""
    kept = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in kept:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in kept:
            setattr(norm, name, buffer)


def compile_blocks(
    model: nn.Module, blocks: dict[str, nn.Module], mode: bool | str, parallel: Parallel, world: World
) -> None:
    """Blocks that are alike compile once. A model of few blocks or single layers, or under CUDA graphs, goes whole."""
    degrees = parallel.degrees(world.size)
    require_choice("compile", mode, COMPILE_MODES)
    # Tracing a tensor-parallel backward pass with symbolic shapes recurses without end.
    options: Any = {"mode": None if mode is True else mode, "dynamic": False if degrees["tensor"] > 1 else None}
    if any(degree > 1 for axis, degree in degrees.items() if axis != "replicate"):
        require(blocks, f"{type(model).__name__} has no repeated blocks to compile. Name them in parallel.blocks.")
        for block in blocks.values():  # not the whole call: after FSDP's hooks, torch's own layers would be skipped
            block.forward = torch.compile(block.forward, **options)
        return
    composite = any(next(block.children(), None) is not None for block in blocks.values())
    many = len(blocks) > _FEW_BLOCKS or parallel.blocks or parallel.activation_checkpointing
    if mode is True and world.device.type == "cpu" and not many:
        options["options"] = {"cpp_wrapper": True}  # calling small kernels from Python costs what fusing them gains
    for module in blocks.values() if composite and many and mode in (True, "max-autotune-no-cudagraphs") else [model]:
        if type(module).forward.__module__.startswith("torch.nn."):  # compile() would skip nn.Sequential in silence
            module._compiled_call_impl = torch.compile(partial(_call, module), **options)
        else:
            module.compile(**options)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)
