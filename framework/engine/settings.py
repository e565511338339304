"""Everything that a run is made of: the arguments of `Runner`, which are also the keys of the config.

To add a setting, add a field to `Settings` and explain it under `Args`. `declarations.py` lists what a field can say.

`--help` and the report read these declarations, and must not load torch. So whatever needs torch is imported only
when it is used, and its types are quoted. The other types stay unquoted, because a config is checked against them.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from framework.core.directives import check_bounds
from framework.core.errors import require, require_choice, require_count, require_positive
from framework.core.loss import Task
from framework.core.objective import Objective
from framework.core.timeline import Duration, Length
from framework.engine.declarations import (
    NEUTRAL,
    REFUSED,
    Build,
    Check,
    check_fields,
    optional,
    setting,
    settings_class,
)

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from framework.checkpoint.keys import Rule
    from framework.core.catalog import Patterns
    from framework.data import Data
    from framework.data.batch_split import Accumulation
    from framework.distributed.memory import AutoGC, ManualGC
    from framework.engine.events import Callback
    from framework.engine.train_step import StepFunction
    from framework.optim import Precision
    from framework.optim.gradients import Clipping
    from framework.optim.groups import Factory, Rules
    from framework.optim.learning_rates import Scheduler
    from framework.parallel import Parallel
    from framework.parallel.parallelize import Model
    from framework.trackers import Tracker

_WHICH_EXAMPLES = ("train", "val", "limit", "shuffle", "group_by_length")  # the keys of `data` that decide this
_HOW_LOADED = ("workers", "balance", "eval_batch_size")
_Item = TypeVar("_Item")


class Predict(Protocol):
    """Computes what `mode=predict` writes for a batch. Any function that is called like this will do."""

    # Both arguments are `Any`, so that a function may declare its own classes of model and batch.
    def __call__(self, model: Any, batch: Any, /) -> object:
        """Return a tensor, array or list, or a tuple or mapping of those, with a row for each example."""


class ExportHook(Protocol):
    """Adds files, such as a tokenizer, to the exported weights. Any function that is called like this will do."""

    def __call__(self, model: Any, folder: Path, /) -> object:
        """Called on one rank, once the weights are in `folder`. Read values from there: the model may be sharded."""


def _new(path: str) -> Callable[[], Any]:
    """A default factory that imports its class only when it is called."""
    return lambda: pkgutil.resolve_name(path)()


def _an_object(example: str) -> Check:
    """A check that refuses `precision="bf16"` and the like, which people try because the command line takes it."""

    def check(key: str, value: object) -> None:
        from torch import dtype

        items = value if type(value) is list else [value]
        plain = any(isinstance(item, str | float | int | dtype) for item in items)
        argument = "trackers" if key == "tracker" else key  # The message is for Python, so it uses that name.
        require(not plain, f"{argument} takes an object, such as {example}, not {value!r}.")

    return check


def _check_task(key: str, task: object) -> None:
    """A loss function in the task's place would fail deep inside torch. Its first parameter gives it away."""
    from torch import nn

    require(callable(task), f"{key} must be callable: task(model, batch) -> Loss.")
    function = task.forward if isinstance(task, nn.Module) else task
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return
    names = list(inspect.signature(function).parameters)
    first = names[0] if names else None
    require(
        first not in ("input", "output", "outputs", "logits", "pred", "preds"),
        f"{key} is called with (model, batch), not ({', '.join(names[:2])}). A loss function goes in "
        "framework.Supervised, as its criterion.",
    )
    require(first != "batch", f"{key} is called with (model, batch), in that order.")


def _check_stages(key: str, stages: Mapping[str, "Stage"]) -> None:
    for name, stage in stages.items():
        _check_duration(f"{key}.{name}.duration", stage.duration)


def check_seed(key: str, seed: Any) -> None:
    """Refuse a seed that torch's generators cannot take."""
    require_count(key, seed, 0)
    require(seed < 2**63, f"{key} must be below 2**63.")


def _check_duration(key: str, duration: Length) -> None:
    Duration.parse(duration, key, ("steps", "epochs", "tokens"))


def _check_clock_time(key: str, duration: Length) -> None:
    Duration.parse(duration, key, ("seconds",))


def _check_interval(key: str, interval: Length | None) -> None:
    if interval is not None:
        Duration.parse(interval, key)


def _check_device(key: str, device: object) -> None:
    kind = str(device).partition(":")[0]
    require(kind in ("auto", "cpu", "cuda"), f"{key} cannot be {device!r}. Choose from: auto, cpu, cuda.")


def _check_compile(key: str, mode: object) -> None:
    from framework.parallel.parallelize import COMPILE_MODES

    require_choice(key, mode, COMPILE_MODES)


def _check_load_keys(key: str, rules: Mapping[str, "Rule | None"]) -> None:
    from framework.checkpoint.keys import check_rules

    check_rules(rules)


@dataclass
class Stage:
    """A part of a run with settings of its own. Whatever it leaves as None is the run's.

    Args:
        duration: The length of the stage, in steps, epochs or tokens: `200`, `"1.5epochs"` or `"2e6tokens"`.
        data: The stage's `Data`, or a function that makes it.
        task: The stage's function from `(model, batch)` to a loss.
        freeze: Patterns of the parameters that do not train in this stage. Give `[]` to train all of them.
        optimizer: An optimizer class, or a `partial` of one. A parameter keeps its optimizer state from the
            stage before, as long as the class stays the same.
        groups: The stage's parameter groups, as for `Runner`.
        scheduler: The stage's schedule, as for `Runner`. Each stage starts its schedule afresh.

    Example:
        stages={"head": Stage("1epoch", freeze="!head"), "all": Stage("3epochs")}
    """

    duration: Length
    data: "Data | Callable[[], Data] | None" = None
    task: Task | None = None
    freeze: "Patterns | None" = None
    optimizer: "Factory | None" = None
    groups: "Rules | None" = None
    scheduler: "Scheduler | None" = None


@dataclass
class Invocation:
    """What the command line knows about a run, and a caller from Python does not."""

    name: str = "run"  # the experiment, which names the folder under outputs/
    config: str | None = None  # the text of config.yaml
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)  # the config, flat and resolved, for trackers
    digest: str = ""  # a hash of the settings that bear on the result
    differences: Sequence[str] = ()  # a line for each change from the config that the directory held
    material: Sequence[str] = ()  # the changed keys that bear on the result
    group: str | None = None  # the name of the sweep that the run belongs to
    rewind: int | None = None  # the step whose checkpoint to continue from, in place of the newest


@settings_class
class Settings:
    """The arguments of `Runner`.

    A length or an interval is a number of steps, or text such as `"1.5epochs"` or `"2e9tokens"`. An interval may also
    be a share of the run (`"5%"`), clock time (`"30min"`), or None for only the last step.

    Args:
        model: A `torch.nn.Module`, or a function that makes one. Only a function runs under `seed`, and so gives
            the same initial weights each time.
        task: A function from `(model, batch)` to a `Loss` or a mean loss, such as `framework.Supervised(criterion)`.
        data: A `framework.Data` with the datasets and the global batch size, or a function that makes it under `seed`.
        optimizer: An optimizer class, or a `partial` of one; by default AdamW. A finished optimizer works only
            without groups, stages or sharding.
        groups: Parameter groups by name, such as `{"head": {"lr": 1e-2}, "no_decay": framework.optim.NO_DECAY}`.
        scheduler: A `framework.Schedule`, or a `partial` of a torch scheduler, which
            `framework.optim.TorchSchedule` can step by epoch. By default the learning rate is constant.
        precision: `FP32()`, `FP64()`, `BF16()` or `FP16()` from `framework.optim`. The default, `AutoPrecision()`,
            is mixed precision on a GPU and fp32 on a CPU.
        accumulation: How each rank divides its share of the batch into microbatches: `FixedAccumulation(steps)`,
            `MicroBatchAccumulation(size)` or `AutoAccumulation()` from `framework.data`. By default there is one.
        clipping: `ClipNorm()`, `ClipPerGroup()` or `ClipValue()` from `framework.optim`, or None. By default the
            norm of all gradients together is limited to 1.
        gc: When garbage is collected: at the same steps on all ranks with `framework.ManualGC()`, the default, or
            when Python decides with `framework.AutoGC()`.
        parallel: How the ranks share the model: `DDP()`, the default, or another class from `framework.parallel`.
        trackers: Where metrics go besides metrics.jsonl, as a list or a mapping by name of objects such as those in
            `framework.trackers`. By default they go to TensorBoard.
        callbacks: Objects with `on_EVENT` methods, such as those in `framework.callbacks`, as a list or a mapping by
            name. `framework.Callback` lists the methods.
        stages: A mapping of names to `framework.Stage`, for a run in parts. Their durations replace `duration`.
        step: A function `step(update)` for methods that make several updates from one batch. Each call of
            `update(task, only=patterns, name=name)` makes one.
        predict: A function from `(model, batch)` to what `write_predictions` writes; by default the model's outputs.
        directory: Where the run is written, and continued if it is there already; by default a new folder under
            outputs/run/.
        seed: Decides the order of the data and all draws from the global random generators.
        duration: The length of the run, in steps, epochs or tokens.
        time_limit: Clock time such as `"2h"`, counted from each start, after which the run saves and is interrupted.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`, or `"auto"` for a GPU if there is one.
        threads: The number of torch's threads in each rank. By default the ranks share the cores, and a continued
            run keeps its number.
        compile: True, or a mode of `torch.compile` such as `"max-autotune"`, to compile the model or its blocks.
        freeze: Patterns of the names of parameters or modules that do not train, such as `"encoder.*"` or `"!head"`.
        objective: The metric that decides which checkpoint is best: its name, or a
            `framework.Objective(metric, direction)`. By default it is `val/loss`.
        max_non_finite: The run fails after so many steps in a row with a non-finite gradient.
        bounds: Limits for the hyperparameters that can change during the run, such as `{"lr_scale": [0.1, 2]}`.
        log_every: The interval between rows of training metrics.
        evaluate_every: The interval between validations.
        evaluate_batches: Use only the first so many batches of each validation and test set.
        checkpoint_every: The interval between checkpoints. A run also saves at each new best and when interrupted.
        checkpoint_keep: How many of the latest checkpoints to keep, besides the best. None keeps all.
        checkpoint_use: Which checkpoint is scored on the test set, and is loaded when this run is a `source`.
        checkpoint_trainable_only: Leave frozen parameters out of checkpoints.
        source: Weights to start from: a run, a checkpoint, a safetensors file or folder, or a model on the Hugging
            Face hub. Those in a list are loaded in turn.
        load_keys: Named rules that map the tensors of `source` onto the model's, such as
            `{"old": {"prefix": "model."}}`.
        load_missing: Patterns of the model's tensors that `source` may lack.
        export_shard_gb: The size in gigabytes above which weights/ is divided into several files.
        export_hook: A function of `(model, folder)` that adds files to weights/.
        invocation: What the command line knows about the run. Leave it out in Python.
    """

    model: "Model" = setting(build=Build.DEFERRED, on_resume=REFUSED)
    task: Task = setting(build=Build.FUNCTION, subkeys={"_target_": REFUSED})
    data: "Data | Callable[[], Data]" = setting(
        build=Build.DEFERRED,
        config_group=True,
        subkeys=dict.fromkeys(_WHICH_EXAMPLES, REFUSED) | dict.fromkeys(_HOW_LOADED, NEUTRAL),
    )
    optimizer: "Factory | Optimizer" = setting(
        default_factory=lambda: partial(pkgutil.resolve_name("torch.optim:AdamW")),
        build=Build.OPTIMIZER,
        config_group=True,
        check=_an_object("partial(torch.optim.AdamW, lr=1e-3)"),
        subkeys={"_target_": REFUSED},
    )
    groups: "Rules" = setting(
        default_factory=dict, key="optimizer.groups", build=Build.PARAMETER_GROUPS, config_group=True
    )
    scheduler: "Scheduler" = setting(
        default_factory=_new("framework.optim:Schedule"),
        build=Build.SCHEDULER,
        config_group=True,
        check=_an_object("framework.Schedule(start, phases)"),
    )
    precision: "Precision" = setting(
        default_factory=_new("framework.optim:AutoPrecision"),
        build=Build.OBJECT,
        config_group=True,
        check=_an_object("framework.optim.BF16()"),
    )
    accumulation: "Accumulation" = setting(
        default_factory=_new("framework.data:FixedAccumulation"),
        build=Build.OBJECT,
        config_group=True,
        check=_an_object("framework.data.FixedAccumulation(4)"),
        on_resume=NEUTRAL,
    )
    clipping: "Clipping | None" = setting(
        default_factory=_new("framework.optim:ClipNorm"),
        build=Build.FUNCTION,
        config_group=True,
        check=_an_object("framework.optim.ClipNorm(1.0)"),
    )
    gc: "ManualGC | AutoGC" = setting(
        default_factory=_new("framework:ManualGC"),
        build=Build.OBJECT,
        config_group=True,
        check=_an_object("framework.AutoGC()"),
        on_resume=NEUTRAL,
    )
    parallel: "Parallel" = setting(
        default_factory=_new("framework.parallel:DDP"),
        build=Build.OBJECT,
        config_group=True,
        check=_an_object("framework.parallel.FSDP()"),
        on_resume=NEUTRAL,
    )
    trackers: "Mapping[str, Tracker] | Sequence[Tracker]" = setting(
        default_factory=lambda: [_new("framework.trackers:TensorBoard")()],
        key="tracker",
        build=Build.NAMED_OBJECTS,
        config_group=True,
        check=_an_object("[framework.trackers.TensorBoard()]"),
        on_resume=NEUTRAL,
    )
    callbacks: "Mapping[str, Callback | object] | Sequence[Callback | object]" = setting(
        default=(),
        build=Build.NAMED_OBJECTS,
        config_group=True,
        check=_an_object("[framework.callbacks.EarlyStopping()]"),
    )
    stages: Mapping[str, Stage] = setting(
        default_factory=dict,
        build=Build.STAGES,
        check=_check_stages,
        subkeys={f"*.data.{key}": REFUSED for key in _WHICH_EXAMPLES},
    )
    step: "StepFunction | None" = setting(default=None, build=Build.FUNCTION)
    predict: Predict | None = setting(default=None, build=Build.FUNCTION)
    directory: str | Path | None = setting(default=None, in_config=False)
    seed: int = setting(default=0, check=check_seed, on_resume=REFUSED)
    duration: Length = setting(default="1epoch", check=_check_duration)
    time_limit: Length | None = setting(default=None, check=optional(_check_clock_time), on_resume=NEUTRAL)
    device: str = setting(default="auto", check=_check_device, on_resume=NEUTRAL)
    threads: int | None = setting(default=None, check=optional(require_count), on_resume=NEUTRAL)
    compile: bool | str = setting(default=False, check=_check_compile, on_resume=NEUTRAL)
    freeze: "Patterns | None" = None
    objective: Objective | str = setting(default_factory=Objective, build=Build.FIELDS)
    max_non_finite: int = setting(default=20, check=require_count)
    bounds: Mapping[str, Sequence[float]] = setting(default_factory=dict, check=check_bounds, on_resume=NEUTRAL)
    log_every: Length | None = setting(default=50, key="log.every", check=_check_interval, on_resume=NEUTRAL)
    evaluate_every: Length | None = setting(
        default="10%", key="evaluate.every", check=_check_interval, on_resume=NEUTRAL
    )
    evaluate_batches: int | None = setting(default=None, key="evaluate.batches", check=optional(require_count))
    checkpoint_every: Length | None = setting(
        default="10min", key="checkpoint.every", check=_check_interval, on_resume=NEUTRAL
    )
    checkpoint_keep: int | None = setting(
        default=2, key="checkpoint.keep", check=optional(require_count), on_resume=NEUTRAL
    )
    checkpoint_use: Literal["best", "last"] = setting(
        default="best", key="checkpoint.use", check=partial(require_choice, choices=("best", "last"))
    )
    checkpoint_trainable_only: bool = setting(default=False, key="checkpoint.trainable_only")
    source: str | Path | Sequence[str | Path] | None = setting(default=None, on_resume=REFUSED)
    load_keys: "Mapping[str, Rule | None]" = setting(
        default_factory=dict, key="load.keys", check=_check_load_keys, on_resume=REFUSED
    )
    load_missing: "Patterns | None" = setting(default=None, key="load.missing", on_resume=REFUSED)
    export_shard_gb: float = setting(default=5, key="export.shard_gb", check=require_positive)
    export_hook: ExportHook | None = setting(default=None, key="export.hook", build=Build.FUNCTION)
    invocation: Invocation = setting(default_factory=Invocation, in_config=False)

    def __post_init__(self) -> None:
        from torch.optim import Optimizer

        check_fields(self)
        # The run's own task is checked only if some stage uses it.
        for stage in self.full_stages():
            _check_task("task", stage.task)
        require(
            not (self.stages and isinstance(self.optimizer, Optimizer)),
            "Stages build their own optimizers. Give an optimizer class or partial, not a finished one.",
        )

    def check_layout(self, ranks: int) -> None:
        """Refuse the settings that cannot work together on so many ranks."""
        from framework.data import AutoAccumulation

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
        """New copies of the stages, with the run's settings in place of None. A run without stages is one stage."""
        of_the_run = {each.name: getattr(self, each.name) for each in fields(Stage)}
        filled = []
        for stage in self.stages.values():
            own = {name: value for name, value in vars(stage).items() if value is not None}
            filled.append(Stage(**(of_the_run | own)))
        return filled or [Stage(**of_the_run)]


def by_name(items: Mapping[str, _Item] | Sequence[_Item] | None) -> dict[str, _Item]:
    """Trackers or callbacks as a mapping. One in a list is named for its class, and its index if that name is taken."""
    if isinstance(items, Mapping):
        return {name: item for name, item in items.items() if item is not None}
    named: dict[str, _Item] = {}
    for index, item in enumerate(items or ()):
        name = type(item).__name__
        named[f"{name}{index}" if name in named else name] = item
    return named
