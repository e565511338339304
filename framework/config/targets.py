"""Instantiating `_target_` nodes: importing the target, checking the keys against its signature, and calling it.

This takes the place of `hydra.utils.instantiate`, which cannot check a node without calling its target, and whose
errors do not say where a key came from.
"""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from framework.compat.hydra import import_object
from framework.config import CONF, hints
from framework.config.job import Job
from framework.config.tree import STORED_CONFIG, Key, dotted, leaves
from framework.core.errors import ConfigError, require, suggest

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")
_SCALARS = (bool, int, float, str, type(None))
# What these modules define is quick to make and checks its own arguments, so validation makes it too.
_CHEAP_MODULES = tuple(
    f"framework.{name}"
    for name in ("optim", "parallel", "distributed", "callbacks", "trackers", "data.spec", "data.batch_split")
)


class Placeholder:
    """Stands in, during validation, for an object that may be slow to make.

    It has the attributes of the object's class. If a function makes the object, it claims to have every attribute.
    """

    def __init__(self, target: Callable[..., Any]):
        self.target = target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name) if inspect.isclass(self.target) else self


@dataclass
class GeneratorDataset:
    """A generator function as a dataset. It is called anew for each pass."""

    generate: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.generate()


@dataclass
class Instantiator:
    """Turns the nodes of a job's resolved config into objects. Each method takes a node and its key in the config.

    With `validating`, every node is checked, but a `Placeholder` is returned for whatever may be slow to make.
    """

    job: Job
    validating: bool

    def instantiate(self, node: Any, key: Key, *, as_function: bool = False) -> Any:
        """Call the target of a node, which must have one.

        With `as_function`, the result is meant to be called later. A function that lacks arguments is then returned
        with those that it has, as if the node said `_partial_: true`.
        """
        call = self.bind(node, key)
        target = call.func if isinstance(call, partial) else call
        missing = _missing_arguments(call)
        if node.get("_partial_") or (missing and as_function and not inspect.isclass(target)):
            return call
        if missing:
            name = getattr(target, "__name__", "its target")
            hint = "" if inspect.isclass(target) else " To pass the function itself, add _partial_: true."
            raise ConfigError(f"{dotted((*key, missing[0]))} must be set: {name} has no default for it.{hint}")
        if key[0] == "data" and inspect.isgeneratorfunction(call):
            return GeneratorDataset(call)
        if self.validating and not str(getattr(target, "__module__", "")).startswith(_CHEAP_MODULES):
            return Placeholder(target)
        return call()

    def bind(self, node: Any, key: Key, *, ignore: Collection[str] = ()) -> Callable[..., Any]:
        """Return a node's target with its arguments bound. `ignore` names the keys that the caller reads itself."""
        target = self.import_target(node, key)
        parameters = _parameters(target)
        takes_any_key = parameters is None or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        recursive = node.get("_recursive_", True)
        keywords = {}
        for name, value in node.items():
            if name in _HYDRA_KEYS or name in ignore:
                continue
            as_function = False
            if parameters and name in parameters:
                value = self._convert_argument(value, (*key, name), parameters[name])
                as_function = "Callable" in str(parameters[name].annotation)
            elif not takes_any_key:
                owner = getattr(target, "__name__", str(node["_target_"]))
                target_origin = self.origin((*key, "_target_"))
                if target_origin != self.origin((*key, name)):
                    owner += f" (from {target_origin})"
                self.require_referenced(value, (*key, name), owner, allowed=[*(parameters or ()), *ignore])
                continue
            keywords[name] = self._instantiate_nested(value, (*key, name), as_function) if recursive else value
        positional = node.get("_args_", [])
        if recursive:
            positional = self._instantiate_nested(positional, (*key, "_args_"), as_function=False)
        return partial(target, *positional, **keywords) if positional or keywords else target

    def import_target(self, node: Any, key: Key) -> Callable[..., Any]:
        """Import the class or function that a node names, and refuse a node that names none."""
        if not isinstance(node, Mapping):
            hint = hints.for_value(node)
            if isinstance(node, str) and (CONF / dotted(key) / f"{node[:99]}.yaml").is_file():
                hint = f" To choose that option, put `- override /{key[0]}: {node}` in the experiment's defaults."
            raise ConfigError(f"{self.where(key)} must be a mapping with a _target_, not {node!r}.{hint}")
        if "_target_" not in node:
            typo = next((name for name in node if "target" in str(name)), None)
            hint = f"Did you mean _target_ by {typo}?" if typo else "Is its name misspelt, or its option not chosen?"
            raise ConfigError(f"{self.where(key)} has no _target_. {hint}")
        path = str(node["_target_"])
        where = self.where((*key, "_target_"))
        try:
            target = import_object(path)
        except (ImportError, ValueError) as error:
            hint = hints.for_target(path, error.__cause__ or error)
            raise ConfigError(f"{where}: {path} cannot be imported. {hint}") from error
        require(callable(target), f"{where}: {path} is not a class or function.")
        return target

    def convert(self, value: Any, key: Key, annotation: Any) -> Any:
        """Fit a value to a type: take 1e3 for 1000 and a list for a tuple, and refuse text in a number's place."""
        generic = typing.get_origin(annotation)
        if generic is typing.Literal and value not in typing.get_args(annotation):
            raise ConfigError(f"{self.where(key)} cannot be {value!r}. {suggest(value, typing.get_args(annotation))}")
        kinds = _alternatives(annotation)
        only_scalars = all(kind in _SCALARS or kind is torch.Tensor for kind in kinds)
        if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
            return int(value)
        if isinstance(value, list):
            if generic is tuple and all(isinstance(item, _SCALARS) for item in value):
                return tuple(value)
            if only_scalars and (int in kinds or float in kinds):
                raise ConfigError(
                    f"{self.where(key)} takes one number. To sweep it, use -m and leave out the brackets."
                )
        if isinstance(value, str):
            if only_scalars and str not in kinds:
                wanted = "true or false" if bool in kinds else "a number"
                hint = hints.for_value(value)
                raise ConfigError(f"{self.where(key)} must be {wanted}, not the text {value!r}.{hint}")
            if generic in (tuple, list):
                raise ConfigError(f"{self.where(key)} must be a list, written [1, 2], not the text {value!r}.")
        return value

    def require_referenced(self, node: Any, key: Key, owner: str, allowed: Collection[str]) -> None:
        """Refuse a key that is not among those `allowed` by its `owner`, unless interpolations read all of it."""
        referenced = self.job.referenced
        name = dotted(key)
        # A reference to a mapping above the key does not count, or it would excuse every misspelt key in there.
        inside = [each for each in referenced if _is_within(each, name)]
        for leaf in [leaf for leaf, _ in leaves(node, key)] or [key]:
            if any(_is_within(dotted(leaf), each) or _is_within(each, dotted(leaf)) for each in inside):
                continue
            if len(key) == 1 and self.origin(leaf) == STORED_CONFIG:
                continue  # What read it may not be stored: it could be hydra.run.dir, or an argument of a sampler.
            if inside:
                raise ConfigError(f"{self.where(leaf)} is not used by anything. {suggest(dotted(leaf), referenced)}")
            other_keys = [each for each in self.job.origins if not _is_within(each, name)]
            hint = hints.for_key(key, allowed, other_keys)
            raise ConfigError(f"{self.where(key)} is not a setting of {owner}. {hint}")

    def origin(self, key: Key) -> str:
        """The file or option that set a key, or else the nearest node above it."""
        for length in range(len(key), 0, -1):
            if origin := self.job.origins.get(dotted(key[:length])):
                return origin
        return STORED_CONFIG

    def where(self, key: Key) -> str:
        """The key with its origin, as error messages begin: `optimizer.lr (command line)`."""
        return f"{dotted(key)} ({self.origin(key)})"

    def _instantiate_nested(self, node: Any, key: Key, as_function: bool) -> Any:
        """Instantiate every node with a target in an argument, however deep in lists and mappings it lies."""
        if isinstance(node, list):
            return [self._instantiate_nested(item, (*key, index), as_function) for index, item in enumerate(node)]
        if not isinstance(node, Mapping):
            return node
        if "_target_" in node:
            return self.instantiate(node, key, as_function=as_function)
        for name in node:
            if str(name).strip("_") == "target" and name != "target":
                raise ConfigError(f"{self.where((*key, name))} must be _target_.")
        return {name: self._instantiate_nested(child, (*key, name), as_function) for name, child in node.items()}

    def _convert_argument(self, value: Any, key: Key, parameter: inspect.Parameter) -> Any:
        """Fit a value to a parameter of a target. Class weights may be given as a list."""
        annotation = parameter.annotation
        if annotation is parameter.empty:
            # The default shows the type, but where that is a number, a list of numbers may be allowed too.
            if parameter.default is None or isinstance(value, list):
                return value
            annotation = type(parameter.default)
        if isinstance(value, list) and torch.Tensor in _alternatives(annotation) and parameter.name.endswith("weight"):
            require(all(isinstance(item, int | float) for item in value), f"{self.where(key)} must list numbers.")
            return torch.tensor(value, dtype=torch.get_default_dtype())
        return self.convert(value, key, annotation)


@cache
def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """The parameters of a class or function, or None if it does not say what it takes."""
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return None
    if inspect.isclass(target) and target.__module__.startswith("torch.nn") and "kwargs" in signature.parameters:
        return {}  # A layer without a constructor of its own takes nothing.
    try:
        return inspect.signature(target, eval_str=True).parameters
    except Exception:  # An annotation names something that is imported only for type checkers.
        return signature.parameters


def _missing_arguments(call: Callable[..., Any]) -> list[str]:
    """The names of the required parameters that a function or a `partial` has no argument for."""
    bound = call if isinstance(call, partial) else partial(call)
    unfilled = list((_parameters(bound.func) or {}).values())[len(bound.args) :]
    named = [each for each in unfilled if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in named if each.default is each.empty and each.name not in bound.keywords]


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the type itself."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_within(key: str, other: str) -> bool:
    """Whether a dotted key is `other`, or lies inside it."""
    return f"{key}.".startswith(f"{other}.")
