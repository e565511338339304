"""What a callback can ask for, by returning it from a handler. It takes effect on all ranks at the same step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from framework.core.errors import require, require_choice

# The live hyperparameters that `Set` can change, with their default bounds.
_BELOW_1 = 1 - 1e-9
GROUP_BOUNDS = {
    "lr_scale": (0.0, 100.0),
    "weight_decay": (0.0, 10.0),
    "beta1": (0.0, _BELOW_1),
    "beta2": (0.0, _BELOW_1),
    "eps": (1e-30, 1.0),
    "momentum": (0.0, _BELOW_1),
    "clip_norm": (1e-12, 1e12),
    "dropout": (0.0, 0.95),
}
BOUNDS = {**GROUP_BOUNDS, "accumulation": (1, 2**16), "batch_size": (1, 2**24)}
RUN_KEYS = ("accumulation", "batch_size", "duration")  # These belong to no group, and change only between steps.


@dataclass(frozen=True)
class Directive:
    """The base of all directives. Each has a `reason`, which goes to run.log."""


@dataclass(frozen=True)
class Skip(Directive):
    """Do not apply this update, and let the schedule wait. Return it no later than `on_update_starting`.

    Args:
        reason: Why, for run.log and for `StepDone.reason`.
    """

    reason: str


@dataclass(frozen=True)
class HoldSchedule(Directive):
    """Apply this update without advancing the schedule. Return it no later than `on_update_starting`.

    Args:
        reason: Why, for run.log.
    """

    reason: str


@dataclass(frozen=True)
class OverrideClipping(Directive):
    """Clip this one update differently. Return it no later than `on_gradients_unscaled`.

    Args:
        max_norm: The global norm to clip to, or None for no clipping.
        reason: Why, for run.log.
    """

    max_norm: float | None
    reason: str


@dataclass(frozen=True)
class DropGradients(Directive):
    """Leave some parameters out of this update. Return it no later than `on_update_starting`.

    Args:
        patterns: Shell-style patterns of parameter or module names, such as `head` or `blocks.*.bias`.
        reason: Why, for run.log.
    """

    patterns: str | Sequence[str]
    reason: str


@dataclass(frozen=True)
class Set(Directive):
    """Change a live hyperparameter from now on. The change survives a resume.

    Args:
        key: `lr_scale`, `weight_decay`, `betas`, `beta1`, `beta2`, `eps`, `momentum`, `clip_norm` or `dropout`, for
            all parameter groups or as `GROUP.KEY` for one; or `accumulation`, `batch_size` or `duration`.
        value: A number within the key's bounds, two for `betas`, or a length such as `3epochs` for `duration`.
        reason: Why, for run.log.
    """

    key: str
    value: float | Sequence[float] | str
    reason: str


@dataclass(frozen=True)
class Stop(Directive):
    """Make this step the run's last. The run evaluates, saves, exports and ends with the status `stopped`.

    Args:
        reason: Why, for run.log and result.json.
    """

    reason: str


@dataclass(frozen=True)
class Evaluate(Directive):
    """Score the validation set after this step. From `on_run_start`, that is before any training.

    Args:
        reason: Why, for run.log.
    """

    reason: str


@dataclass(frozen=True)
class Save(Directive):
    """Save a checkpoint after this step.

    Args:
        reason: Why, for run.log.
        keep: Whether to pin the checkpoint, so that it stays until this callback pins another.
    """

    reason: str
    keep: bool = False


@dataclass(frozen=True)
class RollBack(Directive):
    """Return the weights and the optimizer to a checkpoint.

    The step count, the schedule and the data go on, so the batches since that checkpoint are not seen again.

    Args:
        reason: Why, for run.log.
        step: The checkpoint's step. By default it is the newest when the directive is returned.
    """

    reason: str
    step: int | None = None


@dataclass(frozen=True)
class Actions:
    """What the loop is to do between two steps. `a | b` does what either asks."""

    log: bool = False
    evaluate: bool = False
    save: bool = False
    pin_for: tuple[str, ...] = ()  # the callbacks that pin this step's checkpoint
    roll_back: int | None = None  # the step of the checkpoint to return to

    def __or__(self, other: "Actions") -> "Actions":
        return Actions(
            log=self.log or other.log,
            evaluate=self.evaluate or other.evaluate,
            save=self.save or other.save,
            pin_for=self.pin_for + other.pin_for,
            roll_back=self.roll_back if other.roll_back is None else other.roll_back,
        )


def check_bounds(key: str, bounds: Mapping[str, Sequence[float]]) -> None:
    """Refuse a mapping that is not from names of live hyperparameters to `[lowest, highest]`."""
    require(isinstance(bounds, Mapping), f"{key} must be a mapping, such as {{lr_scale: [0.1, 2]}}.")
    for name, pair in bounds.items():
        require_choice(f"The key in {key}", name, BOUNDS)
        numbers = isinstance(pair, list | tuple) and all(isinstance(each, int | float) for each in pair)
        require(numbers and len(pair) == 2 and pair[0] <= pair[1], f"{key}.{name} must be [lowest, highest].")


def name_in(key: str) -> str:
    """The hyperparameter in a key: `lr_scale` in both `lr_scale` and `head.lr_scale`."""
    return key.rpartition(".")[2]
