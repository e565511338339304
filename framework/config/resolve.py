"""Interpolations, in the three views of a config.

The stored view fixes whatever depends on the moment, such as samplers and the time, but keeps references
to other keys and to the environment. The shown view follows the references between keys. Only the values
that build the run hold anything from the environment.
"""

import copy
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from framework.config.samplers import SAMPLERS
from framework.config.tree import Key, dotted, find, leaves
from framework.core import secrets
from framework.core.errors import ConfigError

_OF_THE_MOMENT = re.compile(r"\$\{\s*(now|hydra|python_version|" + "|".join(SAMPLERS) + r")\s*:")
_OF_THE_DIRECTORY = re.compile(r"\$\{\s*hydra\s*:\s*(runtime\.output_dir|run\.dir)")  # it may be moved
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+|deprecated)\s*:\s*)?(\.*)([\w.\[\]-]+)\s*[},]")
_UNSET: Any = object()


class _Private(Exception):
    """A value depends on something that must not be written down."""


class _Context:
    """What the resolvers see. OmegaConf's resolvers are global, so this is too."""

    private = True
    hydra: Callable[[str], Any] | None = None
    refused = False


def _environment(variable: str, default: Any = _UNSET) -> Any:
    if _Context.private:
        _Context.refused = True
        raise _Private
    if variable in os.environ:
        secrets.remember(variable, os.environ[variable])
        return os.environ[variable]
    if default is _UNSET:
        raise ConfigError(f"the environment variable {variable} is not set")
    return None if default is None else str(default)


def _hydra(path: str) -> Any:
    if _Context.hydra is None:
        _Context.refused = True
        raise _Private
    return _Context.hydra(path)


def _resolve(
    config: Mapping[str, Any], wanted: Callable[[str], Any], hydra: Callable[[str], Any] | None, private: bool
) -> dict[str, Any]:
    result = copy.deepcopy(dict(config))
    places = [
        key for key, value in leaves(config, lists=True) if isinstance(value, str) and "${" in value and wanted(value)
    ]
    if not places:
        return result
    theirs = dict(BaseContainer._resolvers)
    ours: dict[str, Any] = {"oc.env": _environment, "hydra": _hydra, **SAMPLERS}
    for name, resolver in ours.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    _Context.hydra, _Context.private = hydra, private
    try:
        root = _checked(lambda: OmegaConf.create(result), ())
        for key in places:
            _Context.refused = False
            try:
                value = _checked(lambda key=key: _plain(find(root, key)), key)  # type: ignore[misc]
            except ConfigError:
                if not _Context.refused:
                    raise
            if not _Context.refused:
                find(result, key[:-1])[key[-1]] = value
    finally:
        BaseContainer._resolvers.update(theirs)
    return result


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _checked(action: Callable[[], Any], key: Key) -> Any:
    try:
        return action()
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
        raise ConfigError(f"{dotted(key) or getattr(error, 'full_key', '')} cannot be resolved: {cause}.") from error


def frozen(config: Mapping[str, Any], hydra: Callable[[str], Any]) -> dict[str, Any]:
    return _resolve(
        config, lambda text: _OF_THE_MOMENT.search(text) and not _OF_THE_DIRECTORY.search(text), hydra, True
    )


def shown(config: Mapping[str, Any]) -> dict[str, Any]:
    return _resolve(config, bool, None, True)


def values(config: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    facts = {"runtime.output_dir": str(directory.absolute()), "run.dir": str(directory), "runtime.cwd": os.getcwd()}
    return _resolve(config, bool, facts.__getitem__, False)


def references(config: Mapping[str, Any]) -> set[str]:
    """The dotted keys that some interpolation reads."""
    found = set()
    for key, value in leaves(config, lists=True):
        for dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
            found.add(dotted((*(key[: -len(dots)] if dots else ()), path.replace("[", ".").replace("]", ""))))
    return found
