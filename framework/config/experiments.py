"""Experiment folders, as a source of configs for Hydra."""

import io
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.config import hints
from framework.core.errors import ConfigError, require
from framework.core.files import read_text
from framework.core.paths import CONF, SHIPPED

GROUP = "experiment"


def folders() -> dict[str, Path]:
    """Every experiment by name. The user's hide shipped ones."""
    return {
        path.parent.name: path.parent for root in (SHIPPED, Path("experiments")) for path in root.glob("*/config.yaml")
    }


def shown_path(path: Path) -> str:
    return str(path.relative_to(SHIPPED.parent) if path.is_relative_to(SHIPPED.parent) else path)


def parse_yaml(text: str, path: Path) -> DictConfig:
    try:
        config = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{shown_path(path)} is not valid YAML{hints.for_yaml(text, error)}") from error
    except (yaml.YAMLError, OmegaConfBaseException, OSError, RecursionError) as error:
        raise ConfigError(f"{shown_path(path)} is not valid YAML: {' '.join(str(error).split())}") from error
    require(isinstance(config, DictConfig), f"{shown_path(path)} must hold a mapping of keys to values.")
    return config  # type: ignore[return-value]


def _defaults(config: DictConfig) -> list[Any]:
    """An experiment's defaults list as Hydra wants it, from the forms that people write."""
    includes, overrides = [], []
    entries = OmegaConf.to_container(config).get("defaults") or []  # type: ignore[union-attr]
    require(isinstance(entries, list), "defaults must be a list, with a dash before each entry.")
    for entry in entries:
        if not isinstance(entry, dict) or len(entry) != 1:
            includes.append(entry)
            continue
        ((key, option),) = entry.items()
        group = str(key).removeprefix("override ").strip().lstrip("/")
        if group == GROUP:
            includes.append(option)
        elif (CONF / group).is_dir() or str(key).startswith("override "):
            overrides.append({f"override /{group}": option})
        else:
            includes.append({key if " " in str(key) else f"/{group}": option})
    return includes + overrides


def lineage(name: str, seen: tuple[str, ...] = ()) -> dict[str, dict[str, Any]]:
    """An experiment and those that it extends, the eldest first, each with the options that it chooses."""
    require(name not in seen, f"The experiment {name} extends itself.")
    known = folders()
    if name not in known:
        return {}
    path = known[name] / "config.yaml"
    found: dict[str, dict[str, Any]] = {}
    chosen: dict[str, Any] = {}
    for entry in _defaults(parse_yaml(read_text(path), path)):
        if isinstance(entry, str):
            found |= lineage(entry.removeprefix("/").removeprefix(f"{GROUP}/"), (*seen, name))
        elif isinstance(entry, dict):
            chosen |= {key.removeprefix("override /"): option for key, option in entry.items()}
    return found | {name: chosen}


class ExperimentSource(ConfigSource):
    """Offers every experiment as `experiment/NAME`, and the group options of those listed in its path."""

    def __init__(self, provider: str, path: str):
        super().__init__(provider=provider, path=path)
        self.known = folders()
        self.active = [self.known[name] for name in self.path.split("/") if name in self.known]

    @staticmethod
    def scheme() -> str:
        return GROUP

    def available(self) -> bool:
        return True

    def file(self, config_path: str) -> Path | None:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        if group == GROUP:
            return self.known[name] / "config.yaml" if name in self.known else None
        options = (folder / group / f"{name}.yaml" for folder in self.active if group)
        return next((path for path in options if path.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", GROUP) or any(any((folder / config_path).glob("*.yaml")) for folder in self.active)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path is not None
        text = read_text(path)
        config, header = parse_yaml(text, path), self._get_header_dict(text)
        if config_path.startswith(f"{GROUP}/"):
            header["package"] = "_global_"
            if "defaults" in config:
                config.defaults = _defaults(config)
        return ConfigResult(config=config, path=shown_path(path), provider=self.provider, header=header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == GROUP:
            return [] if results_filter == ObjectType.GROUP else sorted(self.known)
        names = {GROUP} if not config_path and results_filter != ObjectType.CONFIG else set()
        for folder in (folder / config_path for folder in self.active):
            if results_filter != ObjectType.CONFIG:
                names |= {path.parent.name for path in folder.glob("*/*.yaml")}
            if results_filter != ObjectType.GROUP and config_path:
                names |= {path.stem for path in folder.glob("*.yaml")}
        return sorted(names)
