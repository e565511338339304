"""Tensor parallel: dividing single layers among ranks that get the same examples, and checking the plan for it."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from framework.core.catalog import find_modules
from framework.core.errors import ConfigError, RunError, require
from framework.core.tensors import is_sharded, local_tensor
from framework.distributed.world import World
from framework.parallel.deferred import tensor_names
from framework.parallel.fsdp import count_names

_MOST_CHECKED_STEPS = 10  # Behind a layer that starts at zero, the first gradients are zero and show nothing.


def apply_plan(model: nn.Module, mesh: DeviceMesh, plan: Mapping[str, str | None]) -> set[str]:
    """Divide the layers that the plan names. Return the names of the tensors that have the style `summed`."""
    tied = {parameter for parameter, count in count_names(model).items() if count > 1}
    summed: set[str] = set()
    for pattern, style in plan.items():
        if not style:
            continue
        for name, module in find_modules(model, pattern, "parallel.plan").items():
            if style == "summed":
                summed |= tensor_names(module, name)
            else:
                _divide(module, f"parallel.plan: {name}", style, mesh, tied)
    return summed


def _divide(layer: nn.Module, where: str, style: str, mesh: DeviceMesh, tied: set[nn.Parameter]) -> None:
    if not isinstance(layer, nn.Linear | nn.Embedding):
        raise ConfigError(f"{where} is not a Linear or an Embedding.")
    require(not is_sharded(layer.weight), f"{where} is named twice.")
    require(not getattr(layer, "sparse", False), f"{where} has sparse gradients, so it cannot be divided.")
    require(layer.weight not in tied, f"{where} shares its weight with another layer, so it cannot be divided.")
    is_embedding = isinstance(layer, nn.Embedding)
    inputs, outputs = layer.weight.shape if is_embedding else reversed(layer.weight.shape)
    torch_style: ParallelStyle
    if style.startswith("colwise"):
        width = outputs
        torch_style = ColwiseParallel(output_layouts=Replicate() if style == "colwise_gathered" else None)
    else:
        width = inputs
        takes_whole_input = style == "rowwise_scattered" or is_embedding
        torch_style = RowwiseParallel(input_layouts=Replicate() if takes_whole_input else None)
    require(width % mesh.size() == 0, f"{where} has a width of {width}, which {mesh.size()} does not divide.")
    frozen = [name for name, parameter in layer.named_parameters() if not parameter.requires_grad]
    parallelize_module(layer, mesh, torch_style, src_data_rank=None)
    for name in frozen:  # torch has made new parameters, which may all be trainable.
        layer.get_parameter(name).requires_grad_(False)


class PlanCheck:
    """Checks in a stage's first steps that undivided parameters get the same gradient on all tensor-parallel ranks.

    One that acts between a colwise and a rowwise layer gets only a part of its gradient, and nothing else shows it.
    `peer_key` is the same on the ranks that divide the same layers.
    """

    def __init__(self, world: World, peer_key: tuple[int, ...]):
        self._world = world
        self._peer_key = peer_key
        self._steps_left = 0

    @property
    def pending(self) -> bool:
        """Whether this step should call `compare`."""
        return self._steps_left > 0

    def restart(self) -> None:
        """Check again, because other parameters may be trainable."""
        self._steps_left = _MOST_CHECKED_STEPS

    def compare(self, undivided: Mapping[str, nn.Parameter]) -> None:
        """Raise if the norms of these parameters' gradients differ between peers. Collective."""
        own_norms = {
            name: float(local_tensor(parameter.grad).to_dense().norm())
            for name, parameter in undivided.items()
            if parameter.grad is not None
        }
        gathered = self._world.all_gather_object((self._peer_key, own_norms))
        all_norms = [norm for _, norms in gathered for norm in norms.values()]
        if not all(norm < torch.inf for norm in all_norms):  # A step that overflowed shows nothing.
            return
        self._steps_left = 0 if all(all_norms) else self._steps_left - 1
        first_of_peers: dict[tuple[int, ...], dict[str, float]] = {}
        for peer_key, norms in gathered:
            # The fault spreads backwards, so the last parameter that differs is the one to name.
            for name, expected in reversed(first_of_peers.setdefault(peer_key, norms).items()):
                if abs(norms.get(name, 0.0) - expected) > 1e-3 * expected:
                    raise RunError(
                        f"Under parallel.plan, the gradient of {name} differs between ranks. If it acts between a "
                        "colwise and a rowwise layer, give its module the style summed; otherwise pair those layers."
                    )
