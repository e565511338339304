"""From a job to a `Runner`. Validation takes the same way, but makes nothing that may be slow."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from framework.compat.omegaconf import dump_yaml
from framework.config import schema
from framework.config.job import Job
from framework.config.stored import digest
from framework.config.targets import Instantiator, Placeholder
from framework.config.tree import ConfigTree, Key, dotted, get
from framework.core.errors import ConfigError, require
from framework.core.objective import Objective
from framework.core.seeds import seed_everything
from framework.core.timeline import Duration, Timeline
from framework.engine.callback_list import check_callback
from framework.engine.declarations import Build, Declaration
from framework.engine.settings import Invocation, Stage, by_name, check_seed
from framework.optim import Schedule, TorchSchedule
from framework.optim.groups import check_rules, construct
from framework.optim.schedule import SchedulerDriver
from framework.runner import Runner

_SETTINGS = {declared.name: declared for declared in schema.RUN_SETTINGS}
_OF_A_STAGE = [_SETTINGS[each.name] for each in fields(Stage)]
# An object may draw random numbers as it is made, so the order bears on a run's result. The settings that are not
# listed here follow in the order of their fields.
_MADE_FIRST = ("precision", "accumulation", "clipping", "gc", "parallel", "predict", "step")
_UNSET: Any = object()  # The config leaves the setting to its default, or in a stage to the run's.


def instantiate(job: Job) -> Runner:
    """Make the job's runner. It makes the model and the data only when it is started."""
    return _RunnerBuilder(job, validating=False).build_runner()


def validate(job: Job, ranks: int | None = None) -> None:
    """Check all that can be checked without making the model or the data. `ranks` is by default the config's."""
    try:
        runner = _RunnerBuilder(job, validating=True).build_runner()
        for name, callback in by_name(runner.callbacks).items():
            if isinstance(callback, Placeholder) and inspect.isclass(callback.target):
                check_callback(name, callback.target)
        if not isinstance(runner.parallel, Placeholder):
            runner.check_layout(ranks or job.values()["ranks"])
        for stage in runner.full_stages():
            _check_optimizer_and_schedule(stage)
    except ConfigError as error:
        raise job.located(error) from error


def _check_optimizer_and_schedule(stage: Stage) -> None:
    """Try both on a stand-in parameter. A length in epochs is not known without the data, so it is left out."""
    assert stage.optimizer is not None
    check_rules(stage.optimizer, stage.groups or {})
    total = Duration.parse(stage.duration)
    if isinstance(stage.scheduler, Schedule):
        lengths = [length for phase in stage.scheduler.named.values() for length in (phase.duration, phase.until)]
        if total.unit != "epochs" and not any("epoch" in str(length).lower() for length in lengths):
            stage.scheduler.plan(Timeline(total, None, 1))
    elif isinstance(stage.scheduler, TorchSchedule) and total.unit == "steps" and not stage.groups:
        optimizer = construct(stage.optimizer, [{"params": [torch.zeros(1, 1, requires_grad=True)]}])
        SchedulerDriver(stage.scheduler, [optimizer], Objective()).replay(int(total.amount))


class _RunnerBuilder:
    """Builds each argument of `Runner` from a job's config, in the way that the setting's declaration says."""

    def __init__(self, job: Job, *, validating: bool):
        self.job = job
        self.validating = validating
        self.config = job.values()
        self.nodes = Instantiator(job, validating=validating)

    def build_runner(self) -> Runner:
        """Check the keys, read the plain values, and then make the objects under the run's seed."""
        self._check_section(self.config | self.job.command, ())
        schema.check_command_settings(self.config)
        arguments = self._build_all([each for each in _SETTINGS.values() if each.build is Build.VALUE])
        arguments["threads"] = arguments.get("threads") or self.job.threads
        seed = arguments.get("seed", _SETTINGS["seed"].default())
        check_seed("seed", seed)
        if not self.validating:
            seed_everything(seed)
        in_order = {name: _SETTINGS[name] for name in _MADE_FIRST} | _SETTINGS
        arguments |= self._build_all([each for each in in_order.values() if each.build is not Build.VALUE])
        return Runner(**arguments, directory=self.job.directory, invocation=self._invocation())

    def _invocation(self) -> Invocation:
        job = self.job
        return Invocation(
            name=str(self.config.get("experiment")),
            config=None if self.validating else dump_yaml(job.config),
            hyperparameters=job.settings,
            digest=digest(job.settings),
            differences=job.changes.lines,
            material=job.changes.material,
            group=job.group,
            rewind=job.rewind,
        )

    def _check_section(self, node: Any, key: Key) -> None:
        """Refuse the keys that are declared nowhere, in the whole config or in a section such as `checkpoint`."""
        names = schema.names_in(key)
        self._check_keys(node, key, names)
        for name in names:
            if (*key, name) not in schema.DECLARED_KEYS:  # It is a section, and not itself a setting.
                self._check_section(node.get(name) or {}, (*key, name))

    def _check_keys(self, node: Any, key: Key, allowed: Collection[str]) -> None:
        if not isinstance(node, Mapping):
            raise ConfigError(f"{self.nodes.where(key)} must be a mapping, with the keys {', '.join(allowed)}.")
        for name, child in node.items():
            if name not in allowed:
                self.nodes.require_referenced(child, (*key, name), dotted(key) or "a run", allowed)

    def _build_all(self, settings: list[Declaration]) -> dict[str, Any]:
        built = {declared.name: self._build(declared) for declared in settings}
        return {name: value for name, value in built.items() if value is not _UNSET}

    def _build(self, declared: Declaration) -> Any:
        """The value of one setting, or `_UNSET`."""
        key = declared.path
        node = get(self.config, key)
        match declared.build:
            case Build.VALUE:
                is_set = key[-1] in (get(self.config, key[:-1]) or {})
                return self.nodes.convert(node, key, declared.field.type) if is_set else _UNSET
            case Build.OBJECT:
                return _UNSET if node is None else self.nodes.instantiate(node, key)
            case Build.FUNCTION:
                is_off = node is None and not declared.required
                return None if is_off else self.nodes.instantiate(node, key, as_function=True)
            case Build.DEFERRED:
                make = partial(self.nodes.instantiate, node, key)
                return make() if self.validating else make
            case Build.NAMED_OBJECTS:
                entries = self._named_entries(declared)
                return {name: self.nodes.instantiate(entry, (*key, name)) for name, entry in entries.items()}
            case Build.FIELDS:
                names = schema.names_in(key)
                given = {name: value for name, value in (node or {}).items() if name in names}
                return type(declared.default())(**given)
            case Build.OPTIMIZER:
                return self.nodes.bind(node, key, ignore=["groups"])
            case Build.PARAMETER_GROUPS:
                return self._build_parameter_groups(node or {}, key)
            case Build.SCHEDULER:
                return _UNSET if node is None else self._build_scheduler(node, key)
            case Build.STAGES:
                entries = self._named_entries(declared)
                return {name: self._build_stage(entry, (*key, name)) for name, entry in entries.items()}

    def _named_entries(self, declared: Declaration) -> dict[str, Any]:
        """The entries of a mapping such as `callbacks`, without those that null has removed."""
        node = get(self.config, declared.path) or {}
        if not isinstance(node, Mapping):
            message = f"{self.nodes.where(declared.path)} must be a mapping of named entries."
            if declared.config_group:
                entry = f"- override /{declared.key}: [...]"
                message += f" To choose options in an experiment, put `{entry}` in its defaults."
            raise ConfigError(message)
        return {str(name): entry for name, entry in node.items() if entry is not None}

    def _build_parameter_groups(self, node: Any, key: Key) -> dict[str, Any]:
        hint = "To choose a ready-made one, write optimizer/groups=no_decay."
        require(isinstance(node, Mapping), f"{self.nodes.where(key)} must be a mapping of named groups. {hint}")
        groups = dict(node)
        for name, group in node.items():
            if get(group, ("optimizer",)) is not None:
                groups[name] = {**group, "optimizer": self.nodes.bind(group["optimizer"], (*key, name, "optimizer"))}
        return groups

    def _build_scheduler(self, node: Any, key: Key) -> Any:
        """One of torch's schedulers needs the optimizer, so it is only bound here, and the run makes it."""
        target = self.nodes.import_target(node, key)
        takes_optimizer = "optimizer" in inspect.signature(target).parameters
        if takes_optimizer or (inspect.isclass(target) and issubclass(target, LRScheduler)):
            return TorchSchedule(self.nodes.bind(node, key, ignore=["step_on"]), node.get("step_on", "step"))
        return self.nodes.instantiate(node, key)

    def _build_stage(self, node: Any, key: Key) -> Stage:
        """A stage is merged over the run's unresolved config, so that `data.path` in it reaches `data.train.path`."""
        self._check_keys(node, key, [declared.key for declared in _OF_A_STAGE if len(declared.path) == 1])
        require("duration" in node, f"{dotted((*key, 'duration'))} must be set.")
        tree = ConfigTree(copy.deepcopy(self.job.config), dict(self.job.origins))
        tree.merge(node, dotted(key))
        builder = _RunnerBuilder(replace(self.job, config=tree.root, origins=tree.origins), validating=self.validating)
        arguments = builder._build_all([declared for declared in _OF_A_STAGE if declared.path[0] in node])
        if "freeze" in node and not node["freeze"]:
            arguments["freeze"] = []  # In a `Stage`, None would mean the run's patterns.
        return Stage(**arguments)
