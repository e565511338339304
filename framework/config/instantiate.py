"""From a job to a `Runner`. Validation is the same walk, with nothing slow being made."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from framework.config.experiments import GROUP, parse_yaml
from framework.config.job import Job
from framework.config.stored import digest, dump
from framework.config.targets import Targets, Unbuilt
from framework.config.tree import Key, Tree, dotted
from framework.core.duration import Duration
from framework.core.errors import ConfigError, require, require_choice, require_count
from framework.core.objective import Objective
from framework.core.paths import CONF
from framework.core.seeds import seed_everything
from framework.core.timeline import Progress, Timeline
from framework.engine.listeners import check_callback
from framework.engine.live import check_bounds
from framework.engine.settings import Invocation, Settings, Stage
from framework.optim import Schedule, TorchSchedule
from framework.optim.groups import check_rules, construct
from framework.optim.torch_schedule import SchedulerDriver
from framework.runner import Runner

_OBJECTS = ("precision", "accumulation", "clipping", "gc", "parallel")
_GROUPS = (*_OBJECTS, "optimizer", "scheduler", "data", "tracker", "callbacks", GROUP)
_SECTIONS = ("log", "evaluate", "checkpoint", "load", "export")  # log.every becomes log_every
_AS_THEY_ARE = (
    "seed",
    "duration",
    "time_limit",
    "threads",
    "device",
    "compile",
    "max_non_finite",
    "freeze",
    "bounds",
    "source",
)
_OF_A_STAGE = ("duration", "data", "task", "freeze", "optimizer", "scheduler")


@cache
def _base() -> Any:
    path = CONF / "config.yaml"
    return {
        key: value
        for key, value in parse_yaml(path.read_text(), path).items_ex(resolve=False)
        if key not in ("defaults", "hydra")
    }


def validate(job: Job, ranks: int | None = None) -> None:
    """Check all that can be checked without making the model or the data."""
    try:
        settings = _Walk(job, dry=True).runner()
        if not isinstance(settings.parallel, Unbuilt):
            settings.check_layout(ranks or job.values()["ranks"])
        for stage in settings.full_stages():
            _check_schedule(stage, settings)
    except ConfigError as error:
        raise job.located(error) from error


def instantiate(job: Job) -> Runner:
    return _Walk(job, dry=False).runner()


def _check_schedule(stage: Stage, settings: Settings) -> None:
    """Lengths in epochs have to wait for the data."""
    total = Duration.parse(stage.duration)
    if isinstance(stage.scheduler, Schedule):
        lengths = [each for phase in stage.scheduler.named.values() for each in (phase.duration, phase.until)]
        if total.unit != "epochs" and not any("epoch" in str(each).lower() for each in lengths):
            stage.scheduler.plan(Timeline(Progress(), total, None, 1))
    elif isinstance(stage.scheduler, TorchSchedule) and total.unit == "steps" and stage.optimizer and not stage.groups:
        stand_in = construct(stage.optimizer, [{"params": [torch.zeros(1, 1, requires_grad=True)]}])
        SchedulerDriver(stage.scheduler, [stand_in], Objective()).replay(int(total.amount))


class _Walk(Targets):
    def runner(self) -> Runner:
        job, base = self.job, _base()
        values = job.values()
        self._check_keys(values | job.command, [*base, *_GROUPS], ())
        for section in (*_SECTIONS, "objective", "sweep"):
            self._check_keys((values | job.command).get(section) or {}, base[section], (section,))
        require_choice("mode", values["mode"], ["train", "evaluate", "predict"])
        require_count("ranks", values["ranks"])
        parameters = inspect.signature(Settings).parameters
        given: dict[str, Any] = {}
        for key in [*((name,) for name in _AS_THEY_ARE), *((s, name) for s in _SECTIONS for name in base[s])]:
            node = values if len(key) == 1 else values.get(key[0]) or {}
            if key[-1] in node:
                name = "_".join(key)
                build = self.function if name == "export_hook" else lambda value, key: value
                given[name] = build(self.typed(node[key[-1]], parameters[name], key), key)
        require_count("seed", given.get("seed", 0), 0)
        if not self.dry:
            seed_everything(given.get("seed", 0))  # a task or callback may draw numbers as it is made
        given["threads"] = given.get("threads") or job.threads
        check_bounds(given.get("bounds") or {})
        for name in _OBJECTS:
            if values.get(name) is not None:
                given[name] = self.function(values[name], (name,))
        given["clipping"] = given.get("clipping")
        for name in ("predict", "step"):
            given[name] = self.function(values.get(name), (name,))
        stages = self._named(values, "stages")
        record = Invocation(str(values.get(GROUP)), digest=digest(job.settings), group=job.group, rewind=job.rewind)
        if not self.dry:
            record.config, record.hyperparameters = dump(job.config), job.settings
            record.differences, record.material = job.changes.lines, job.changes.material
        return Runner(
            model=self._later(values.get("model"), ("model",)),
            **self._parts(values, required=True),
            **given,
            objective=Objective(**(values.get("objective") or {})),
            trackers={
                name: self._object(node, ("tracker", name)) for name, node in self._named(values, "tracker").items()
            },
            callbacks={name: self._callback(name, node) for name, node in self._named(values, "callbacks").items()},
            stages={name: self._stage(node, ("stages", name)) for name, node in stages.items()},
            directory=job.directory,
            invocation=record,
        )

    def _check_keys(self, node: Any, known: Any, key: Key) -> None:
        require(isinstance(node, Mapping), f"{self.where(key)} must be a mapping, with the keys {', '.join(known)}.")
        for name, value in node.items():
            if name not in known:
                self.require_used((*key, name), value, dotted(key) or "a run", known, kept=not key)

    def _named(self, values: Mapping[str, Any], name: str) -> dict[str, Any]:
        node = values.get(name) or {}
        hint = f" To choose options in an experiment, put `- override /{name}: [...]` in its defaults." * (
            name != "stages"
        )
        require(isinstance(node, Mapping), f"{self.where((name,))} must be a mapping of named entries.{hint}")
        return {str(key): each for key, each in node.items() if each is not None}

    def _object(self, node: Any, key: Key) -> Any:
        self.find(node, key)
        return self.make(node, key)

    def _later(self, node: Any, key: Key) -> Any:
        """Something that the run makes when it is ready, under its seed."""
        return self._object(node, key) if self.dry else partial(self._object, node, key)

    def _callback(self, name: str, node: Any) -> Any:
        callback = self._object(node, ("callbacks", name))
        if isinstance(callback, Unbuilt) and inspect.isclass(callback.target):
            check_callback(name, callback.target)
        return callback

    def _parts(self, values: Mapping[str, Any], required: bool = False) -> dict[str, Any]:
        """The settings that a stage can have of its own."""
        parts: dict[str, Any] = {}
        if required or "data" in values:
            parts["data"] = self._later(values.get("data"), ("data",))
        if required or "task" in values:
            self.find(values.get("task"), ("task",))
            parts["task"] = self.make(values["task"], ("task",), callables=True)
        if required or "optimizer" in values:
            parts["optimizer"], parts["groups"] = self._optimizer(values.get("optimizer"), ("optimizer",))
        if values.get("scheduler") is not None:
            parts["scheduler"] = self._scheduler(values["scheduler"], ("scheduler",))
        return parts

    def _optimizer(self, node: Any, key: Key) -> tuple[Any, dict[str, Any]]:
        factory, rules = self.partial(node, key, ours=["groups"]), node.get("groups") or {}
        hint = "To choose a ready-made one, write optimizer/groups=no_decay."
        require(isinstance(rules, Mapping), f"{self.where((*key, 'groups'))} must be a mapping of named groups. {hint}")
        rules = dict(rules)
        for name, rule in rules.items():
            if isinstance(rule, Mapping) and rule.get("optimizer") is not None:
                rules[name] = {
                    **rule,
                    "optimizer": self.partial(rule["optimizer"], (*key, "groups", name, "optimizer")),
                }
        if self.dry:
            check_rules(factory, rules)
        return factory, rules

    def _scheduler(self, node: Any, key: Key) -> Any:
        target = self.find(node, key)
        takes_optimizer = "optimizer" in inspect.signature(target).parameters
        if not (takes_optimizer or (inspect.isclass(target) and issubclass(target, LRScheduler))):
            return self.make(node, key)
        return TorchSchedule(self.partial(node, key, ours=["step_on"]), node.get("step_on", "step"))

    def _stage(self, node: Any, key: Key) -> Stage:
        """A stage is merged over the run's config before interpolation, so that helper keys reach it."""
        self._check_keys(node, _OF_A_STAGE, key)
        require("duration" in node, f"{dotted((*key, 'duration'))} must be set.")
        tree = Tree(self.job.config, dict(self.job.origins)).copy()
        tree.merge(node, dotted(key))
        job = replace(self.job, config=tree.root, origins=tree.origins)
        parts = _Walk(job, dry=self.dry)._parts({name: each for name, each in job.values().items() if name in node})
        freeze = node.get("freeze") or ([] if "freeze" in node else None)
        return Stage(node["duration"], freeze=freeze, **parts)
