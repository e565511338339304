"""Composing a job's config from the command line.

Hydra works out which files apply. They are merged here, as plain dicts: that lets every key keep its origin, gives
targets and phases their own rules, and costs a sweep about a millisecond a job.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from framework.compat.hydra import HydraNodeLoader
from framework.config import CONF
from framework.config.experiments import EXPERIMENT, ExperimentSource, Lineage, experiment_folders, read_lineage
from framework.config.overrides import parse, value_of
from framework.config.resolve import register_samplers
from framework.config.schema import NAMED_GROUPS, base_config
from framework.config.stored import config_of_source, config_to_resume, refuse_folder_of_runs
from framework.config.tree import BASE_CONFIG, STORED_CONFIG, ConfigTree, Key, get, leaves
from framework.core.errors import ConfigError, require, suggest

# The options that come with a plugin, and the extra of this package that installs it.
_EXTRAS = {
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/sweeper/optuna": "optuna",
}


@dataclass(frozen=True)
class Layer:
    """The content of one config file, placed in its package."""

    group: str  # such as optimizer or experiment; empty for the base and the primary config
    option: str
    origin: str  # what error messages call it
    content: Mapping[str, Any]


class ConfigLoader(HydraNodeLoader):
    """Composes configs from overrides, for the framework's own commands and for Hydra's flags and plugins.

    Throughout, `lines` are overrides as they were typed, such as `optimizer.lr=0.1`.
    """

    def __init__(self, name: str = "config", config_path: str | None = None, config_dir: str | None = None):
        require(not config_dir or Path(config_dir).is_dir(), f"--config-dir {config_dir} is not a directory.")
        Plugins.instance().register(ExperimentSource)
        register_samplers()
        super().__init__(name, Path(config_path or CONF), Path(config_dir) if config_dir else None)
        self._primary_origin = f"{Path(config_path or 'conf', name.removesuffix('.yaml'))}.yaml"
        self._lineage: Lineage = {}  # that of the experiment whose folders are on the search path
        # The jobs of a sweep mostly choose the same files, so what is read from them is kept.
        self._lineages: dict[str, Lineage] = {}
        self._layers: dict[tuple[str | None, ...], tuple[list[Layer], dict[str, Any]]] = {}

    def compose(
        self, lines: Sequence[str], stored: Mapping[str, Any] | None = None
    ) -> tuple[ConfigTree, dict[str, Any]]:
        """Return the job's config without Hydra's node, and the option chosen in each group.

        `stored` is a run's config to start from in place of an experiment. By default it is `stored_config(lines)`.
        """
        if stored is None:
            stored = self.stored_config(lines)
        with self.explained():
            for_hydra, assignments = self._split_overrides(lines, stored)
            layers, choices = self._read_layers(for_hydra)
        chosen_groups = {parse(line).key_or_group for line in for_hydra}
        if stored is not None:
            layers = _with_stored_config(layers, chosen_groups, stored)
            if isinstance(stored.get("source"), list) and value_of(assignments, "resume") is None:
                # The typed source is already the last entry of that list.
                assignments = [each for each in assignments if each.key_or_group != "source" or each.is_delete()]
        tree = _merge_layers(layers, chosen_groups, self._lineage)
        experiment = choices.get(EXPERIMENT) if stored is None else stored.get(EXPERIMENT)
        tree.root = {EXPERIMENT: experiment} | tree.root
        # A new `_target_` drops its node's other keys, so it must come before the overrides that set them.
        for override in sorted(assignments, key=lambda each: not each.key_or_group.endswith("_target_")):
            if override.is_delete():
                tree.delete(override.key_or_group)
            else:
                tree.override(override.key_or_group, override.value())
        return tree, choices

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Return the job's config together with Hydra's node, as Hydra's flags and plugins expect it."""
        parsed = [parse(line) for line in overrides]
        stored = self.stored_config(overrides)
        tree, _ = self.compose(overrides, stored)
        with self.explained():
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell)
            for_hydra, _ = self._split_overrides(overrides, stored)
            config = self.compose_hydra_node(for_hydra, run_mode)
            config.hydra.overrides.task = [each.input_line for each in parsed if not each.is_hydra_override()]
            # The default directory is named for this choice, and a sweep over experiments has no single one.
            swept = any(each.key_or_group == EXPERIMENT and each.is_sweep_override() for each in parsed)
            with open_dict(config):
                config.hydra.runtime.choices[EXPERIMENT] = "sweep" if swept else tree.root[EXPERIMENT]
                config.update(tree.root)
        return config

    def stored_config(self, lines: Sequence[str]) -> dict[str, Any] | None:
        """The config that `resume` brings along, or that a `source` does if no experiment is chosen."""
        parsed = [parse(line) for line in lines]
        resume = value_of(parsed, "resume")
        source = value_of(parsed, "source")
        experiment = value_of(parsed, EXPERIMENT)
        refuse_folder_of_runs("resume", resume)
        refuse_folder_of_runs("source", source)
        if resume is not None:
            return config_to_resume(str(resume), experiment)
        if isinstance(source, str) and experiment is None:
            return config_of_source(source)
        return None

    def sweeper_keys_set(self, config: DictConfig, except_by: str) -> set[str]:
        """The keys of `hydra.sweeper` that the command line or a file sets, apart from the provider `except_by`.

        The composed config cannot tell, because a value that the user gave may equal the plugin's default.
        """
        typed = list(config.hydra.overrides.hydra)
        keys = {parse(line).key_or_group.removeprefix("hydra.sweeper.") for line in typed}
        for_hydra, _ = self._split_overrides([*typed, *config.hydra.overrides.task], None)
        for entry in self.defaults_list(for_hydra, RunMode.MULTIRUN).entries:
            file = self.read(entry, for_hydra)
            if file.provider != except_by:
                keys |= set(get(file.config, ("hydra", "sweeper")) or {})
        return keys

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the errors of Hydra and OmegaConf inside the block into a `ConfigError`."""
        try:
            yield
        except MissingConfigException as error:
            raise ConfigError(self._explain_missing(str(error.missing_cfg_file))) from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise ConfigError(str(error) or str(error.__cause__)) from error

    def prepare(self, lines: list[str]) -> list[Override]:
        """Parse the overrides, and put the folders of the experiment that they choose on the search path."""
        parsed = [parse(line) for line in lines]
        if f"~{EXPERIMENT}" not in lines:
            experiment = str(value_of(parsed, EXPERIMENT) or "digits")
            if experiment not in self._lineages:
                self._lineages[experiment] = read_lineage(experiment)
            self._search_in(self._lineages[experiment])
        return parsed

    def _search_in(self, lineage: Lineage) -> None:
        """Look for options in these experiments' folders first, beginning with the experiment that extends the rest."""
        self._lineage = lineage
        self.search_first(EXPERIMENT, f"{EXPERIMENT}://{'/'.join(reversed(lineage))}")

    def _split_overrides(
        self, lines: Sequence[str], stored: Mapping[str, Any] | None
    ) -> tuple[list[str], list[Override]]:
        """Return the overrides that choose an option or set a key of Hydra's, and those that set a key of the job."""
        lines = list(lines)
        if stored is not None:
            # The stored config replaces the experiment's file, but the options in its folder can still be chosen.
            self._search_in({str(stored.get(EXPERIMENT)): set()})
            lines = [line for line in lines if parse(line).key_or_group != EXPERIMENT] + [f"~{EXPERIMENT}"]
        repository = self.repository_for(lines)
        for_hydra = []
        assignments = []
        for override in map(parse, lines):
            if override.is_sweep_override():
                continue
            key = override.key_or_group
            chooses_option = repository.group_exists(key) and not isinstance(override.value(), dict)
            if chooses_option and isinstance(override.value(), int | float):
                options = ", ".join(repository.get_group_options(key))
                raise ConfigError(
                    f"{override.input_line}: {key} takes the name of an option ({options}). "
                    f"A setting of that option is given as {key}.KEY=VALUE; --cfg job lists them."
                )
            if chooses_option or override.is_hydra_override():
                for_hydra.append(str(override.input_line))
            else:
                assignments.append(override)
        return for_hydra, assignments

    def _read_layers(self, lines: list[str]) -> tuple[list[Layer], dict[str, Any]]:
        """Return the base config and the files that these overrides choose, and the option chosen in each group."""
        key = (self.first_source, *lines)
        if key not in self._layers:
            defaults = self.defaults_list(lines, RunMode.RUN)
            layers = [Layer("", "", BASE_CONFIG, base_config())]
            for entry in defaults.entries:
                if not str(entry.config_path).startswith("hydra/"):
                    layers.append(self._read_layer(entry, lines))
            self._layers[key] = (layers, defaults.choices)
        return self._layers[key]

    def _read_layer(self, entry: ResultDefault, lines: list[str]) -> Layer:
        file = self.read(entry, lines)
        content: Any = OmegaConf.to_container(file.config)
        content.pop("hydra", None)
        package = get(content, tuple(entry.package.split("."))) if entry.package else content
        if isinstance(package, dict):
            package.pop("defaults", None)
        group, _, option = str(entry.config_path).rpartition("/")
        if file.provider == EXPERIMENT:
            origin = file.path
        elif entry.primary:
            origin = self._primary_origin
        else:
            origin = f"{group}={option}" if group else option
        return Layer(group, option, origin, content)

    def _explain_missing(self, config_path: str) -> str:
        """Say why there is no config such as `optimizer/adamx`."""
        group, _, option = config_path.rpartition("/")
        if config_path in _EXTRAS:
            return f'{group}={option} needs an extra. In a clone, run: pip install ".[{_EXTRAS[config_path]}]"'
        if group == EXPERIMENT:
            return (
                f"{group} has no option {option}. {suggest(option, experiment_folders())} "
                f"Its file would be experiments/{option}/config.yaml, under {Path.cwd()}."
            )
        known = self.repository.get_group_options(group)
        return f"{group or 'The config'} has no option {option}. {suggest(option, known)}"


def _merge_layers(layers: Sequence[Layer], chosen_groups: set[str], lineage: Lineage) -> ConfigTree:
    """Merge the layers, so that later ones win. `chosen_groups` are those in which the command line chooses an option.

    An experiment comes after the options, so that it can tune them. But an option may be chosen later than an
    experiment was written: on the command line, or by an experiment that extends it. That choice must hold.
    """
    tree = ConfigTree()
    for layer in layers:
        if layer.group != EXPERIMENT:
            tree.merge(layer.content, layer.origin)
            continue
        names = list(lineage)
        descendants = names[names.index(layer.option) + 1 :] if layer.option in lineage else []
        chosen_later = chosen_groups | {group for name in descendants for group in lineage[name]}
        content = _without_deselected(layer.content, tree, chosen_later & NAMED_GROUPS)
        tree.merge(content, layer.origin, protected=_target_nodes(layers, chosen_later))
    return tree


def _with_stored_config(layers: Sequence[Layer], chosen_groups: set[str], stored: Mapping[str, Any]) -> list[Layer]:
    """Put a run's stored config in the place of the experiment and of the options that are only defaults."""
    content = {key: value for key, value in stored.items() if key not in chosen_groups & NAMED_GROUPS}
    kept = [layer for layer in layers if not layer.group or layer.group in chosen_groups]
    return [
        *(layer for layer in kept if layer.group != "debug"),
        Layer(EXPERIMENT, "", STORED_CONFIG, content),
        *(layer for layer in kept if layer.group == "debug"),  # These are meant to override the experiment.
    ]


def _target_nodes(layers: Sequence[Layer], groups: set[str]) -> set[Key]:
    """The nodes to which the options of these groups give a `_target_`."""
    options = [layer for layer in layers if layer.group in groups and layer.group != EXPERIMENT]
    return {key[:-1] for option in options for key, _ in leaves(option.content) if key[-1] == "_target_"}


def _without_deselected(content: Mapping[str, Any], tree: ConfigTree, groups: set[str]) -> dict[str, Any]:
    """Leave out an experiment's settings for the trackers or callbacks that a later choice in `groups` left out."""
    content = dict(content)
    for group in groups:
        entries = content.get(group)
        if isinstance(entries, dict):
            selected = tree.root.get(group) or {}
            content[group] = {
                name: entry for name, entry in entries.items() if name in selected or not _is_selectable(group, name)
            }
    return content


def _is_selectable(group: str, name: str) -> bool:
    """A choice of trackers replaces all of them. A callback of the experiment's own is no option, so it stays."""
    return group == "tracker" or (CONF / group / f"{name}.yaml").exists()
