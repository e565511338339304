"""A run's config.yaml: reading it, starting from it, and what may change when the run is continued."""

import copy
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from framework.compat.omegaconf import load_yaml
from framework.config import resolve
from framework.config.schema import on_resume
from framework.config.tree import flat, get
from framework.core.errors import ConfigError, require
from framework.core.files import read_text
from framework.engine.declarations import OnResume
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.result import Result


def run_directory(path: Path) -> Path:
    """The run whose checkpoint or weights a path is. Any other path is returned as it is."""
    candidates = [path]
    for folder in (path, path.parent):
        run = RunDir(folder.parent)
        if folder in (run.checkpoints, run.weights):
            candidates.append(run.path)
    return next((each for each in candidates if RunDir(each).environment.exists()), path)


def refuse_folder_of_runs(key: str, value: object) -> None:
    """Refuse a `resume` or `source` such as outputs/EXPERIMENT, and point to the latest run or sweep in it."""
    if not isinstance(value, str):
        return
    folder = Path(value)
    if _mark_of_work(folder) or any(folder.glob("*.safetensors")):
        return
    marks = [mark for mark in map(_mark_of_work, folder.glob("*")) if mark]
    if marks:
        latest = max(marks, key=lambda mark: mark.stat().st_mtime).parent
        raise ConfigError(f"{folder} is a folder of runs. Choose one, such as the latest: {key}={latest}")


def _mark_of_work(folder: Path) -> Path | None:
    """The file that shows a folder to be a run's or a sweep's, if it is one and can be read."""
    marks = (RunDir(folder).environment, SweepDir(folder).sweep_file)
    return next((mark for mark in marks if os.path.exists(mark)), None)


def read_config(directory: Path) -> dict[str, Any]:
    """Read the config that a run stored."""
    path = RunDir(directory).config
    require(path.is_file(), f"{directory} has no {path.name}, so it is not a run that the command line started.")
    try:
        config = load_yaml(read_text(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(config, dict), f"{path} must hold a mapping of keys to values.")
    return config


def config_to_resume(resume: str, experiment: object) -> dict[str, Any]:
    """The config that `resume=DIR` continues. That of a sweep is empty, because each of its jobs has its own."""
    require(Path(resume).is_dir(), f"resume={resume} is not a directory.")
    if SweepDir(Path(resume)).exists():
        return {}
    config = read_config(run_directory(Path(resume)))
    its_own = config.get("experiment")
    require(experiment in (None, its_own), f"{resume} is a run of the experiment {its_own}.")
    return config


def config_of_source(source: str) -> dict[str, Any] | None:
    """The config for a new run that starts from a run's weights, or None if `source` is not in a run with a config."""
    directory = run_directory(Path(source))
    if not Path(source).exists() or not RunDir(directory).config.exists():
        return None
    config = read_config(directory)
    earlier = config.pop("source", None)
    if earlier and config["checkpoint"]["trainable_only"]:
        # The run's checkpoints lack the frozen weights, so the weights that it started from are loaded first.
        config["source"] = [*earlier, source] if isinstance(earlier, list) else [earlier, source]
    else:
        config.pop("load", None)
    if get(config, ("data", "vocabulary")) == "${.path}":
        # The weights know only this text's numbering of characters, even if data.path changes.
        config["data"]["vocabulary"] = copy.deepcopy(config["data"].get("path"))
    return config | {"mode": "train"}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config, flat and resolved, for comparing and showing. The order of the phases is a setting too."""
    values = resolve.for_showing(config)
    settings = flat(values)
    phases = get(values, ("scheduler", "phases"))
    if isinstance(phases, dict) and phases:
        settings["scheduler.phases"] = " ".join(map(str, phases))
    return settings


def digest(settings: Mapping[str, Any]) -> str:
    """A hash that is the same for two configs that lead to the same result."""
    material = sorted(
        (key, value) for key, value in settings.items() if value is not None and on_resume(key) is not OnResume.NEUTRAL
    )
    return hashlib.sha256(json.dumps(material, default=str).encode()).hexdigest()[:16]


@dataclass
class Changes:
    """How a job's settings differ from those of the run in its directory."""

    lines: list[str] = field(default_factory=list)  # one for each changed key, to show
    material: list[str] = field(default_factory=list)  # the changed keys that bear on the result
    finished: Result | None = None  # the run's result, if it is over and no change asks for more


def reconcile(directory: Path, settings: Mapping[str, Any], *, rewinding: bool = False) -> Changes:
    """Compare a job's settings with the run in its directory, and refuse a change that cannot be applied."""
    run = RunDir(directory)
    if not run.config.exists():
        return Changes()
    before = settings_of(read_config(directory))
    result = run.read_result()
    finished = result if result and result.finished and not rewinding else None
    lines = {
        key: f"{key}: {before.get(key, '(not set)')} -> {settings.get(key, '(not set)')}"
        for key in {**before, **settings}
        if before.get(key) != settings.get(key)
    }
    refused = [key for key in lines if on_resume(key) is OnResume.REFUSED]
    if refused and (finished or run.checkpoint_steps()):
        listed = "".join(f"\n  {lines[key]}" for key in refused)
        raise ConfigError(
            f"{directory} holds a run in which these cannot change:{listed}\n"
            "Use a new directory. To start from this run's weights, or to evaluate them, give it as source=DIR."
        )
    material = [key for key in lines if on_resume(key) is not OnResume.NEUTRAL]
    if finished and material and not (settings["mode"] == "train" and _may_train_on(finished, material)):
        listed = "".join(f"\n  {lines[key]}" for key in material)
        raise ConfigError(
            f"{directory} is finished, so these can have no effect:{listed}\nRaise duration, or use a new directory."
        )
    return Changes([f"Changed {line}" for line in lines.values()], material, None if material else finished)


def _may_train_on(finished: Result, changed: list[str]) -> bool:
    """Whether these changes can give a finished run more to do. The engine decides whether they really do."""
    if finished.status == "stopped":
        return True
    return any("stages" in key or (key.endswith("duration") and "phases" not in key) for key in changed)
