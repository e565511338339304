"""What `torch.nn` keeps private about modules and parameters."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_dropout(module: nn.Module) -> bool:
    """Return whether a module is one of torch's dropout layers, whose common base class is private."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `torch.compile(module)` made this module, or `module.compile()` was called on it."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def compile_in_place(module: nn.Module, **options: Any) -> None:
    """Do what `module.compile(**options)` does, also for torch's own classes, which that skips in silence."""
    if type(module).forward.__module__.startswith("torch.nn."):
        module._compiled_call_impl = torch.compile(partial(_call, module), **options)
    else:
        module.compile(**options)


def _call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Give the compiler a frame outside torch's own code, which is where it starts to trace."""
    return module._call_impl(*args, **kwargs)


def persistent_buffer_slots(model: nn.Module) -> list[tuple[dict[str, Tensor | None], str]]:
    """List the buffers of the state dict, each as its module's live table of buffers and its key in that table.

    Only `state_dict()` tells publicly which buffers persist, and a user's hooks may rename or copy its entries.
    """
    return [
        (module._buffers, name)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and not buffer.is_meta and name not in module._non_persistent_buffers_set
    ]


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Return whether a hook waits for the parameter's gradient. torch can register one, but not list them."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
