"""FSDP's units, which are the modules whose parameters are gathered together, and the checks that make them safe.

FSDP assumes that all ranks call the same units in the same order, and get gradients for the same parameters. Where
they do not, it hangs or silently adds up unrelated numbers. `FSDPUnits` mends what it can, and raises for the rest.
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from framework.compat.pytorch import is_view, tree_leaves, tree_map_only
from framework.compat.torch_distributed import before_fsdp_reduces, refresh_fsdp_requires_grad
from framework.core.errors import RunError
from framework.parallel.replicated import sparse_parameters

_END_OF_PASS = -1  # is announced in place of a unit's number
_ADVICE = (
    "All ranks must use the same blocks in the same order. Name only such blocks in parallel.blocks, or none: "
    "parallel.blocks=[]."
)


def unshardable(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that must stay whole. FSDP takes only dense, contiguous arrays of one dtype."""
    numbers_by_dtype: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        numbers_by_dtype[parameter.dtype] += parameter.numel()
    usual_dtype = max(numbers_by_dtype, key=numbers_by_dtype.__getitem__, default=None)
    return sparse_parameters(model) | {
        parameter
        for parameter in model.parameters()
        if not (parameter.ndim and parameter.numel() and parameter.dtype == usual_dtype and parameter.is_contiguous())
    }


def count_names(module: nn.Module) -> Counter[nn.Parameter]:
    """Count the names under which a module holds each parameter. A tied parameter has several."""
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


class FSDPUnits:
    """The units that are sharded over one mesh. `host_group` is a gloo group of the same ranks."""

    def __init__(self, mesh: DeviceMesh, host_group: dist.ProcessGroup | None, reduce_dtype: torch.dtype | None):
        self.host_group = host_group
        self._mesh = mesh
        self._policy = MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        self._units: dict[str, nn.Module] = {}  # without the root; a unit's number is its place here
        self._sharded: list[nn.Module] = []  # with the root
        self._outputs: list[Tensor] = []  # of the units, in this forward pass
        self._announcements: list[tuple[dist.Work, Tensor]] = []  # those that have yet to be compared
        self._used: set[nn.Parameter] = set()  # those that this rank has computed a gradient for, in this update
        self._reductions: Counter[nn.Module] = Counter()  # how often each unit has been reduced, in this update

    def add(self, modules: Mapping[str, nn.Module], whole: set[nn.Parameter]) -> None:
        """Shard each module, except for the `whole` parameters. A unit is gathered for each of its passes."""
        for name, module in modules.items():
            module.register_forward_hook(self._after_forward)
            self.shard(module, whole, reshard_after_forward=True)
            module.register_forward_pre_hook(partial(self._announce, len(self._units)), prepend=True)
            self._units[name] = module

    def shard(self, module: nn.Module, whole: set[nn.Parameter], **options: Any) -> None:
        """Shard a module without making it a unit, as suits the root. `options` go to `fully_shard`."""
        fully_shard(module, mesh=self._mesh, mp_policy=self._policy, ignored_params=whole, **options)
        before_fsdp_reduces(module, partial(self._fill_unused, module))
        self._sharded.append(module)

    def _fill_unused(self, module: nn.Module, gathered_copies: dict[nn.Parameter, nn.Parameter]) -> None:
        """Give unused parameters zeros. FSDP sends only the gradients that exist, so ranks would mix them up."""
        self._reductions[module] += 1
        for sharded, gathered in gathered_copies.items():
            if gathered.grad is not None:
                self._used.add(sharded)
            elif gathered.requires_grad:
                gathered.grad = torch.zeros_like(gathered)

    @torch.compiler.disable
    def _announce(self, number: int, *_hook_arguments: Any) -> None:
        """Tell the other ranks which unit this one is about to gather, and raise if they are at another."""
        extremes = torch.tensor([number, -number], device="cpu")  # These become the maximum and minus the minimum.
        work = dist.all_reduce(extremes, dist.ReduceOp.MAX, self.host_group, async_op=True)
        self._announcements.append((work, extremes))
        if number != _END_OF_PASS and self._mesh.device_type != "cpu":  # With a GPU, the host may run ahead.
            return
        announcements, self._announcements = self._announcements, []
        for work, extremes in announcements:
            work.wait()
            highest, minus_lowest = extremes.tolist()
            if highest != -minus_lowest:
                raise RunError(f"Only some ranks called {list(self._units)[highest]}. {_ADVICE}")

    @torch.compiler.disable
    def _after_forward(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        # An in-place operation on a view, such as a Linear's output, would drop FSDP's backward hook.
        if any(map(_is_view_with_grad, tree_leaves(outputs))):
            outputs = tree_map_only(_is_view_with_grad, Tensor.clone, outputs)
        self._outputs += [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]
        return outputs

    def end_pass(self) -> None:
        """End a forward pass, and raise if ranks have called different units in it. Collective."""
        self._outputs = []
        if self._units:
            self._announce(_END_OF_PASS)

    def end_training_pass(self, loss: Tensor) -> Tensor:
        """Do `end_pass`, and return the loss to backpropagate.

        A constant loss is tied to the units' outputs, so that this rank goes back through them as the others do.
        """
        outputs = self._outputs
        self.end_pass()
        if loss.requires_grad:
            return loss
        return sum((output.flatten()[:0].sum() for output in outputs), loss + loss.new_zeros((), requires_grad=True))

    def take_usage(self) -> tuple[set[nn.Parameter], list[int]]:
        """Return the parameters that this rank used in an update, and how often it reduced each unit. Reset both."""
        used, self._used = self._used, set()
        reductions = [self._reductions[module] for module in self._units.values()]
        self._reductions.clear()
        return used, reductions

    def check_reductions(self, own: list[int], means: list[float]) -> None:
        """Raise if this rank's counts are not the mean over ranks: it has then been summing unrelated gradients."""
        for name, count, mean in zip(self._units, own, means):
            if count != mean:
                raise RunError(f"The loss depends on {name} on only some ranks. {_ADVICE}")

    def refresh_requires_grad(self) -> None:
        for module in self._sharded:
            refresh_fsdp_requires_grad(module)

    def reshard(self) -> None:
        for module in self._sharded:
            assert isinstance(module, FSDPModule)
            module.reshard()


def _is_view_with_grad(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and is_view(leaf)
