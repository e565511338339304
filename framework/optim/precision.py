"""The dtypes of computation, weights and gradients, and the loss scale that fp16 needs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from framework.core.errors import require, require_choice, require_count, require_positive
from framework.core.tensors import map_tensors

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Precision:
    """`weights` and `gradients` set the dtypes in which those are kept. `layers` maps class names, such
    as LayerNorm, to the dtype that they keep their weights in and compute in.
    """

    weights: str | None = None
    gradients: str | None = None
    layers: Mapping[str, str | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings = {"weights": self.weights, "gradients": self.gradients}
        for key, name in (settings | {f"layers.{kind}": name for kind, name in self.layers.items()}).items():
            if name is not None:
                require_choice(f"precision.{key}", name, DTYPES)

    def compute(self, device: torch.device) -> str:
        return "fp32"

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        dtype = DTYPES[self.compute(device)]
        return torch.autocast(device.type, dtype) if dtype.itemsize == 2 else nullcontext()

    @property
    def input_dtype(self) -> torch.dtype | None:
        return DTYPES[self.weights] if self.weights else None

    def prepare(self, model: nn.Module) -> None:
        """Cast the model, before it is sharded."""
        chosen = {kind: DTYPES[name] for kind, name in self.layers.items() if name}
        kinds = {module: [kind.__name__ for kind in type(module).__mro__] for module in model.modules()}
        for kind in chosen:
            require_choice(
                "The layer type in precision.layers", kind, {name for names in kinds.values() for name in names}
            )
        dtypes: dict[nn.Module, torch.dtype | None] = dict.fromkeys(kinds, self.input_dtype)
        for module, names in kinds.items():
            if own := next((chosen[name] for name in names if name in chosen), None):
                dtypes |= dict.fromkeys(module.modules(), own)
                module.forward = partial(_in_dtype, module.forward, own)
        for module, dtype in dtypes.items():
            if dtype:
                # Buffers such as rotary frequencies and running statistics are only ever widened.
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.is_floating_point() and dtype.itemsize > buffer.dtype.itemsize:
                        setattr(module, name, buffer.to(dtype))
                for parameter in module.parameters(recurse=False):
                    if parameter.is_floating_point():
                        parameter.data = parameter.data.to(dtype)

    def loss_scale(self, device: torch.device) -> "LossScale | None":
        return LossScale(device, FP16.initial_scale, FP16.growth_interval) if self.compute(device) == "fp16" else None


def _in_dtype(forward: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    given: list[Tensor] = []

    def enter(tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            given.append(tensor)
            return tensor.to(dtype)
        return tensor

    args, kwargs = map_tensors((args, kwargs), enter)
    with torch.autocast(given[0].device.type, enabled=False) if given else nullcontext():
        outputs = forward(*args, **kwargs)
    return map_tensors(outputs, partial(cast_floats, dtype=given[0].dtype)) if given else outputs


def cast_floats(tensor: Any, dtype: torch.dtype) -> Any:
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.is_floating_point() else tensor


class FP32(Precision):
    """Computes in 32 bits."""


@dataclass
class FP64(Precision):
    weights: str | None = "fp64"

    def compute(self, device: torch.device) -> str:
        return "fp64"


class BF16(Precision):
    def compute(self, device: torch.device) -> str:
        return "bf16"


@dataclass
class FP16(Precision):
    initial_scale: float = 2.0**16
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("precision.initial_scale", self.initial_scale)
        require_count("precision.growth_interval", self.growth_interval)
        require(self.weights != "fp16", "Updates vanish in fp16 weights. Leave precision.weights unset.")

    def compute(self, device: torch.device) -> str:
        return "fp16"

    def loss_scale(self, device: torch.device) -> "LossScale":
        return LossScale(device, self.initial_scale, self.growth_interval)


class AutoPrecision(Precision):
    def compute(self, device: torch.device) -> str:
        if device.type != "cuda":
            return "fp32"
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


class LossScale:
    """Halves after an overflow, and doubles after `growth_interval` steps without one. It stays on the device."""

    def __init__(self, device: torch.device, initial: float, growth_interval: int):
        self.value = torch.tensor(initial, dtype=torch.float32, device=device)
        self.clean_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.growth_interval = growth_interval

    def update(self, raw_norm: Tensor) -> None:
        overflow = raw_norm.isfinite().logical_not().float()
        torch._amp_update_scale_(self.value, self.clean_steps, overflow, 2.0, 0.5, self.growth_interval)

    def state_dict(self) -> dict[str, float]:
        return {"value": float(self.value), "clean_steps": int(self.clean_steps)}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value.fill_(state["value"])
        self.clean_steps.fill_(state["clean_steps"])
