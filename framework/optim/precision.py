"""The dtypes of computation, weights and gradients, and the loss scale that fp16 needs."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.compat.pytorch import update_loss_scale_
from framework.core.errors import require, require_choice, require_count, require_positive
from framework.core.tensors import map_tensors

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class LossScale:
    """The factor that keeps fp16 gradients from underflowing. It stays on the device, so the host never waits for it.

    It halves after an overflow, and doubles after `growth_interval` steps without one.
    """

    def __init__(self, device: torch.device, initial: float, growth_interval: int):
        self.value = torch.tensor(initial, dtype=torch.float32, device=device)
        self._clean_steps = torch.zeros((), dtype=torch.int32, device=device)
        self._growth_interval = growth_interval

    def update(self, raw_norm: Tensor) -> None:
        """Adjust the scale after a step whose gradients, while still scaled, had this norm."""
        overflow = raw_norm.isfinite().logical_not().float()
        update_loss_scale_(self.value, self._clean_steps, overflow, 2.0, 0.5, self._growth_interval)

    def state_dict(self) -> dict[str, float]:
        return {"value": float(self.value), "clean_steps": int(self._clean_steps)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value.fill_(state["value"])
        self._clean_steps.fill_(state["clean_steps"])


@dataclass
class Precision:
    """The arguments that all `precision` options share. A dtype is "fp64", "fp32", "bf16" or "fp16".

    Args:
        weights: The dtype that weights are kept in, and that floating inputs are cast to. By default, the model's own.
        gradients: The dtype that gradients are accumulated and reduced in. By default, that of their weights.
        layers: Maps class names, such as "LayerNorm", to the dtype that those layers keep weights in and compute in.
    """

    weights: str | None = None
    gradients: str | None = None
    layers: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = {"weights": self.weights, "gradients": self.gradients}
        settings |= {f"layers.{class_name}": dtype for class_name, dtype in self.layers.items()}
        for key, dtype in settings.items():
            if dtype is not None:
                require_choice(f"precision.{key}", dtype, DTYPES)

    def compute(self, device: torch.device) -> str:
        """Return the name of the dtype that forward passes compute in on this device."""
        return "fp32"

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Return the context that forward passes run in."""
        dtype = DTYPES[self.compute(device)]
        return torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext()

    @property
    def input_dtype(self) -> torch.dtype | None:
        """The dtype that floating inputs are cast to, if any."""
        return DTYPES[self.weights] if self.weights else None

    def loss_scale(self, device: torch.device) -> LossScale | None:
        """Return a new loss scale, if this precision needs one on the device."""
        if self.compute(device) != "fp16":
            return None
        return LossScale(device, FP16.initial_scale, FP16.growth_interval)

    def prepare(self, model: nn.Module) -> None:
        """Cast the model in place as `weights` and `layers` say. This must happen before it is sharded."""
        layer_dtypes = {class_name: DTYPES[dtype] for class_name, dtype in self.layers.items() if dtype}
        class_names = {module: [cls.__name__ for cls in type(module).__mro__] for module in model.modules()}
        for class_name in layer_dtypes:
            require_choice("The layer type in precision.layers", class_name, set().union(*class_names.values()))
        dtypes = dict.fromkeys(model.modules(), self.input_dtype)
        for module, names in class_names.items():
            if layer_dtype := next((layer_dtypes[name] for name in names if name in layer_dtypes), None):
                dtypes |= dict.fromkeys(module.modules(), layer_dtype)
                module.forward = partial(_forward_in_dtype, module.forward, layer_dtype)
        for module, dtype in dtypes.items():
            if dtype:
                _cast_own_tensors(module, dtype)


# This makes `help()` explain the arguments of the options that inherit the constructor.
Precision.__init__.__doc__ = Precision.__doc__


class FP32(Precision):
    """Compute in the dtype of the weights, without autocast. It takes the arguments of `Precision`."""


class BF16(Precision):
    """Compute in bfloat16, by autocast. It takes the arguments of `Precision`."""

    def compute(self, device: torch.device) -> str:
        return "bf16"


class AutoPrecision(Precision):
    """Compute in bf16 on a GPU that has it, in fp16 on another, and in fp32 on a CPU. See `Precision` for arguments."""

    def compute(self, device: torch.device) -> str:
        if device.type != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


@dataclass
class FP64(Precision):
    """Compute in float64, by casting the model and floating inputs.

    Args:
        weights: The dtype that weights are kept in, and that floating inputs are cast to.
        gradients: The dtype that gradients are accumulated and reduced in. By default, that of their weights.
        layers: Maps class names, such as "LayerNorm", to the dtype that those layers keep weights in and compute in.
    """

    weights: str | None = "fp64"

    def compute(self, device: torch.device) -> str:
        return "fp64"


@dataclass
class FP16(Precision):
    """Compute in float16, by autocast, with a loss scale that halves after each overflow.

    Args:
        weights: The dtype that weights are kept in, which cannot be "fp16". By default, the model's own.
        gradients: The dtype that gradients are accumulated and reduced in. By default, that of their weights.
        layers: Maps class names, such as "LayerNorm", to the dtype that those layers keep weights in and compute in.
        initial_scale: The loss scale at the first step.
        growth_interval: The scale doubles after this many steps without an overflow.
    """

    initial_scale: float = 2.0**16
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("precision.initial_scale", self.initial_scale)
        require_count("precision.growth_interval", self.growth_interval)
        require(self.weights != "fp16", "Updates vanish in fp16 weights. Leave precision.weights unset.")

    def compute(self, device: torch.device) -> str:
        return "fp16"

    def loss_scale(self, device: torch.device) -> LossScale:
        return LossScale(device, self.initial_scale, self.growth_interval)


def _cast_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    # Buffers, such as rotary frequencies and running statistics, are only ever widened.
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_floating_point() and dtype.itemsize > buffer.dtype.itemsize:
            setattr(module, name, buffer.to(dtype))
    for parameter in module.parameters(recurse=False):
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _forward_in_dtype(forward: Callable[..., Any], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    """Run a layer in `dtype` without autocast, and cast its outputs back to the dtype of its first floating input."""
    floats: list[Tensor] = []  # those that have been cast, in order

    def cast(value: Any, target: torch.dtype) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            floats.append(value)
            return value.to(target)
        return value

    args, kwargs = map_tensors((args, kwargs), partial(cast, target=dtype))
    if not floats:
        return forward(*args, **kwargs)
    with torch.autocast(floats[0].device.type, enabled=False):
        outputs = forward(*args, **kwargs)
    return map_tensors(outputs, partial(cast, target=floats[0].dtype))
