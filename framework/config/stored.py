"""A run's config.yaml, and what may change when the run goes on."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from omegaconf._utils import get_omega_conf_dumper, get_yaml_loader

from framework.config.resolve import shown
from framework.config.tree import flat
from framework.core.errors import ConfigError, require
from framework.core.files import read_text
from framework.rundir.directory import RunDir
from framework.rundir.result import Result

_OF_THE_DATA = ("train", "val", "limit", "shuffle", "group_by_length")
# These make the run what it is.
_FIXED = (
    "mode",
    "seed",
    "source",
    "load",
    "model",
    "task._target_",
    "optimizer._target_",
    *(f"{prefix}data.{key}" for prefix in ("", "stages.*.") for key in _OF_THE_DATA),
)
# These change how the work is done or watched, and the result at most by rounding.
_NEUTRAL = (
    *("experiment", "ranks", "threads", "device", "compile", "parallel", "accumulation", "gc", "time_limit"),
    *("log", "tracker", "evaluate.every", "checkpoint.every", "checkpoint.keep", "bounds"),
    *("data.workers", "data.balance", "data.eval_batch_size"),
)
_UNSET = "(not set)"


def _among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*") for pattern in patterns)


def dump(config: Mapping[str, Any]) -> str:
    return yaml.dump(config, Dumper=get_omega_conf_dumper(), sort_keys=False, allow_unicode=True)


def run_directory(path: Path) -> Path:
    """The run that a path belongs to: itself, or the one whose checkpoint or weights it is."""
    above = [each.parent for each in (path, path.parent) if each.name in ("checkpoints", "weights")]
    return next((each for each in (path, *above) if (each / "environment.json").exists()), path)


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / "config.yaml"
    require(path.is_file(), f"{directory} has no config.yaml, so it is not a run that the command line started.")
    try:
        config = yaml.load(read_text(path), Loader=get_yaml_loader())
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(config, dict), f"{path} must hold a mapping of keys to values.")
    return config


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config flat and resolved, for comparing and showing. The order of phases is a setting too."""
    values = shown(config)
    phases = values.get("scheduler", {}).get("phases") if isinstance(values.get("scheduler"), dict) else None
    order = {"scheduler.phases": " ".join(map(str, phases))} if isinstance(phases, dict) and phases else {}
    return flat(values) | order


def digest(settings: Mapping[str, Any]) -> str:
    """The same for two configs that lead to the same result."""
    material = sorted(
        (key, value) for key, value in settings.items() if value is not None and not _among(key, _NEUTRAL)
    )
    return hashlib.sha256(json.dumps(material, default=str).encode()).hexdigest()[:16]


@dataclass
class Changes:
    lines: list[str] = field(default_factory=list)
    material: list[str] = field(default_factory=list)
    finished: Result | None = None  # if the directory's run is over, and nothing asks for more


def reconcile(directory: Path, settings: Mapping[str, Any], *, rewinding: bool = False) -> Changes:
    """Compare with what the directory holds. Raises for a change that cannot be applied."""
    if not (directory / "config.yaml").exists():
        return Changes()
    before, result = settings_of(read_config(directory)), RunDir(directory).read_result()
    keys = [key for key in {**before, **settings} if before.get(key) != settings.get(key)]
    lines = {key: f"{key}: {before.get(key, _UNSET)} -> {settings.get(key, _UNSET)}" for key in keys}
    material = [key for key in keys if not _among(key, _NEUTRAL)]
    finished = result if result and result.finished and not rewinding else None
    fixed = [key for key in keys if _among(key, _FIXED)]
    if fixed and (finished or any((directory / "checkpoints").glob("step-*"))):
        listed = "".join(f"\n  {lines[key]}" for key in fixed)
        raise ConfigError(
            f"{directory} holds a run in which these cannot change:{listed}\n"
            "Use a new directory. To start from this run's weights, or to evaluate them, give it as source=DIR."
        )
    if finished and material:
        longer = any(key.endswith("duration") and "phases" not in key for key in material)
        reopens = settings["mode"] == "train" and (longer or finished.status == "stopped" or "stages" in str(material))
        listed = "".join(f"\n  {lines[key]}" for key in material)
        require(
            reopens,
            f"{directory} is finished, so these can have no effect:{listed}\nRaise duration, or use a new directory.",
        )
    return Changes([f"Changed {line}" for line in lines.values()], material, None if material else finished)
