"""Saving and restoring a run, which to a checkpoint is a mapping of named parts that have a state dict."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import CheckpointStore, State
from framework.core.catalog import Catalog
from framework.metrics.totals import Totals


class Stateful(Protocol):
    """A part of a checkpoint. Its state is the same on all ranks, except under two keys:

    - `per_rank` holds what each rank has for itself. A rank that the checkpoint lacks gets rank 0's.
    - `by_parameter` holds tensors by parameter name. They may be sharded, and load into any layout.

    A part that was added after a checkpoint was saved gets none of its keys from it.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


Parts = Mapping[str, Stateful | None]  # None stands for a part that this run does not have.

# A part's state is stored under the part's name. The format makes two kinds of exception: parts that have another
# name in the files, and keys that lie elsewhere in the shared state.
_STORED_NAMES = {"counters": "totals", "loader": "feed", "learning_rates": "rates", "hyperparameters": "live"}
_SHARED_PATHS = {
    "identity": {"had_source": "had_source", "characters": "characters"},
    "model": {"aliases": "aliases", "extra": "extra", "omitted": "omitted", "averaged": "averaged"},
    "optimizer": {"groups": "groups"},
    "counters": {
        **{key: f"progress.{key}" for key in ("step", "updates", "skipped", "examples", "tokens")},
        **{key: f"outcome.{key}" for key in ("reason", "grad_norm", "weight", "total")},
        "non_finite": "non_finite",
    },
    "loader": {"epoch": "progress.epoch", "cursor": "progress.cursor"},
    "stages": {"number": "progress.stage", "start": "progress.stage_start"},
    "learning_rates": {"last": "outcome.rates"},
    "logger": {"latest": "latest", "logged_at": "logged_at", "rows": "rows"},
    "evaluator": {"best": "best", "evaluated_at": "evaluated_at"},
    "directives": {"stopped": "stopped"},
    "requests": {"applied": "followed"},
    "checkpointer": {"step": "progress.step", "pins": "kept", "roll_back": "roll_back"},
}


class Checkpointer:
    """Saves and restores parts, and owns the pins that keep checkpoints from being pruned.

    Attributes:
        saved_step: The step of the checkpoint that was last saved or resumed from. It is 0 in a new run.
        roll_back_after: The step that the run rolled back to right after that checkpoint, or None. The checkpoint has
            the weights that were scored, so a resume must repeat the roll-back.
    """

    def __init__(self, store: CheckpointStore, catalog: Catalog):
        self.saved_step = 0
        self.roll_back_after: int | None = None
        self._store = store
        self._catalog = catalog
        self._pins: dict[str, int] = {}  # for each callback, the step that it holds on to

    def pin(self, step: int, callbacks: Iterable[str]) -> None:
        """Have these callbacks hold on to this step's checkpoint, in place of any other."""
        self._pins |= dict.fromkeys(callbacks, step)

    def save(self, step: int, parts: Parts, *, best_step: int | None, roll_back: int | None) -> None:
        """Copy the parts' state, and write it while training goes on. This is collective."""
        self.saved_step = step
        self.roll_back_after = roll_back
        pins = sorted(self._pins.values())
        trained = [entry.name for entry in self._catalog if entry.group]
        if roll_back is not None:
            pins.append(roll_back)
            trained = []  # No run goes on from these weights, so they need not be finite.
        self._store.save(step, _pack(parts), pins=pins, best_step=best_step, must_be_finite=trained)

    def restore(self, checkpoint: Checkpoint, parts: Parts) -> None:
        """Load these parts from a checkpoint, in order."""
        rank = self._store.world.rank
        shared = checkpoint.shared()
        own = checkpoint.own(rank if rank < checkpoint.ranks else 0)
        for name, part in parts.items():
            if part is None:
                continue
            with checkpoint.well_formed():
                state = self._unpack(name, checkpoint, shared, own)
            if state is not None:
                # An error here is blamed on the checkpoint, unless it comes from the user's own code.
                with nullcontext() if name.startswith(("model", "callback")) else checkpoint.well_formed():
                    part.load_state_dict(state)

    def _unpack(
        self, name: str, checkpoint: Checkpoint, shared: dict[str, Any], own: dict[str, Any]
    ) -> dict[str, Any] | None:
        """One part's state, or None if the run did not have that part when it was saved."""
        stored_name = _STORED_NAMES.get(name, name)
        if shared.get(stored_name, {}) is None:
            return None
        state = dict(shared.get(stored_name, {}))
        for key, path in _SHARED_PATHS.get(name, {}).items():
            section, _, leaf = path.rpartition(".")
            container = shared[section] if section else shared
            if leaf in container:
                state[key] = container[leaf]

        world = self._store.world
        if name == "counters":  # Its totals are sums, so each saved rank's must go to exactly one of today's ranks.
            totals = Totals()
            for rank in range(world.rank, checkpoint.ranks, world.size):
                totals.absorb(checkpoint.own(rank)[stored_name])
            state["per_rank"] = totals.state_dict()
        elif stored_name in own:
            state["per_rank"] = own[stored_name]

        if name == "model":  # Its tensors are read one at a time, straight into place.
            return state | {"by_parameter": checkpoint.weights(averaged=False), "origin": str(checkpoint.path)}
        parameters = {entry.name: entry.parameter for entry in self._catalog if entry.held}
        return state | {"by_parameter": checkpoint.named(stored_name, parameters)}

    def state_dict(self) -> dict[str, Any]:
        roll_back = {} if self.roll_back_after is None else {"roll_back": self.roll_back_after}
        return {"pins": self._pins, "step": self.saved_step, **roll_back}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pins = state["pins"]
        self.roll_back_after = state.get("roll_back")
        self.saved_step = state["step"]


def _pack(parts: Parts) -> State:
    """Arrange the parts' state dicts as a checkpoint stores them."""
    packed = State(named={}, shared={}, own={})
    for name, part in parts.items():
        stored_name = _STORED_NAMES.get(name, name)
        if part is None:
            packed.shared[stored_name] = None
            continue
        for key, value in part.state_dict().items():
            if key == "by_parameter":
                packed.named[stored_name] = value
            elif key == "per_rank":
                packed.own[stored_name] = value
            else:
                path = _SHARED_PATHS.get(name, {}).get(key, f"{stored_name}.{key}")
                section, dot, leaf = path.partition(".")
                if dot:
                    packed.shared.setdefault(section, {})[leaf] = value
                else:
                    packed.shared[path] = value
    return packed
