"""The keys of the config, and all that follows from their declarations.

A key is declared as a field of `Settings` if `Runner` takes it, and as a field of `CommandSettings` if only the
command line does. This module loads neither torch nor Hydra.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

from framework.config.tree import MISSING, Key, get
from framework.core.errors import require, require_choice, require_count
from framework.engine.declarations import (
    Build,
    Declaration,
    OnResume,
    check_fields,
    declarations,
    optional,
    setting,
    settings_class,
)
from framework.engine.settings import Settings


def _check_paired(key: str, value: object) -> None:
    require(isinstance(value, list), f"{key} must be a list of keys, such as [optimizer.lr,seed].")


@settings_class
class SweepOptions:
    """The config's `sweep` node.

    Args:
        jobs: How many jobs run at once; by default as many as the GPUs or cores allow.
        retries: How often a failed job is continued again.
        fail_fast: After a failure, start no more jobs, and have the running ones save and stop.
        paired: Swept keys whose values go together, and not in every combination.
        seed: Decides the draws of a search, together with `trial`.
        code: With `frozen`, jobs run the project's code as it was submitted. `current` copies it again.
    """

    jobs: int | None = setting(default=None, check=optional(require_count))
    retries: int = setting(default=0, check=partial(require_count, least=0))
    fail_fast: bool = setting(default=False, check=partial(require_choice, choices=(False, True)))
    paired: list[str] = setting(default_factory=list, check=_check_paired)
    seed: int = 0
    code: str = setting(default="frozen", check=partial(require_choice, choices=("frozen", "current")))

    def __post_init__(self) -> None:
        check_fields(self, prefix="sweep.")


@settings_class
class CommandSettings:
    """The keys that only the command line has. Their values are read from a `Job`.

    Args:
        experiment: The folder under experiments/ that holds the job's config.
        mode: Whether to train, evaluate or predict.
        resume: A run, a checkpoint or a sweep to continue from its stored config.
        dry_run: Check the config and show the plan, without training.
        trial: Which draw the samplers of a random search make.
        ranks: The number of processes to start on this machine.
        sweep: The keys that steer a sweep.
    """

    experiment: str = setting(config_group=True, on_resume=OnResume.NEUTRAL)
    mode: str = setting(
        default="train",
        check=partial(require_choice, choices=("train", "evaluate", "predict")),
        on_resume=OnResume.REFUSED,
    )
    resume: str | None = setting(default=None, stored=False)
    dry_run: bool = setting(default=False, stored=False)
    trial: int = 0
    ranks: int = setting(default=1, check=require_count, on_resume=OnResume.NEUTRAL)
    sweep: SweepOptions = setting(default_factory=SweepOptions, build=Build.FIELDS, stored=False)


RUN_SETTINGS = declarations(Settings)
COMMAND_SETTINGS = declarations(CommandSettings)
_ALL = [*RUN_SETTINGS, *COMMAND_SETTINGS]
# The top-level keys that belong to one command, and are no part of what a run is.
UNSTORED_KEYS = list(dict.fromkeys(each.path[0] for each in _ALL if not each.stored))
# The config groups whose options each add an entry to one mapping, such as `tracker`.
NAMED_GROUPS = {each.key for each in _ALL if each.config_group and each.build is Build.NAMED_OBJECTS}
# This only orders the lines of `--cfg job` and config.yaml. A key that is not listed follows those that are.
_SHOWN_FIRST = (
    "model task predict step freeze stages mode source resume dry_run seed trial duration time_limit ranks threads"
    " device compile max_non_finite bounds objective"
)


def _defaults(declared: Declaration) -> dict[Key, Any]:
    """The keys of a setting, with the values that the base config gives them."""
    if declared.build is Build.FIELDS:
        return {(*declared.path, each.name): each.default() for each in declarations(declared.default())}
    if declared.required:
        return {declared.path: MISSING}
    if declared.build is Build.VALUE:
        return {declared.path: declared.default()}
    is_mapping = declared.build in (Build.NAMED_OBJECTS, Build.PARAMETER_GROUPS, Build.STAGES)
    return {declared.path: {} if is_mapping else None}


DECLARED_KEYS = [key for declared in _ALL for key in _defaults(declared)]


def base_config() -> dict[str, Any]:
    """The lowest layer of every config: the default of each setting that no config group provides."""
    config: dict[str, Any] = {}
    for declared in _ALL:
        if declared.config_group:
            continue
        for key, value in _defaults(declared).items():
            section = config
            for name in key[:-1]:
                section = section.setdefault(name, {})
            section[key[-1]] = value
    return {name: config[name] for name in _SHOWN_FIRST.split() if name in config} | config


def names_in(section: Key) -> list[str]:
    """The names that may stand directly in a section, such as `("checkpoint",)`, or with `()` at the top."""
    depth = len(section)
    return list(dict.fromkeys(key[depth] for key in DECLARED_KEYS if len(key) > depth and key[:depth] == section))


def check_command_settings(config: Mapping[str, Any]) -> None:
    """Refuse a bad value of any of the `CommandSettings` that this config holds."""
    for declared in COMMAND_SETTINGS:
        section = get(config, declared.path[:-1]) or {}
        if declared.check and declared.path[-1] in section:
            declared.check(declared.key, section[declared.path[-1]])


@cache
def on_resume(key: str) -> OnResume:
    """What a change of this dotted key means when a run is continued. The longest declaration that covers it says."""
    rules = {declared.key: declared.on_resume for declared in _ALL}
    for declared in _ALL:
        rules |= {f"{declared.key}.{subkey}": rule for subkey, rule in declared.subkeys.items()}
    covering = [pattern for pattern in rules if fnmatchcase(f"{key}.", f"{pattern}.*")]
    if covering:
        return rules[max(covering, key=len)]
    # The user's own key is there for an interpolation. In a section whose settings agree, it counts as they do.
    of_its_section = {declared.on_resume for declared in _ALL if declared.path[0] == key.partition(".")[0]}
    return of_its_section.pop() if len(of_its_section) == 1 else OnResume.MATERIAL
