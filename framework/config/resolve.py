"""Resolving interpolations, and the samplers of a random search.

A config is resolved to three degrees, so that secrets in the environment reach no file:

- `for_storing` fixes what depends on the moment, such as the time and the samplers' draws.
- `for_showing` also follows references to other keys.
- `for_running` also reads the environment and the run's directory.
"""

import copy
import math
import operator
import os
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.compat.omegaconf import full_key, temporary_resolvers
from framework.config.tree import Key, dotted, leaves
from framework.core import secrets
from framework.core.errors import ConfigError, require


def _draw(node: Node, root: DictConfig) -> float:
    """A number from 0 to 1 that depends on `sweep.seed`, `trial` and the node's key, and on nothing else."""
    # Of the methods of Python's generator, only random() is promised to stay the same between versions.
    return random.Random(f"{root.sweep.seed}/{root.trial}/{full_key(node)}").random()


def _require_range(low: Any, high: Any) -> None:
    numbers = isinstance(low, int | float) and isinstance(high, int | float)
    require(numbers and low <= high, f"a sampler takes its lowest and then its highest value, not {low} and {high}")


def uniform(low: float, high: float, *, _node_: Node, _root_: DictConfig) -> float:
    """Draw a number from `low` to `high`."""
    _require_range(low, high)
    return low + (high - low) * _draw(_node_, _root_)


def log_uniform(low: float, high: float, *, _node_: Node, _root_: DictConfig) -> float:
    """Draw a number from `low` to `high`, with each order of magnitude equally likely."""
    _require_range(low, high)
    require(low > 0, "log_uniform needs values above 0")
    return low * (high / low) ** _draw(_node_, _root_)


def stepped(low: float, high: float, step: float = 1, *, _node_: Node, _root_: DictConfig) -> float:
    """Draw one of `low`, `low + step` and so on, up to and including `high`."""
    _require_range(low, high)
    require(step > 0, "stepped needs a step above 0")
    first, last, gap = (Fraction(str(each)) for each in (low, high, step))  # exact, so that 0.1 + 0.2 is 0.3
    count = (last - first) // gap + 1
    value = first + gap * math.floor(count * _draw(_node_, _root_))
    return int(value) if isinstance(low, int) and isinstance(step, int) else float(value)


def choice(*options: Any, _node_: Node, _root_: DictConfig) -> Any:
    """Draw one of the options."""
    require(options, "choice needs at least one option")
    return options[math.floor(len(options) * _draw(_node_, _root_))]


_SAMPLERS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (uniform, log_uniform, stepped, choice)}
_OF_THE_MOMENT = re.compile(r"\$\{\s*(now|hydra|python_version|" + "|".join(_SAMPLERS) + r")\s*:")
_OF_THE_DIRECTORY = re.compile(r"\$\{\s*hydra\s*:\s*(runtime\.output_dir|run\.dir)")
# The groups are the leading dots of a relative reference, and the key.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+|deprecated)\s*:\s*)?(\.*)([\w.\[\]-]+)\s*[},]")
_NO_DEFAULT: Any = object()


def register_samplers() -> None:
    """Register the samplers for good, so that Hydra can resolve a key such as `hydra.run.dir` that reads a draw."""
    for name, sampler in _SAMPLERS.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, sampler)


def for_storing(config: Mapping[str, Any], hydra: Callable[[str], Any]) -> dict[str, Any]:
    """The config as config.yaml holds it. The run's directory is left unresolved, because it may be moved."""
    keys = [
        key
        for key, text in _interpolations(config).items()
        if _OF_THE_MOMENT.search(text) and not _OF_THE_DIRECTORY.search(text)
    ]
    return _resolve(config, keys, _Outside(hydra, environment_allowed=False))


def for_showing(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config as it is compared, reported and given to trackers."""
    return _resolve(config, list(_interpolations(config)), _Outside(None, environment_allowed=False))


def for_running(config: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """A stored config with everything resolved. It may hold secrets, so it must not be written down."""
    facts = {"runtime.output_dir": str(directory.absolute()), "run.dir": str(directory), "runtime.cwd": os.getcwd()}
    return _resolve(config, list(_interpolations(config)), _Outside(facts.__getitem__, environment_allowed=True))


def references(config: Mapping[str, Any]) -> set[str]:
    """The dotted keys that some interpolation reads."""
    found = set()
    for key, text in _interpolations(config).items():
        for dots, path in _REFERENCE.findall(text):
            start = key[: -len(dots)] if dots else ()
            found.add(dotted((*start, path.replace("[", ".").replace("]", ""))))
    return found


@dataclass
class _Outside:
    """The resolvers that read from outside the config. What they may not read is withheld."""

    hydra: Callable[[str], Any] | None  # gives the value of `${hydra:PATH}`
    environment_allowed: bool
    withheld: bool = False  # An exception alone cannot say so, because OmegaConf wraps or swallows it.

    def read_environment(self, variable: str, default: Any = _NO_DEFAULT) -> str | None:
        if not self.environment_allowed:
            self.withheld = True
            raise LookupError(variable)
        if variable in os.environ:
            secrets.remember(variable, os.environ[variable])
            return os.environ[variable]
        require(default is not _NO_DEFAULT, f"the environment variable {variable} is not set")
        return None if default is None else str(default)

    def read_hydra(self, path: str) -> Any:
        if self.hydra is None:
            self.withheld = True
            raise LookupError(path)
        return self.hydra(path)


def _interpolations(config: Mapping[str, Any]) -> dict[Key, str]:
    return {key: value for key, value in leaves(config, lists=True) if isinstance(value, str) and "${" in value}


def _resolve(config: Mapping[str, Any], keys: list[Key], outside: _Outside) -> dict[str, Any]:
    """A copy of the config with these keys resolved. A key that needs something withheld stays as it is written."""
    result = copy.deepcopy(dict(config))
    if not keys:
        return result
    with temporary_resolvers({"oc.env": outside.read_environment, "hydra": outside.read_hydra, **_SAMPLERS}):
        try:
            root = OmegaConf.create(result)
        except (OmegaConfBaseException, RecursionError) as error:
            raise _unresolvable(getattr(error, "full_key", ""), error) from error
        for key in keys:
            outside.withheld = False
            try:
                value = _node_at(root, key)
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True)
            except (OmegaConfBaseException, RecursionError) as error:
                if not outside.withheld:
                    raise _unresolvable(dotted(key), error) from error
            if not outside.withheld:
                _node_at(result, key[:-1])[key[-1]] = value
    return result


def _node_at(root: Any, key: Key) -> Any:
    return reduce(operator.getitem, key, root)


def _unresolvable(key: str, error: Exception) -> ConfigError:
    cause = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
    return ConfigError(f"{key} cannot be resolved: {cause}.")
