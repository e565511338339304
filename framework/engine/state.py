"""What a checkpoint holds, and putting it back."""

from dataclasses import asdict
from typing import Any

from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.staging import State
from framework.checkpoint.weights import ModelState
from framework.core.errors import require
from framework.engine.ledger import Outcome
from framework.engine.run import Run

_COPIED = ("latest", "best", "logged_at", "evaluated_at", "kept", "followed")


def _identity(run: Run) -> dict[str, Any]:
    """What decides the order of the data."""
    return {
        "seed": run.settings.seed,
        "data.shuffle": run.data.shuffle,
        "data.group_by_length": run.data.group_by_length,
    }


def _purpose(run: Run) -> str:
    """A stop holds only for the run as it was. Asked for more, the run goes on."""
    return run.settings.invocation.digest or str([stage.duration for stage in run.stages])


def _omitted(run: Run) -> list[str]:
    """With checkpoint.trainable_only, the parameters that no stage changes."""
    if not run.settings.checkpoint_trainable_only:
        return []
    frozen = set.intersection(*(set(run.catalog.select(stage.freeze)) for stage in run.stages))
    return [entry.name for entry in run.catalog if entry in frozen or entry.name not in run.trainable]


def capture(run: Run) -> State:
    """All steps must be settled."""
    model, omitted, callbacks = ModelState(run.model), _omitted(run), run.listeners.callbacks
    left_out = set(omitted)
    named = {
        "model": {
            name: tensor for name, tensor in model.tensors.items() if not tensor.is_meta and name not in left_out
        },
        "optimizer": run.optimizers.by_parameter(),
    }
    named |= {
        f"callback-{name}": each.parameter_state()
        for name, each in callbacks.items()
        if hasattr(each, "parameter_state")
    }
    averaged = (f"callback-{name}" for name, each in callbacks.items() if getattr(each, "averages_weights", False))
    shared = {
        **{name: getattr(run, name) for name in _COPIED},
        "progress": asdict(run.progress),
        "identity": _identity(run),
        "stopped": run.stopped and (run.stopped, _purpose(run)),
        "rows": run.logbook.rows,
        "non_finite": run.ledger.non_finite,
        "outcome": asdict(run.ledger.outcome),
        "rates": run.rates.state_dict(),
        "live": run.live.state_dict(),
        "loss_scale": run.loss_scale and run.loss_scale.state_dict(),
        "groups": run.optimizers.learned_settings(),
        "aliases": model.aliases,
        "extra": model.extra,
        "averaged": next(averaged, None),
        "omitted": omitted,
        "had_source": run.settings.source is not None,
        **({"characters": run.characters} if run.characters else {}),
    }
    own = {
        "feed": run.feed.state_dict(),
        "totals": run.ledger.totals.state_dict(),
        "callbacks": {name: each.state_dict() for name, each in callbacks.items() if hasattr(each, "state_dict")},
    }
    return State(named, shared, own)  # type: ignore[arg-type]


def _check_moments(run: Run) -> None:
    """The fused kernels of these optimizers would write past the end of a moment that is too small."""
    for group in (each for each in run.optimizers.groups if type(each.optimizer) in (Adam, AdamW, SGD)):
        for entry in group.entries:
            for slot, value in group.optimizer.state.get(entry.parameter, {}).items():
                if value is not None and value.shape != (() if slot == "step" else entry.parameter.shape):
                    raise ValueError(f"the optimizer's {slot} does not fit {entry.name}")


def restore_learning(run: Run, saved: Checkpoint) -> None:
    """The weights and what was learnt alongside them. A roll-back needs no more."""
    shared = saved.shared()
    ModelState(run.model).load(saved.weights(averaged=False), str(saved.path), shared["omitted"], shared["extra"])
    held: dict[str, Tensor] = {entry.name: entry.parameter for entry in run.catalog if entry.held}
    with saved.well_formed():
        run.optimizers.load_by_parameter(saved.named("optimizer", held))
        _check_moments(run)
        run.optimizers.load_learned_settings(shared["groups"])
    for name, callback in run.listeners.callbacks.items():
        if hasattr(callback, "load_parameter_state"):
            callback.load_parameter_state(saved.named(f"callback-{name}", held))


def _restore_counters(run: Run, shared: dict[str, Any]) -> None:
    for name, value in shared["progress"].items():
        setattr(run.progress, name, value)
    for name in _COPIED:
        setattr(run, name, shared[name])
    if run.best and (run.best["metric"], run.best["direction"]) != (run.objective.metric, run.objective.direction):
        run.best = None
    if shared["stopped"] and shared["stopped"][1] == _purpose(run):
        run.stopped = shared["stopped"][0]
    run.logbook.rows, run.ledger.non_finite = shared["rows"], shared["non_finite"]
    run.ledger.outcome = Outcome(**shared["outcome"])
    if run.loss_scale and shared["loss_scale"]:
        run.loss_scale.load_state_dict(shared["loss_scale"])


def restore(run: Run, saved: Checkpoint) -> None:
    shared, world = saved.shared(), run.world
    for key, value in _identity(run).items():
        before = shared["identity"].get(key)
        require(before == value, f"{key} was {before} and cannot become {value} within a run.")
    restore_learning(run, saved)
    own = saved.own(world.rank if world.rank < saved.ranks else 0)
    with saved.well_formed():
        _restore_counters(run, shared)
        run.feed.load_state_dict(own["feed"])
        for rank in range(world.rank, saved.ranks, world.size):
            run.ledger.totals.absorb(saved.own(rank)["totals"])
    for name, state in own["callbacks"].items():
        if name in run.listeners.callbacks:
            run.listeners.callbacks[name].load_state_dict(state)
    with saved.well_formed():
        run.live.load_state_dict(shared["live"])
        run.rates.load_state_dict(shared["rates"])
    timeline = run.timeline
    overshoot = (
        timeline.total.counter != "tokens"
        and timeline.position(timeline.total.counter) >= timeline.end + run.rates.pace
    )
    require(
        not overshoot, f"duration={run.stage.duration} ends before step {run.progress.step}, where the run already is."
    )
