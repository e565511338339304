"""What a task is, and what it returns: a loss, and the metrics that go with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from torch import Tensor


class Task(Protocol):
    """Computes the loss of a model on a batch. Any function or object that is called like this is a task.

    The same task serves training and evaluation; `model.training` says which. It does not call `backward()`, and
    has no trainable parameters of its own.

    Example:
        def task(model, batch):
            inputs, targets = batch
            return Loss(F.cross_entropy(model(inputs), targets, reduction="sum"), weight=len(targets))
    """

    # Both arguments are `Any`, so that a task may declare its own classes of model and batch.
    def __call__(self, model: Any, batch: Any, /) -> Loss | Tensor:
        """Return a `Loss`, or a tensor that is a mean over the examples. The batch is already on the device."""


@runtime_checkable
class TwoPartTask(Task, Protocol):
    """A task whose work before and after the model can be called separately, as a pipeline needs.

    The first pipeline stage calls `inputs`, and the last calls `loss`. `mode=predict` also uses `inputs`.
    """

    def inputs(self, batch: Any, /) -> Any:
        """Return what the model is called with: a tensor, a tuple of arguments, or a mapping of keywords."""

    def loss(self, outputs: Any, batch: Any, /) -> Loss | Tensor:
        """Return what the whole task would, given the model's outputs for this batch."""


@dataclass(slots=True)
class Loss:
    """A loss as a sum, together with what it is a sum over.

    The gradient is that of the sum of all totals divided by the sum of all weights, over all microbatches and ranks.
    The update is therefore the same however the batch is divided, even if examples count unequally.

    Args:
        total: The summed loss, as a scalar tensor.
        weight: What `total` is a sum over, such as the number of examples or of labelled tokens.
        metrics: Further values to log, as `train/NAME`, `val/NAME` and `test/NAME`. Each is a number or a scalar
            tensor that is a sum over the same weight; a `Mean`, `Sum`, `Max` or `Min`; a torchmetrics object that the
            task has just updated; or a mapping of these, which is logged as `NAME/KEY`.

    Example:
        total = F.cross_entropy(logits, labels, reduction="sum")
        correct = (logits.argmax(1) == labels).sum()
        return Loss(total, weight=(labels != -100).sum(), metrics={"accuracy": correct})
    """

    total: Tensor
    weight: Tensor | float
    metrics: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Mean:
    """A metric with a weight of its own. It is logged as the sum of all totals divided by the sum of all weights.

    Args:
        total: The sum of the values in this batch.
        weight: How many values were summed.

    Example:
        metrics={"recall": Mean(true_positives.sum(), positives.sum())}
    """

    total: Tensor | float
    weight: Tensor | float


@dataclass(slots=True)
class Sum:
    """A metric that is added up over all batches and ranks since it was last logged, and is not divided.

    Args:
        value: A number, or a tensor whose elements are all added.
    """

    value: Tensor | float


@dataclass(slots=True)
class Max:
    """A metric that is logged as the largest value of all batches and ranks since it was last logged.

    Args:
        value: A number, or a tensor whose largest element counts.
    """

    value: Tensor | float


@dataclass(slots=True)
class Min:
    """A metric that is logged as the smallest value of all batches and ranks since it was last logged.

    Args:
        value: A number, or a tensor whose smallest element counts.
    """

    value: Tensor | float


@dataclass(frozen=True)
class Histogram:
    """A distribution that a callback logs with `event.log`. TensorBoard and wandb show it; metrics.jsonl omits it.

    Args:
        edges: The bounds of the bins, in rising order. There is one more edge than there are bins.
        counts: How many values lie between each two consecutive edges.

    Example:
        counts, edges = numpy.histogram(values)
        event.log({"margins": Histogram(edges.tolist(), counts.tolist())})
    """

    edges: list[float]
    counts: list[float]


@dataclass(slots=True)
class Microbatch:
    """The part of a batch that one rank passes through the model at once."""

    batch: Any
    size: int  # the number of examples
    # A filler repeats real examples at zero weight, so that a rank with nothing to do joins every collective.
    filler: bool = False
