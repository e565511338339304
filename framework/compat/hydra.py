"""The private parts of Hydra.

Hydra's only public entry point is `@hydra.main`, which composes the config, makes the directory and runs the jobs in
its own way. The framework does those itself, and keeps Hydra's flags, callbacks and plugins through the names here.
"""

import copy
from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import CachingConfigRepository, ConfigRepository
from hydra._internal.hydra import Hydra
from hydra._internal.utils import _locate, create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

argument_parser = get_args_parser  # Makes the parser of Hydra's flags, such as `-m` and `--cfg`.
HydraApp = Hydra  # Answers `--help`, `--cfg`, `--info` and shell completion from a loader's configs.
HydraCallbacks = Callbacks  # Calls the entries of `hydra.callbacks`. The public `HydraContext` and `run_job` need one.
BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"  # the `_target_` of the default sweeper
import_object = _locate  # The public `hydra.utils.get_object` would also print each failure, through logging.
read_header = ConfigSource._get_header_dict  # Reads the lines such as `# @package _global_` that open a config.


@dataclass(frozen=True)
class DefaultsList:
    """Which configs apply, as Hydra works it out from the defaults lists and the overrides."""

    entries: list[ResultDefault]  # in the order of merging
    choices: dict[str, Any]  # the option chosen in each group


class HydraNodeLoader(ConfigLoaderImpl):
    """Hydra's config loader, reduced to composing the `hydra` node. A subclass reads and merges the rest itself.

    The public `hydra.compose` gives only the merged result, reads every file anew each time, and cannot let the
    search path depend on the overrides.
    """

    def __init__(self, name: str, config_path: Path, config_dir: Path | None = None):
        """The arguments are those of Hydra's flags `--config-name`, `--config-path` and `--config-dir`."""
        search_path = create_config_search_path(f"file://{config_path.absolute()}")
        if config_dir:
            search_path.prepend("command-line", f"file://{config_dir.absolute()}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.name = name
        self.first_source: str | None = None
        self._fixed_search_path = search_path
        self._repositories: dict[tuple[str | None, ...], CachingConfigRepository] = {}

    @abstractmethod
    def prepare(self, lines: list[str]) -> list[Override]:
        """Parse the overrides, and call `search_first` if they need it. This is called before any config is read."""

    def search_first(self, provider: str, source: str) -> None:
        """Put a source, such as `file:///folder`, first on the search path, in place of the last one put there."""
        if source != self.first_source:
            self.first_source = source
            self.config_search_path = copy.deepcopy(self._fixed_search_path)
            self.config_search_path.prepend(provider, source)
            self.repository = ConfigRepository(self.config_search_path)

    def repository_for(self, lines: list[str]) -> CachingConfigRepository:
        """The groups and options that can be found with these overrides."""
        _, repository = self._parse_overrides_and_create_caching_repo(self.name, lines)
        return repository

    def defaults_list(self, lines: list[str], mode: RunMode) -> DefaultsList:
        """Work out which configs these overrides choose."""
        found = self.compute_defaults_list(self.name, lines, mode)
        return DefaultsList(found.defaults, dict(found.overrides.known_choices))

    def read(self, entry: ResultDefault, lines: list[str]) -> ConfigResult:
        """Read one of the configs that these overrides choose. Its content is placed in its package."""
        return super()._load_single_config(entry, self.repository_for(lines))

    def compose_hydra_node(self, lines: list[str], mode: RunMode) -> DictConfig:
        """Compose a config whose only key is `hydra`. Each override must choose an option, or set a key of Hydra's."""
        return self._load_configuration_impl(self.name, lines, mode)

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        """Share one repository among all jobs with the same search path, so that each file is read once."""
        parsed = self.prepare(overrides)
        key = (self.first_source, *(each.input_line for each in parsed if each.key_or_group == "hydra.searchpath"))
        if key not in self._repositories:
            self._repositories[key] = CachingConfigRepository(self.repository)
            self._process_config_searchpath(config_name, parsed, self._repositories[key])
        return parsed, self._repositories[key]

    def _load_single_config(self, default: ResultDefault, repo: Any) -> ConfigResult:
        """Show Hydra only the `hydra` node of each file."""
        loaded = super()._load_single_config(default, repo)
        if not str(default.config_path).startswith("hydra/"):
            loaded = copy.copy(loaded)
            loaded.config = OmegaConf.masked_copy(loaded.config, ["hydra"])  # type: ignore[arg-type]
        return loaded


def raise_if_failed(returned: JobReturn) -> None:
    """Raise the exception of a task function that failed. The public `return_value` would also print a notice."""
    if returned.status == JobStatus.FAILED:
        raise returned._return_value
