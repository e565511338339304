"""What `torch.nn` keeps private about modules."""

from torch import nn


def is_dropout(module: nn.Module) -> bool:
    """Return whether a module is one of torch's dropout layers, whose common base class is private."""
    return isinstance(module, nn.modules.dropout._DropoutNd)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `torch.compile(module)` made this module, or `module.compile()` was called on it."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
