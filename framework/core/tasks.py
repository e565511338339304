"""Ready-made tasks. Each has the two-part form that pipelines need: `inputs` and `loss`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core.errors import RunError, require, require_callable
from framework.core.loss import Loss, Mean

IGNORED = -100
_MODULES: dict[Any, type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_ELEMENTWISE = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


def call(model: Callable[..., Any], inputs: Any) -> Any:
    """A mapping is passed as keywords, a list or tuple as arguments, and anything else as it is."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (list, tuple) else model(inputs)


def accuracy(outputs: Tensor, targets: Tensor) -> Mean:
    """The share of labelled targets whose class, along dimension 1, scores highest."""
    return Mean((outputs.argmax(1) == targets).sum(), (targets >= 0).sum())


class Supervised:
    """`criterion(model(inputs), targets)` for `(inputs, targets)` batches.

    Each metric is a torchmetrics object, or a function of outputs and targets that returns a mean over
    the batch or a `Mean`, `Sum`, `Max` or `Min`.
    """

    def __init__(
        self, criterion: Callable[..., Tensor], metrics: Mapping[str, Callable[..., Any] | None] | None = None
    ):
        require_callable("task.criterion", criterion)
        require(not isinstance(criterion, type), "task.criterion is a class. Give an instance, with no _partial_.")
        require(
            isinstance(metrics or {}, Mapping) or hasattr(metrics, "items"),
            "task.metrics must map names to metrics, such as {accuracy: {_target_: framework.accuracy}}.",
        )
        self.criterion = _as_module(criterion)
        self.metrics = {name: metric for name, metric in (metrics or {}).items() if metric is not None}
        for name, metric in self.metrics.items():
            require_callable(f"task.metrics.{name}", getattr(metric, "update", metric))
        self._by_class = type(self.criterion) in (nn.CrossEntropyLoss, nn.NLLLoss)

    def to(self, device: torch.device, dtype: torch.dtype | None) -> None:
        for part in (self.criterion, *self.metrics.values()):
            if isinstance(part, nn.Module):
                part.to(device=device, dtype=dtype)

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        return self.loss(call(model, self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> Any:
        if isinstance(batch, Tensor):
            return batch
        if not isinstance(batch, list | tuple):
            raise RunError(
                f"Supervised takes (inputs, targets) examples, not {type(batch).__name__}. Return a pair "
                "from the dataset, or write a task: def task(model, batch) -> Loss."
            )
        return batch[0] if len(batch) <= 2 else tuple(batch[:-1])

    def loss(self, outputs: Any, batch: Any) -> Loss:
        if isinstance(batch, Tensor) or len(batch) < 2:
            raise RunError("Supervised takes (inputs, targets) examples, but these have no targets.")
        targets = batch[-1]
        outputs = getattr(outputs, "logits", outputs)
        total, weight = self._classes(outputs, targets) if self._by_class else self._rows(outputs, targets)
        if not self.metrics:
            return Loss(total, weight)
        scores = outputs.detach()
        return Loss(total, weight, {name: _measure(each, scores, targets) for name, each in self.metrics.items()})

    def _classes(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Any]:
        criterion: Any = self.criterion
        classes, ignored = criterion.weight, criterion.ignore_index
        if isinstance(criterion, nn.NLLLoss):
            total = F.nll_loss(outputs, targets, classes, ignore_index=ignored, reduction="sum")
        else:
            smoothing = criterion.label_smoothing
            total = F.cross_entropy(
                outputs, targets, classes, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
            )
        if targets.is_floating_point():
            return total, targets.numel() // targets.shape[1]
        if total.dtype.itemsize >= 4 and type(total.grad_fn).__name__ == "NllLossBackward0":  # it has counted already
            return total, total.grad_fn._saved_total_weight  # type: ignore[union-attr]
        counted = targets != ignored
        return total, counted.sum() if classes is None else (classes[targets * counted] * counted).sum()

    def _rows(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, int]:
        if isinstance(self.criterion, _ELEMENTWISE):
            if outputs.shape != targets.shape:
                raise RunError(
                    f"The outputs have shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, but "
                    f"{type(self.criterion).__name__} compares them number by number. Make the shapes equal."
                )
            if targets.dtype != outputs.dtype:  # Python's numbers are collated as float64 or int64
                targets = targets.to(torch.promote_types(outputs.dtype, torch.float32))
        value, rows = self.criterion(outputs, targets), len(targets)
        if getattr(self.criterion, "reduction", None) == "sum":
            return value, rows
        return (value.mean() if value.ndim else value) * rows, rows


def _as_module(criterion: Any) -> Any:
    """The module form of torch's common losses, which shows their kind and options."""
    function, options = (criterion.func, criterion.keywords) if isinstance(criterion, partial) else (criterion, {})
    for functional, module in _MODULES.items():
        if function is functional:
            with suppress(TypeError):  # mse_loss and its like take a weight that their modules do not
                return module(**options)
    return criterion


def _measure(metric: Any, outputs: Tensor, targets: Tensor) -> Any:
    if hasattr(metric, "update"):
        metric.update(outputs, targets)
        return metric
    value = metric(outputs, targets)
    return Mean(value * len(targets), len(targets)) if isinstance(value, Tensor | float) else value


class NextToken:
    """A language model from `tokens` to logits, on the batches of the `text` and `tokens` datasets."""

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        return self.loss(model(self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> Tensor:
        return batch["tokens"]

    def loss(self, outputs: Tensor, batch: Any) -> Loss:
        return _cross_entropy(outputs, batch["labels"])


class CausalLM:
    """Next-token prediction for a Hugging Face model, weighted by labelled tokens.

    Batches hold `input_ids`, and `labels` in which -100 marks the tokens to leave out. Without `labels`,
    every token that `attention_mask` keeps is predicted.
    """

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        return self.loss(model(**self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> dict[str, Any]:
        return {**_model_inputs(batch), "use_cache": False}

    def loss(self, outputs: Any, batch: Any) -> Loss:
        labels = batch.get("labels")
        if labels is None:
            labels = batch["input_ids"]
            if "attention_mask" in batch:
                labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORED)
        # Shifting the labels, and not the far larger logits, saves a copy.
        following = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        return _cross_entropy(getattr(outputs, "logits", outputs), following)


class Classifier:
    """A Hugging Face model whose logits line up with `labels`: text, token or image classes, masked words."""

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        return self.loss(model(**self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> dict[str, Any]:
        return _model_inputs(batch)

    def loss(self, outputs: Any, batch: Any) -> Loss:
        logits, labels = getattr(outputs, "logits", outputs), batch.get("labels", batch.get("label"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            raise RunError(
                f"Classifier needs class numbers in the field label or labels; the fields are {', '.join(batch)}. "
                "For any other target, write a task: def task(model, batch) -> Loss."
            )
        loss = _cross_entropy(logits, labels)
        return Loss(loss.total, loss.weight, {"accuracy": (logits.argmax(-1) == labels).sum()})


def _model_inputs(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise RunError("This task takes examples that are mappings. For (inputs, targets), use framework.Supervised.")
    if isinstance(batch.get("input_ids"), list):
        raise RunError("input_ids holds lists. Make tensors of them with data.collate: {_target_: framework.Pad}.")
    return {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in ("labels", "label")}


def _cross_entropy(logits: Tensor, labels: Tensor) -> Loss:
    scores = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return Loss(F.cross_entropy(scores, labels.flatten(), reduction="sum"), (labels != IGNORED).sum())
