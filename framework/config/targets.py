"""`_target_` nodes: finding the callable, checking the keys against its signature, and calling it."""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from hydra._internal.utils import _locate

from framework.config import hints
from framework.config.job import Job
from framework.config.loader import STORED
from framework.config.tree import Key, dotted, leaves
from framework.core.errors import ConfigError, nearest, require
from framework.core.paths import CONF

_SPECIAL = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
_PLAIN = (bool, int, float, str, type(None))
# What these modules define is cheap to make and checks its own values, so validation makes it.
_CHEAP = tuple(
    f"framework.{name}"
    for name in ("optim", "parallel", "distributed", "callbacks", "trackers", "data.spec", "data.accumulation")
)


class Unbuilt:
    """Stands in, during validation, for an object that may be slow to make."""

    def __init__(self, target: Any):
        self.target = target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name) if inspect.isclass(self.target) else self


@dataclass
class Regenerated:
    """A generator function as a dataset, which is called anew for each pass."""

    call: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.call()


@cache
def _parameters(target: Any) -> Mapping[str, inspect.Parameter] | None:
    """None where the target does not say what it takes."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None
    if inspect.isclass(target) and target.__module__.startswith("torch.nn") and "kwargs" in signature.parameters:
        return {}  # a layer without a constructor of its own takes nothing
    try:
        return inspect.signature(target, eval_str=True).parameters
    except Exception:  # an annotation names something that is imported only for type checkers
        return signature.parameters


class Targets:
    """With `dry`, everything is checked, but only what is cheap is made."""

    def __init__(self, job: Job, *, dry: bool):
        self.job, self.dry = job, dry

    def origin(self, key: Key) -> str:
        found = (self.job.origins.get(dotted(key[:length])) for length in range(len(key), 0, -1))
        return next(filter(None, found), STORED)

    def where(self, key: Key) -> str:
        return f"{dotted(key)} ({self.origin(key)})"

    def require_used(self, key: Key, value: Any, owner: str, known: Collection[Any], kept: bool = False) -> None:
        """A key that is no setting is fine if an interpolation reads it."""
        used = self.job.referenced
        for leaf in [leaf for leaf, _ in leaves(value, key)] or [key]:
            name = dotted(leaf)
            read = any(
                f"{name}.".startswith(f"{each}.") or each.startswith(f"{name}.")
                for each in used
                if len(each) >= len(dotted(key))
            )
            if read or (kept and self.origin(leaf) == STORED):
                continue
            if any(each.startswith(f"{dotted(key)}.") for each in used):
                raise ConfigError(f"{self.where(leaf)} is not used by anything. {nearest(name, used)}")
            real = [each for each in self.job.origins if not f"{each}.".startswith(f"{dotted(key)}.")]
            raise ConfigError(f"{self.where(key)} is not a setting of {owner}. {hints.for_key(key, known, real)}")

    def find(self, node: Any, key: Key) -> Any:
        if not isinstance(node, Mapping):
            option = f" To choose that option, put `- override /{key[0]}: {node}` in the experiment's defaults."
            hint = option * (isinstance(node, str) and (CONF / dotted(key) / f"{node[:99]}.yaml").is_file())
            raise ConfigError(
                f"{self.where(key)} must be a mapping with a _target_, not {node!r}.{hint}{hints.for_value(node)}"
            )
        if "_target_" not in node:
            typo = next((name for name in node if "target" in str(name)), None)
            hint = f"Did you mean _target_ by {typo}?" if typo else "Is its name misspelt, or its option not chosen?"
            raise ConfigError(f"{self.where(key)} has no _target_. {hint}")
        try:
            target = _locate(str(node["_target_"]))
        except (ImportError, ValueError) as error:
            detail = hints.for_target(str(node["_target_"]), error.__cause__ or error)
            raise ConfigError(
                f"{self.where((*key, '_target_'))}: {node['_target_']} cannot be imported. {detail}"
            ) from error
        require(callable(target), f"{self.where((*key, '_target_'))}: {node['_target_']} is not a class or function.")
        return target

    def make(self, node: Any, key: Key, callables: bool = False) -> Any:
        """With `callables`, the node or its members are meant to be called later, as for `function`."""
        if isinstance(node, list):
            return [self.make(item, (*key, place), callables) for place, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return node
        if "_target_" not in node:
            for name in node:
                require(
                    str(name).strip("_") != "target" or name == "target",
                    f"{self.where((*key, name))} must be _target_.",
                )
            return {name: self.make(child, (*key, name), callables) for name, child in node.items()}
        call = self.partial(node, key)
        missing, is_class = self.missing(call), inspect.isclass(_function(call))
        if node.get("_partial_") or (missing and callables and not is_class):
            return call
        if missing:
            hint = " To pass the function itself, add _partial_: true." * (not is_class)
            raise ConfigError(f"{dotted((*key, missing[0]))} must be set: {_name(call)} has no default for it.{hint}")
        if key[0] == "data" and inspect.isgeneratorfunction(call):
            return Regenerated(call)
        if self.dry and not str(getattr(_function(call), "__module__", "")).startswith(_CHEAP):
            return Unbuilt(_function(call))
        return call()

    def function(self, node: Any, key: Key) -> Any:
        """Something that the framework will call. A function that lacks arguments needs no `_partial_`."""
        if node is None:
            return None
        self.find(node, key)
        return self.make(node, key, callables=True)

    def missing(self, call: Any) -> list[str]:
        given, count = getattr(call, "keywords", {}), len(getattr(call, "args", ()))
        listed = list((_parameters(_function(call)) or {}).values())[count:]
        named = [each for each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return [each.name for each in named if each.default is each.empty and each.name not in given]

    def partial(self, node: Any, key: Key, ours: Collection[str] = ()) -> Callable[..., Any]:
        """The target with its arguments. `ours` are keys that the framework reads itself."""
        target = self.find(node, key)
        parameters = _parameters(target)
        open_ended = parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        make = self.make if node.get("_recursive_", True) else lambda value, key, callables=False: value
        arguments = {}
        for name, value in node.items():
            if name in _SPECIAL or name in ours:
                continue
            if parameters and name in parameters:
                callables = "Callable" in str(parameters[name].annotation)
                arguments[name] = make(self.typed(value, parameters[name], (*key, name)), (*key, name), callables)
            elif open_ended:
                arguments[name] = make(value, (*key, name))
            else:
                owner = getattr(target, "__name__", str(node["_target_"]))
                if self.origin((*key, "_target_")) != self.origin((*key, name)):
                    owner += f" (from {self.origin((*key, '_target_'))})"
                self.require_used((*key, name), value, owner, [*(parameters or ()), *ours])
        positional = make(node.get("_args_", []), (*key, "_args_"))
        return partial(target, *positional, **arguments) if positional or arguments else target

    def typed(self, value: Any, parameter: inspect.Parameter, key: Key) -> Any:
        """Refuse text where a number or a switch belongs. Take 1e3 for 1000, and a list for class weights."""
        hint = parameter.annotation
        if hint is parameter.empty and parameter.default is not None:
            hint = type(parameter.default)
        kinds = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        if typing.get_origin(hint) is typing.Literal and value not in typing.get_args(hint):
            raise ConfigError(f"{self.where(key)} cannot be {value!r}. {nearest(value, typing.get_args(hint))}")
        if isinstance(value, list) and typing.get_origin(hint) is tuple:
            return tuple(value) if all(isinstance(item, _PLAIN) for item in value) else value
        if isinstance(value, list) and torch.Tensor in kinds and parameter.name.endswith("weight"):
            require(all(isinstance(item, int | float) for item in value), f"{self.where(key)} must list numbers.")
            return torch.tensor(value, dtype=torch.get_default_dtype())
        if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
            return int(value)
        plain = all(kind in _PLAIN or kind is torch.Tensor for kind in kinds)
        if isinstance(value, list) and plain and (int in kinds or float in kinds) and hint is parameter.annotation:
            raise ConfigError(f"{self.where(key)} takes one number. To sweep it, use -m and leave out the brackets.")
        if isinstance(value, str) and plain and str not in kinds:
            wanted = "true or false" if bool in kinds else "a number"
            raise ConfigError(f"{self.where(key)} must be {wanted}, not the text {value!r}.{hints.for_value(value)}")
        if isinstance(value, str) and typing.get_origin(hint) in (tuple, list):
            raise ConfigError(f"{self.where(key)} must be a list, written [1, 2], not the text {value!r}.")
        return value


def _function(call: Any) -> Any:
    return call.func if isinstance(call, partial) else call


def _name(call: Any) -> str:
    return getattr(_function(call), "__name__", "its target")
