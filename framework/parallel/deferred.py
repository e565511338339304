"""Building a model that does not fit one rank, with the weights that it would have on one.

On the meta device an initialiser draws no random numbers, and torch's own skip their work there. So the
constructor runs for real, but each large tensor gives up its memory as soon as the next one is touched.
What is kept is how to make it again: the operations that filled it, with the generator's state at each.
The parameters then move to the meta device, are sharded there, and are made again one at a time.
"""

import itertools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.core.trees import fill

_LARGE = 2**16  # bytes; smaller tensors stay in memory
_OVERWRITES = {"normal_", "uniform_", "fill_", "zero_"}
_UNFILLED = {"empty", "empty_like", "empty_strided", "new_empty"}


@dataclass(eq=False)
class _Recipe:
    storage: torch.UntypedStorage
    size: int
    steps: list[Callable[[], None]] | None  # None: it came from other tensors, so it is set aside on disk
    offset: int | None = None


@dataclass(eq=False)
class Recorder(TorchDispatchMode):
    recipes: dict[int, _Recipe] = field(default_factory=dict)
    resident: set[_Recipe] = field(default_factory=set)

    def __post_init__(self) -> None:
        super().__init__()
        self.spill = tempfile.TemporaryFile()  # noqa: SIM115

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def _find(self, value: Any) -> _Recipe | None:
        plain = isinstance(value, Tensor) and value.layout == torch.strided and value.is_cpu
        return self.recipes.get(value.untyped_storage()._cdata) if plain else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor | torch.Generator)]
        touched = {recipe for leaf in given if (recipe := self._find(leaf))}
        target = self._find(args[0]) if args and func._schema.is_mutable else None
        if target and name in _OVERWRITES and len(given) == 1 and args[0].nbytes == target.size:
            target.steps = []
        self._hold(touched)
        state = torch.get_rng_state() if target else None
        result = func(*args, **kwargs)
        if target and target.steps is not None and len(given) == 1:
            target.steps.append(partial(_redo, func, args[0].detach(), args[1:], kwargs, state))
        elif func._schema.is_mutable:
            for recipe in touched:
                recipe.steps = None
        fresh = isinstance(result, Tensor) and result.layout == torch.strided and result.is_cpu
        if fresh and result.nbytes >= _LARGE and not self._find(result):
            storage = result.untyped_storage()
            recipe = self.recipes[storage._cdata] = _Recipe(
                storage, storage.nbytes(), [] if name in _UNFILLED else None
            )
            self._hold(touched)
            self.resident.add(recipe)
        return result

    def _hold(self, wanted: set[_Recipe]) -> None:
        """Have these in memory, and no others."""
        if not wanted and len(self.resident) < 4:
            return
        for recipe in self.resident - wanted:
            self._release(recipe)
        for recipe in wanted - self.resident:
            self._restore(recipe)
        self.resident = set(wanted)

    def _release(self, recipe: _Recipe) -> None:
        storage = recipe.storage
        unused = torch._C._storage_Use_Count(storage._cdata) == 1
        if unused or not storage.resizable() or storage.nbytes() != recipe.size:  # gone, or shared with numpy
            del self.recipes[storage._cdata]
            return
        if recipe.steps is None:
            recipe.offset = self.spill.seek(0, 2) if recipe.offset is None else self.spill.seek(recipe.offset)
            self.spill.write(_memory(storage))
        storage.resize_(0)

    def _restore(self, recipe: _Recipe) -> None:
        recipe.storage.resize_(recipe.size)
        if recipe.steps is None:
            self.spill.seek(recipe.offset or 0)
            self.spill.readinto(_memory(recipe.storage))
        for step in recipe.steps or ():
            step()

    def keep_only(self, parameters: list[Tensor]) -> None:
        """The constructor is done. Everything but these parameters returns to memory for good."""
        deferred = {self._find(parameter) for parameter in parameters}
        for key, recipe in list(self.recipes.items()):
            if recipe not in deferred:
                if recipe not in self.resident and torch._C._storage_Use_Count(key) > 1:
                    self._restore(recipe)
                self.resident.discard(recipe)
                del self.recipes[key]

    def read(self, tensor: Tensor) -> Tensor:
        """The tensor with its values, until the next call."""
        if recipe := self._find(tensor):
            for done in self.resident - {recipe}:
                self._release(done)
            self.resident &= {recipe}
            self._hold({recipe})
        return tensor


def _memory(storage: torch.UntypedStorage) -> Any:
    # By way of DLPack, because Tensor.numpy() would forbid resizing the storage ever after.
    return np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))


def _redo(func: Any, view: Tensor, args: Any, kwargs: Any, state: Tensor) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        func(view, *args, **kwargs)


class Deferred:
    """A model whose parameters are on the meta device, and the means to give them their values."""

    def __init__(self, source: nn.Module | Callable[[], nn.Module]):
        self.recorder = Recorder()
        if isinstance(source, nn.Module):
            self.model = source
        else:
            with self.recorder:
                self.model = source()
        self.recorder.keep_only(list(self.model.parameters()))
        self.values: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        twins = {
            id(value): nn.Parameter(
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"), value.requires_grad
            )
            for value in self.values.values()
        }
        for name, value in self.values.items():
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, twins[id(value)])

    def materialise(self, device: torch.device, held: set[str]) -> None:
        """Give memory and values to this rank's part of the named parameters and buffers."""
        for name, parameter in self.model.named_parameters():
            if name in held:
                real = nn.Parameter(torch.empty_like(parameter, device=device), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, real)
                fill(parameter, self.recorder.read(self.values[name]))
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            owner, _, leaf = name.rpartition(".")
            setattr(self.model.get_submodule(owner), leaf, buffer.to(device if name in held else "meta"))
        self.recorder.spill.close()
        self.recorder.recipes.clear()
        self.values.clear()


def tensor_names(module: nn.Module, prefix: str = "") -> set[str]:
    named = (
        module.named_parameters(prefix, remove_duplicate=False),
        module.named_buffers(prefix, remove_duplicate=False),
    )
    return {name for name, _ in itertools.chain(*named)}
