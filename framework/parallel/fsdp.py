"""FSDP's units: the modules whose parameters are gathered together, and what FSDP needs to be safe on them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_leaves, tree_map_only

from framework.core.errors import RunError
from framework.distributed.world import World
from framework.parallel.replicated import sparse_parameters

_END = -1
_ADVICE = (
    "All ranks must use the same blocks in the same order. Name only such blocks in parallel.blocks, or none: "
    "parallel.blocks=[]."
)


def unshardable(model: nn.Module) -> set[nn.Parameter]:
    """FSDP takes no scalars and no sparse gradients, and only one dtype in a unit."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        sizes[parameter.dtype] += parameter.numel()
    usual = max(sizes, key=sizes.__getitem__, default=None)
    odd = {p for p in model.parameters() if not (p.ndim and p.numel() and p.dtype == usual and p.is_contiguous())}
    return odd | sparse_parameters(model)


def uses(modules: Iterable[nn.Module]) -> Counter[nn.Parameter]:
    """Under how many names the modules hold each parameter."""
    return Counter(parameter for each in modules for _, parameter in each.named_parameters(remove_duplicate=False))


class Units:
    """`lines` lists the sets of ranks that gather and reduce with each other."""

    def __init__(self, world: World, mesh: Any, lines: list[list[int]], reduce_dtype: torch.dtype | None):
        self.mesh, self.policy = mesh, MixedPrecisionPolicy(reduce_dtype=reduce_dtype, cast_forward_inputs=False)
        self.used: set[nn.Parameter] = set()  # those that this rank has computed a gradient for
        self._reached: Counter[nn.Module] = Counter()  # how often a backward pass has reduced each unit
        self._outputs: list[Tensor] = []  # of the units, in this forward pass
        self._peers = dist.new_subgroups_by_enumeration(lines, world.timeout, backend="gloo")[0]
        self._modules: list[Any] = []
        self._names: list[str] = []
        self._calls: list[tuple[Any, Tensor]] = []

    def add(self, modules: Mapping[str, nn.Module], whole: set[nn.Parameter]) -> None:
        """Shard each module but for the `whole` parameters. They are freed again after its forward pass."""
        for name, module in modules.items():
            module.register_forward_hook(self._see_outputs)
            self._shard(module, whole, reshard_after_forward=True)
            module.register_forward_pre_hook(partial(self._announce, len(self._names)), prepend=True)
            self._names.append(name)

    def add_root(self, module: nn.Module, whole: set[nn.Parameter]) -> None:
        """Shard what is left. It stays gathered from the forward pass to the backward pass."""
        self._shard(module, whole)

    def _shard(self, module: nn.Module, whole: set[nn.Parameter], **options: Any) -> None:
        fully_shard(module, mesh=self.mesh, mp_policy=self.policy, ignored_params=whole, **options)
        self._modules.append(module)
        if group := _group(module):
            group.post_backward = partial(self._fill_unused, module, group, group.post_backward)

    def _fill_unused(self, module: nn.Module, group: Any, post_backward: Any, *args: Any) -> None:
        """FSDP reduces only the gradients that this rank has, so ranks that differ would mix them up."""
        self._reached[module] += group.is_unsharded
        for each in group.fsdp_params if group.is_unsharded else ():
            parameter = each.unsharded_param
            if parameter.grad is not None:
                self.used.add(each.sharded_param)
            elif parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        post_backward(*args)

    @torch.compiler.disable
    def _announce(self, number: int, *_: Any) -> None:
        """Ranks that call different units would gather each other's parameters, and never notice."""
        highest = torch.tensor([number, -number], device="cpu")
        self._calls.append((dist.all_reduce(highest, dist.ReduceOp.MAX, self._peers, async_op=True), highest))
        if number == _END or self.mesh.device_type == "cpu":  # with a GPU, the host can run ahead
            self._compare_calls()

    def _compare_calls(self) -> None:
        calls, self._calls = self._calls, []
        for work, highest in calls:
            work.wait()
            if highest.sum():
                raise RunError(f"Only some ranks called {self._names[int(highest[0])]}. {_ADVICE}")

    @torch.compiler.disable
    def _see_outputs(self, module: nn.Module, inputs: Any, outputs: Any) -> Any:
        """An in-place operation on a view, such as a Linear's output, would drop FSDP's backward hook."""
        if any(map(_is_view, tree_leaves(outputs))):
            outputs = tree_map_only(_is_view, Tensor.clone, outputs)
        self._outputs += [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.requires_grad]
        return outputs

    def end_pass(self, root: Tensor | None = None) -> Any:
        """A rank whose `root` is a constant must still go back through its units, as the others do."""
        outputs, self._outputs = self._outputs, []
        if self._names:
            self._announce(_END)
        if root is None or root.requires_grad:
            return root
        return sum((each.flatten()[:0].sum() for each in outputs), root + root.new_zeros((), requires_grad=True))

    def take_reached(self) -> list[int]:
        reached, self._reached = self._reached, Counter()
        return [reached[module] for module in self._modules[: len(self._names)]]

    def check_reached(self, mine: list[int], means: list[float]) -> None:
        """Ranks that go back through different units of one size have summed unrelated gradients."""
        for name, count, mean in zip(self._names, mine, means):
            if count != mean:
                raise RunError(f"The loss depends on {name} on only some ranks. {_ADVICE}")

    def follow_freezing(self) -> None:
        """FSDP notes at its first pass which parameters are trainable."""
        for group in filter(None, map(_group, self._modules)):
            group._init_mp_dtypes()
            for each in group.fsdp_params:
                if hasattr(each, "_unsharded_param"):
                    each._unsharded_param.requires_grad_(each.sharded_param.requires_grad)

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()


def _group(module: Any) -> Any:
    return module._get_fsdp_state()._fsdp_param_group


def _is_view(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.requires_grad and leaf._base is not None
