"""Composing a job's config.

Hydra works out which files apply. Merging them is done here, on plain dicts: that lets every key keep its
origin, gives targets and phases their rules, and costs a sweep about a millisecond a job.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from framework.config.experiments import GROUP, ExperimentSource, folders, lineage
from framework.config.overrides import parse, value_of
from framework.config.stored import read_config, run_directory
from framework.config.tree import Key, Tree, leaves
from framework.core.errors import ConfigError, nearest, require
from framework.core.paths import CONF

STORED = "the stored config"
BASE = "conf/config.yaml"
_EXTRAS = {
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/sweeper/optuna": "optuna",
}
_NAMED = ("tracker", "callbacks")  # groups whose options each add an entry to one mapping


@dataclass
class Layer:
    path: str  # Hydra's name for the file, such as optimizer/adamw
    origin: str
    content: dict[str, Any]


def _refuse_folder_of_runs(key: str, path: Path) -> None:
    """Such as outputs/EXPERIMENT."""
    inside = [*path.glob("*/environment.json"), *path.glob("*/sweep.json")]
    if inside and not (path / "sweep.json").exists() and not (path / "environment.json").exists():
        latest = max(inside, key=lambda file: file.stat().st_mtime).parent
        raise ConfigError(f"{path} is a folder of runs. Choose one, such as the latest: {key}={latest}")


class ConfigLoader(ConfigLoaderImpl):
    def __init__(self, name: str = "config", main: str | None = None, extra: str | None = None):
        self._search = create_config_search_path(f"file://{Path(main).absolute() if main else CONF}")
        if extra:
            require(Path(extra).is_dir(), f"--config-dir {extra} is not a directory.")
            self._search.prepend("command-line", f"file://{Path(extra).absolute()}", SearchPathQuery(provider="schema"))
        SourcesRegistry.instance().register(ExperimentSource)
        self.name = name
        self._experiment: str | None = None
        self._lineage: dict[str, dict[str, Any]] = {}
        self._repositories: dict[Any, CachingConfigRepository] = {}
        self._layers: dict[tuple[str, ...], tuple[list[Layer], dict[str, Any]]] = {}
        self._lineages: dict[str, dict[str, dict[str, Any]]] = {}
        super().__init__(self._search)

    def _select(self, experiment: str, extended: bool = True) -> None:
        """Put an experiment's folder, and those of the ones it extends, first on the search path."""
        if extended and experiment not in self._lineages:
            self._lineages[experiment] = lineage(experiment)
        self._lineage = self._lineages[experiment] if extended else {experiment: {}}
        if (folders_key := "/".join(reversed(self._lineage))) != self._experiment:
            self._experiment, self.config_search_path = folders_key, copy.deepcopy(self._search)
            self.config_search_path.prepend(GROUP, f"{GROUP}://{folders_key}")
            self.repository = ConfigRepository(self.config_search_path)

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        """One repository serves many jobs, so each file is read once."""
        parsed = [parse(line) for line in overrides]
        if f"~{GROUP}" not in overrides:
            self._select(str(value_of(parsed, GROUP) or "digits"))
        key = (self._experiment, str(value_of(parsed, "hydra.searchpath")))
        if key not in self._repositories:
            self._repositories[key] = CachingConfigRepository(self.repository)
            self._process_config_searchpath(config_name, parsed, self._repositories[key])
        return parsed, self._repositories[key]

    def stored_config(self, lines: Sequence[str]) -> dict[str, Any] | None:
        """What `resume`, or a `source` with no experiment, brings along."""
        parsed = [parse(line) for line in lines]
        resume, source, experiment = (value_of(parsed, key) for key in ("resume", "source", GROUP))
        for key, path in {"resume": resume, "source": source}.items():
            if isinstance(path, str) and not any(Path(path).glob("*.safetensors")):
                _refuse_folder_of_runs(key, Path(path))
        if resume is not None:
            require(Path(str(resume)).is_dir(), f"resume={resume} is not a directory.")
            if (Path(str(resume)) / "sweep.json").exists():
                return {}
            stored = read_config(run_directory(Path(str(resume))))
            require(
                experiment in (None, stored.get(GROUP)), f"{resume} is a run of the experiment {stored.get(GROUP)}."
            )
            return stored
        if not isinstance(source, str) or experiment is not None or not Path(source).exists():
            return None
        if not (run_directory(Path(source)) / "config.yaml").exists():
            return None
        stored = read_config(run_directory(Path(source)))
        base = stored.pop("source", None)
        if base and stored["checkpoint"]["trainable_only"]:
            stored["source"] = [*(base if isinstance(base, list) else [base]), source]
        else:
            stored.pop("load", None)
        if isinstance(data := stored.get("data"), dict) and data.get("vocabulary") == "${.path}":
            data["vocabulary"] = copy.deepcopy(data.get("path"))  # the weights know no other numbering
        return stored | {"mode": "train"}

    def _choices(self, lines: Sequence[str], stored: Mapping[str, Any] | None) -> tuple[list[str], list[Override]]:
        """The overrides that choose options, for Hydra, and those that set values."""
        lines = [line for line in lines if stored is None or parse(line).key_or_group != GROUP]
        if stored is not None:
            self._select(str(stored.get(GROUP)), extended=False)
            lines.append(f"~{GROUP}")
        parsed, repository = self._parse_overrides_and_create_caching_repo(self.name, lines)
        choices, settings = [], []
        for each in parsed:
            if each.is_sweep_override():
                continue
            is_group = repository.group_exists(each.key_or_group) and not isinstance(each.value(), dict)
            if is_group and isinstance(each.value(), int | float):
                group, options = each.key_or_group, repository.get_group_options(each.key_or_group)
                raise ConfigError(
                    f"{each.input_line}: {group} takes the name of an option ({', '.join(options)}). "
                    f"A setting of that option is given as {group}.KEY=VALUE; --cfg job lists them."
                )
            if is_group or each.is_hydra_override():
                choices.append(each.input_line)
            else:
                settings.append(each)
        return choices, settings

    def compose(self, lines: Sequence[str], stored: Mapping[str, Any] | None = None) -> tuple[Tree, dict[str, Any]]:
        """The job's config, and the option chosen in each group."""
        stored = self.stored_config(lines) if stored is None else stored
        with self.explained():
            choices, settings = self._choices(lines, stored)
            layers, known = self._load_layers(choices)
        typed = {parse(line).key_or_group for line in choices}
        tree = self._merge(layers, typed, stored)
        tree.root = {GROUP: known.get(GROUP) if stored is None else stored.get(GROUP)} | tree.root
        chained = stored is not None and isinstance(stored.get("source"), list)
        for each in sorted(settings, key=lambda each: not each.key_or_group.endswith("_target_")):
            if each.is_delete():
                tree.delete(each.key_or_group)
            elif not (each.key_or_group == "source" and chained and value_of(settings, "resume") is None):
                tree.override(each.key_or_group, each.value())
        return tree, known

    def _load_layers(self, choices: list[str]) -> tuple[list[Layer], dict[str, Any]]:
        key = (str(self._experiment), *choices)
        if key not in self._layers:
            defaults = self.compute_defaults_list(self.name, choices, RunMode.RUN)
            _, repository = self._parse_overrides_and_create_caching_repo(self.name, choices)
            layers = []
            for default in defaults.defaults:
                path = str(default.config_path)
                if not path.startswith("hydra/"):
                    loaded = super()._load_single_config(default, repository)
                    content: Any = OmegaConf.to_container(loaded.config)
                    _strip(content, default.package or "")
                    own = loaded.provider == GROUP
                    layers.append(
                        Layer(
                            path,
                            loaded.path if own else BASE if default.primary else "=".join(path.rsplit("/", 1)),
                            content,
                        )
                    )
            self._layers[key] = (layers, dict(defaults.overrides.known_choices))
        return self._layers[key]

    def _merge(self, layers: list[Layer], typed: set[str], stored: Mapping[str, Any] | None) -> Tree:
        """An option decides the targets and phases that it sets, against any experiment older than its choice."""
        tree, names = Tree(), list(self._lineage)
        options = [layer for layer in layers if "/" in layer.path and not layer.path.startswith(f"{GROUP}/")]
        if stored is not None:
            content = {key: value for key, value in stored.items() if key not in typed & set(_NAMED)}
            mine = [layer for layer in options if layer.path.rpartition("/")[0] in typed]
            late = [layer for layer in mine if layer.path.startswith("debug/")]
            early = [layer for layer in layers if "/" not in layer.path or (layer in mine and layer not in late)]
            layers = [*early, Layer(f"{GROUP}/", STORED, content), *late]
        for layer in layers:
            decided: set[Key] = set()
            content = layer.content
            if layer.path.startswith(f"{GROUP}/"):
                name = layer.path.partition("/")[2]
                younger = names[names.index(name) + 1 :] if name in names else []
                groups = typed.union(*(self._lineage[each] for each in younger))
                for option in (option for option in options if option.path.rpartition("/")[0] in groups):
                    decided |= {key[:-1] for key, _ in leaves(option.content) if key[-1] == "_target_"}
                content = _without_deselected(content, tree, groups)
            tree.merge(content, layer.origin, frozenset(decided))
        return tree

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        """Hydra is left to merge only its own node."""
        loaded = super()._load_single_config(default, repo)
        if not str(default.config_path).startswith("hydra/"):
            loaded = copy.copy(loaded)
            loaded.config = OmegaConf.masked_copy(loaded.config, ["hydra"])  # type: ignore[arg-type]
        return loaded

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        parsed, stored = [parse(line) for line in overrides], self.stored_config(overrides)
        tree, _ = self.compose(overrides, stored)
        with self.explained():
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            config = self._load_configuration_impl(self.name, self._choices(overrides, stored)[0], run_mode)
            config.hydra.overrides.task = [each.input_line for each in parsed if not each.is_hydra_override()]
            swept = any(each.key_or_group == GROUP and each.is_sweep_override() for each in parsed)
            with open_dict(config):
                config.hydra.runtime.choices[GROUP] = "sweep" if swept else tree.root[GROUP]
                config.update(tree.root)
        return config

    def sweeper_keys_set(self, config: DictConfig, except_by: str) -> set[str]:
        """The keys of `hydra.sweeper` that the command line or a file sets, other than a file of that provider."""
        typed = list(config.hydra.overrides.hydra)
        keys = {parse(line).key_or_group.removeprefix("hydra.sweeper.") for line in typed}
        choices, _ = self._choices([*typed, *config.hydra.overrides.task], None)
        _, repository = self._parse_overrides_and_create_caching_repo(self.name, choices)
        for default in self.compute_defaults_list(self.name, choices, RunMode.MULTIRUN).defaults:
            loaded = self._load_single_config(default, repository)
            if loaded.provider != except_by:
                keys |= set((loaded.config.get("hydra") or {}).get("sweeper") or {})
        return keys

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, option = str(error.missing_cfg_file).rpartition("/")
            if extra := _EXTRAS.get(str(error.missing_cfg_file)):
                raise ConfigError(
                    f'{group}={option} needs an extra. In a clone, run: pip install ".[{extra}]"'
                ) from error
            known = folders() if group == GROUP else self.repository.get_group_options(group)
            hint = f" Its file would be experiments/{option}/config.yaml, under {Path.cwd()}." if group == GROUP else ""
            raise ConfigError(
                f"{group or 'The config'} has no option {option}. {nearest(option, known)}{hint}"
            ) from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(str(error) or str(error.__cause__)) from error


def _strip(content: dict[str, Any], package: str) -> None:
    """Remove a file's defaults list, and the node that is Hydra's own."""
    content.pop("hydra", None)
    for name in filter(None, package.split(".")):
        content = content[name]
    if isinstance(content, dict):
        content.pop("defaults", None)


def _without_deselected(content: dict[str, Any], tree: Tree, groups: set[str]) -> dict[str, Any]:
    """An experiment's settings for a tracker or callback lapse when a later choice leaves that one out."""
    for group in groups & set(_NAMED):
        if isinstance(entries := content.get(group), dict):
            chosen = tree.root.get(group) or {}
            optional = {name for name in entries if group == "tracker" or (CONF / group / f"{name}.yaml").exists()}
            content = content | {
                group: {name: each for name, each in entries.items() if name in chosen or name not in optional}
            }
    return content
