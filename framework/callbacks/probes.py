"""Looking at one step's gradients, weights, updates and activations, without changing any."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor, nn

from framework.callbacks.summaries import Piece, Pieces, Summary
from framework.core.catalog import ParameterInfo
from framework.core.events import Event, GradientsUnscaled, StepDone
from framework.core.seeds import derive
from framework.core.tensors import local, map_tensors
from framework.engine.run import Run

Summaries = dict[tuple[str, str], Summary]  # by what was measured, and its layer or group


def counted(run: Run) -> Iterator[ParameterInfo]:
    """The trainable parameters whose local part is this rank's to count."""
    return (e for e in run.catalog if e.group and e.held and run.layout.owns(e.name, e.parameter))


def data_parallel(run: Run) -> bool:
    """Whether each rank runs whole layers on examples of its own."""
    return run.layout.data_ranks == run.world.size


def _new_pieces(event: Event, samples: int) -> Pieces:
    return Pieces(samples, derive(event.step, event.rank), event.run.world.device)


def _summarise(pieces: Pieces, run: Run) -> Summaries:
    """Each key ends in a depth, which puts the layers in the model's order whichever rank had them."""
    merged: dict[tuple[str, str], list[Piece]] = {}
    for (what, label, _), found in sorted(pieces.collect(run.world).items(), key=lambda item: item[0][2]):
        merged.setdefault((what, label), []).extend(found)
    return {key: Summary(found) for key, found in merged.items()}


def label_of(entry: ParameterInfo, by: str) -> str:
    return (entry.group or "frozen") if by == "group" else entry.layer or entry.name


class ParameterProbe:
    """Measures the `gradient` before clipping, the `weight` before the update, the `update` itself, and
    its `direction`, which is the update over its learning rate.
    """

    def __init__(self, by: str, samples: int):
        self.by, self.samples = by, samples
        self._pieces: Pieces | None = None
        self._before: dict[ParameterInfo, Tensor] = {}
        self._seen: set[ParameterInfo] = set()

    def before_update(self, event: GradientsUnscaled) -> None:
        """A step function may update several times. Each parameter's first gradient is the one measured."""
        if self._pieces is None:
            self._pieces = _new_pieces(event, self.samples)
            self._before = {entry: local(entry.parameter).detach().clone() for entry in counted(event.run)}
        for entry in self._before:
            if (gradient := entry.parameter.grad) is not None and entry not in self._seen:
                self._seen.add(entry)
                divisor = float(event.gradients.divisor_of(entry))
                self._pieces.add(self._key("gradient", entry), local(gradient), divisor=divisor)

    def _key(self, what: str, entry: ParameterInfo) -> tuple[str, str, int]:
        return what, label_of(entry, self.by), entry.depth

    def after_update(self, event: StepDone) -> Summaries:
        """On the leader. All ranks must call this together."""
        run, pieces = event.run, self._pieces
        assert pieces is not None
        rates = {group.name: rate for group, rate in zip(run.optimizers.groups, run.ledger.outcome.rates)}
        for entry, before in self._before.items():
            pieces.add(self._key("weight", entry), before)
            if event.applied:
                pieces.add(self._key("update", entry), local(entry.parameter), minus=before)
                if rate := rates[entry.group]:
                    pieces.add_again(self._key("direction", entry), rate)
        self.clear()
        return _summarise(pieces, run)

    def clear(self) -> None:
        self._pieces, self._before, self._seen = None, {}, set()


class ActivationProbe:
    """Measures the first floating-point output of each layer that has parameters."""

    def __init__(self, by: str, samples: int):
        self.by, self.samples = by, samples
        self._pieces: Pieces | None = None
        self._hooks: list[Any] = []

    def start(self, event: Event) -> None:
        """A microbatch is about to go through the model."""
        self.stop()
        if self._pieces is None or event.microbatch == 0:  # the step may be a second attempt
            self._pieces = _new_pieces(event, self.samples)
        for depth, (path, module) in enumerate(event.model.named_modules()):
            for name, _ in islice(module.named_parameters(path, recurse=False), 1):
                # The catalog knows a tied parameter by the first of its layers only.
                label = path if path and self.by == "layer" else label_of(event.catalog[name], self.by)
                hook = partial(self._see, self._pieces, ("activation", label, depth))
                self._hooks.append(module.register_forward_hook(hook))

    @staticmethod
    def _see(pieces: Pieces, key: tuple[str, str, int], module: nn.Module, inputs: Any, outputs: Any) -> None:
        found: list[Any] = []
        map_tensors(outputs, found.append)
        output = next((each for each in found if isinstance(each, Tensor) and each.is_floating_point()), None)
        if output is not None:
            pieces.add(key, output)

    def stop(self) -> None:
        """Before backward, in which checkpointed layers run again."""
        while self._hooks:
            self._hooks.pop().remove()

    def finish(self, event: StepDone) -> Summaries:
        """On the leader. All ranks must call this together."""
        pieces, self._pieces = self._pieces or _new_pieces(event, self.samples), None
        return _summarise(pieces, event.run)
