"""Everything that a run is made of, as ordinary objects."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import dtype, nn
from torch.optim import AdamW, Optimizer

from framework.checkpoint.keys import check_rules
from framework.core.catalog import Patterns
from framework.core.duration import Duration, Length
from framework.core.errors import require, require_choice, require_count, require_positive
from framework.core.loss import Task
from framework.core.objective import Objective
from framework.data import Data, FixedAccumulation
from framework.data.accumulation import Accumulation, AutoAccumulation
from framework.distributed.garbage import AutoGC, ManualGC
from framework.optim import AutoPrecision, ClipNorm, Precision, Schedule
from framework.optim.gradients import Gradients
from framework.optim.groups import Factory, Rules
from framework.parallel import DDP, Parallel
from framework.parallel.blocks import COMPILE_MODES
from framework.parallel.parallelize import Model
from framework.trackers import TensorBoard, Tracker

_RUN_UNITS = ("steps", "epochs", "tokens")
# The command line takes an option's name for these, so people try one here.
_OBJECTS = {
    "optimizer": "partial(torch.optim.AdamW, lr=1e-3)",
    "scheduler": "framework.Schedule(start, phases)",
    "precision": "framework.optim.BF16()",
    "accumulation": "framework.data.FixedAccumulation(4)",
    "clipping": "framework.optim.ClipNorm(1.0)",
    "gc": "framework.AutoGC()",
    "parallel": "framework.parallel.FSDP()",
    "trackers": "[framework.trackers.TensorBoard()]",
    "callbacks": "[framework.callbacks.EarlyStopping()]",
}


@dataclass
class Stage:
    """A part of a run. Whatever it leaves unset is the run's own."""

    duration: Length
    data: Data | Callable[[], Data] | None = None
    task: Task | None = None
    freeze: Patterns | None = None
    optimizer: Factory | None = None
    groups: Rules | None = None
    scheduler: Any = None


@dataclass
class Invocation:
    """What the command line knows about a run, and Python callers do not."""

    name: str = "run"
    config: str | None = None  # the text of config.yaml
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    digest: str = ""  # of the settings that bear on the result
    differences: Sequence[str] = ()  # from the config that the directory held, for showing
    material: Sequence[str] = ()  # the keys among those that bear on the result
    group: str | None = None  # the sweep
    rewind: int | None = None  # go on from this step's checkpoint, not the newest


@dataclass
class Settings:
    """`model` and `data` may be functions that make them. They are then made under the run's seed."""

    model: Model
    task: Task
    data: Data | Callable[[], Data]
    optimizer: Factory | Optimizer = field(default_factory=lambda: partial(AdamW))
    groups: Rules = field(default_factory=dict)
    scheduler: Any = field(default_factory=Schedule)
    precision: Precision = field(default_factory=AutoPrecision)
    accumulation: Accumulation = field(default_factory=FixedAccumulation)
    clipping: Callable[[Gradients], None] | None = field(default_factory=ClipNorm)
    gc: ManualGC | AutoGC = field(default_factory=ManualGC)
    parallel: Parallel = field(default_factory=DDP)
    trackers: Mapping[str, Tracker] | Sequence[Tracker] = field(default_factory=lambda: [TensorBoard()])
    callbacks: Mapping[str, Any] | Sequence[Any] = ()
    stages: Mapping[str, Stage] = field(default_factory=dict)
    step: Callable[[Any], None] | None = None
    predict: Task | None = None
    directory: str | Path | None = None
    seed: int = 0
    duration: Length = "1epoch"
    time_limit: Length | None = None
    device: str = "auto"
    threads: int | None = None
    compile: bool | str = False
    freeze: Patterns | None = None
    objective: Objective | str = field(default_factory=Objective)
    max_non_finite: int = 20
    bounds: Mapping[str, Sequence[float]] = field(default_factory=dict)
    log_every: Length | None = 50
    evaluate_every: Length | None = "10%"
    evaluate_batches: int | None = None
    checkpoint_every: Length | None = "10min"
    checkpoint_keep: int | None = 2
    checkpoint_use: Literal["best", "last"] = "best"
    checkpoint_trainable_only: bool = False
    source: str | Path | Sequence[str | Path] | None = None
    load_keys: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    load_missing: Patterns | None = None
    export_shard_gb: float = 5
    export_hook: Callable[[Any, Path], None] | None = None
    invocation: Invocation = field(default_factory=Invocation)

    def __post_init__(self) -> None:
        for key, example in _OBJECTS.items():
            value = getattr(self, key)
            plain = any(
                isinstance(each, str | float | int | dtype) for each in (value if type(value) is list else [value])
            )
            require(not plain, f"{key} takes an object, such as {example}, not {value!r}.")
        for stage in self.full_stages():
            _check_task(stage.task)
        require_count("seed", self.seed, 0)
        require(self.seed < 2**63, "seed must be below 2**63.")
        require_count("max_non_finite", self.max_non_finite)
        require_positive("export.shard_gb", self.export_shard_gb)
        require_choice("checkpoint.use", self.checkpoint_use, ["best", "last"])
        require_choice("compile", self.compile, COMPILE_MODES)
        known = str(self.device).partition(":")[0] in ("auto", "cpu", "cuda")
        require(known, f"device cannot be {self.device!r}. Choose from: auto, cpu, cuda.")
        for key in ("checkpoint.keep", "evaluate.batches", "threads"):
            if (count := getattr(self, key.replace(".", "_"))) is not None:
                require_count(key, count)
        Duration.parse(self.duration, "duration", _RUN_UNITS)
        for name, stage in self.stages.items():
            Duration.parse(stage.duration, f"stages.{name}.duration", _RUN_UNITS)
        for part in ("log", "evaluate", "checkpoint"):
            if (every := getattr(self, f"{part}_every")) is not None:
                Duration.parse(every, f"{part}.every")
        if self.time_limit is not None:
            Duration.parse(self.time_limit, "time_limit", ("seconds",))
        check_rules(self.load_keys)
        require(
            not (self.stages and isinstance(self.optimizer, Optimizer)),
            "Stages build their own optimizers. Give an optimizer class or partial, not a finished one.",
        )

    def check_layout(self, ranks: int) -> None:
        """Refuse the combinations that cannot work."""
        degrees = self.parallel.degrees(ranks)
        require(
            degrees["replicate"] == ranks or not isinstance(self.accumulation, AutoAccumulation),
            "accumulation=auto needs parallel=ddp: a rank that runs out of memory inside a collective cannot "
            "try again. Use accumulation=micro_batch.",
        )
        if degrees["pipeline"] > 1:
            require(
                all(hasattr(stage.task, "inputs") and hasattr(stage.task, "loss") for stage in self.full_stages()),
                "A pipeline needs a task in two parts, with inputs(batch) and loss(outputs, batch), such as "
                "framework.Supervised.",
            )
            require(not (self.predict or self.step), "A pipeline cannot run a predict or step function of your own.")

    def full_stages(self) -> list[Stage]:
        """The stages with everything filled in. A run without stages is one stage."""
        own = Stage(self.duration, self.data, self.task, self.freeze, self.optimizer, self.groups, self.scheduler)  # type: ignore[arg-type]
        given = [
            {key: value for key, value in vars(stage).items() if value is not None} for stage in self.stages.values()
        ]
        return [Stage(**(vars(own) | stage)) for stage in given] or [own]


def _check_task(task: Any) -> None:
    """A loss function in the task's place would fail deep inside torch. Its first parameter gives it away."""
    require(callable(task), "task must be callable: task(model, batch) -> Loss.")
    function = task.forward if isinstance(task, nn.Module) else task
    if inspect.isfunction(function) or inspect.ismethod(function):
        signature = inspect.signature(function)
        names = list(signature.parameters)
        require(
            names[:1] not in (["input"], ["output"], ["outputs"], ["logits"], ["pred"], ["preds"]),
            f"task is called with (model, batch), not ({', '.join(names[:2])}). A loss function goes in "
            "framework.Supervised, as its criterion.",
        )
        require(names[:1] != ["batch"], "task is called with (model, batch), in that order.")


def by_name(items: Mapping[str, Any] | Sequence[Any] | None) -> dict[str, Any]:
    if isinstance(items, Mapping):
        return {name: item for name, item in items.items() if item is not None}
    named: dict[str, Any] = {}
    for number, item in enumerate(items or ()):
        name = type(item).__name__
        named[f"{name}{number}" if name in named else name] = item
    return named
