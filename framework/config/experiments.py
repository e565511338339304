"""Experiment folders, as a source of configs for Hydra.

An experiment is a folder with a config.yaml, which Hydra sees as the option `experiment/NAME`. Its subfolders hold
options of its own, such as `optimizer/wide.yaml`.
"""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.compat.hydra import read_header
from framework.config import CONF, SHIPPED, hints
from framework.core.errors import ConfigError, require
from framework.core.files import read_text

EXPERIMENT = "experiment"  # the name of the config group
_FILE = "config.yaml"
# An experiment after those that it extends, each with the groups in which it chooses an option.
Lineage = dict[str, set[str]]


def experiment_folders() -> dict[str, Path]:
    """Every experiment's folder by name. The user's hide shipped ones of the same name."""
    files = [*SHIPPED.glob(f"*/{_FILE}"), *Path("experiments").glob(f"*/{_FILE}")]
    return {file.parent.name: file.parent for file in files}


def read_lineage(name: str, descendants: tuple[str, ...] = ()) -> Lineage:
    """Follow an experiment's defaults list through those that it extends. An unknown name has an empty lineage."""
    require(name not in descendants, f"The experiment {name} extends itself.")
    folder = experiment_folders().get(name)
    if folder is None:
        return {}
    ancestors: Lineage = {}
    groups: set[str] = set()
    for entry in _defaults_list(_parse_yaml(read_text(folder / _FILE), folder / _FILE)):
        if isinstance(entry, str):
            parent = entry.removeprefix("/").removeprefix(f"{EXPERIMENT}/")
            ancestors |= read_lineage(parent, (*descendants, name))
        elif isinstance(entry, dict):
            groups |= {key.removeprefix("override /") for key in entry}
    return ancestors | {name: groups}


def _shown_path(path: Path) -> str:
    return str(path.relative_to(SHIPPED.parent) if path.is_relative_to(SHIPPED.parent) else path)


def _parse_yaml(text: str, path: Path) -> DictConfig:
    try:
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{_shown_path(path)} is not valid YAML{hints.for_yaml(text, error)}") from error
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise ConfigError(f"{_shown_path(path)} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, DictConfig):
        raise ConfigError(f"{_shown_path(path)} must hold a mapping of keys to values.")
    return config


def _defaults_list(config: DictConfig) -> list[Any]:
    """An experiment's defaults list as Hydra wants it, from the forms that people write.

    Hydra wants `override /optimizer: sgd` where people write `optimizer: sgd`, and wants the overrides last.
    """
    entries = OmegaConf.to_container(config).get("defaults") or []  # type: ignore[union-attr]
    require(isinstance(entries, list), "defaults must be a list, with a dash before each entry.")
    includes = []
    overrides = []
    for entry in entries:
        if not isinstance(entry, dict) or len(entry) != 1:
            includes.append(entry)
            continue
        ((key, option),) = entry.items()
        group = str(key).removeprefix("override ").strip().lstrip("/")
        if group == EXPERIMENT:
            includes.append(option)
        elif (CONF / group).is_dir() or str(key).startswith("override "):
            overrides.append({f"override /{group}": option})
        elif " " in str(key):  # It has another keyword, such as `optional`.
            includes.append(entry)
        else:
            includes.append({f"/{group}": option})
    return includes + overrides


class ExperimentSource(ConfigSource):
    """Offers every experiment, and the options in the folders of those that its path lists: `experiment://a/b`."""

    def __init__(self, provider: str, path: str):
        super().__init__(provider=provider, path=path)
        self._experiments = experiment_folders()
        self._searched = [self._experiments[name] for name in self.path.split("/") if name in self._experiments]

    @staticmethod
    def scheme() -> str:
        return EXPERIMENT

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return self._find_file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        if config_path in ("", EXPERIMENT):
            return True
        return any(any((folder / config_path).glob("*.yaml")) for folder in self._searched)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find_file(config_path)
        assert path is not None
        text = read_text(path)
        config = _parse_yaml(text, path)
        header = read_header(text)
        if config_path.startswith(f"{EXPERIMENT}/"):
            header["package"] = "_global_"
            if "defaults" in config:
                config.defaults = _defaults_list(config)
        return ConfigResult(config=config, path=_shown_path(path), provider=self.provider, header=header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        groups = set() if config_path else {EXPERIMENT}
        options = set()
        if config_path == EXPERIMENT:
            options = set(self._experiments)
        else:
            for folder in self._searched:
                groups |= {file.parent.name for file in (folder / config_path).glob("*/*.yaml")}
                if config_path:
                    options |= {file.stem for file in (folder / config_path).glob("*.yaml")}
        wanted = {ObjectType.GROUP: groups, ObjectType.CONFIG: options, None: groups | options}
        return sorted(wanted[results_filter])

    def _find_file(self, config_path: str) -> Path | None:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        if group == EXPERIMENT:
            return self._experiments[name] / _FILE if name in self._experiments else None
        if not group:  # An experiment's config.yaml must not be taken for the primary config.
            return None
        files = (folder / group / f"{name}.yaml" for folder in self._searched)
        return next((file for file in files if file.is_file()), None)
