"""Ready-made tasks. Each is a `TwoPartTask`, so it also works in a pipeline."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.compat.pytorch import NLL_LOSS_NODE, saved_total_weight
from framework.core.errors import RunError, require, require_callable
from framework.core.loss import Loss, Mean

IGNORE_INDEX = -100  # the label of a position that does not count, as in torch's cross-entropy

_LOSS_MODULES: dict[Callable[..., Tensor], type[nn.Module]] = {
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    """Call a model with a mapping as keywords, with a list or tuple as arguments, or with anything else as it is."""
    if isinstance(inputs, Tensor):
        return model(inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if type(inputs) in (list, tuple) else model(inputs)


def accuracy(outputs: Tensor, targets: Tensor) -> Mean:
    """The share of labelled targets whose class scores highest, as a metric for `Supervised`.

    Args:
        outputs: Scores with the classes along dimension 1, as torch's cross-entropy takes them.
        targets: Class numbers. Negative ones, such as the -100 of padding, are left out.
    """
    return Mean((outputs.argmax(1) == targets).sum(), (targets >= 0).sum())


class Supervised:
    """The task `criterion(model(inputs), targets)`, for examples that are `(inputs, targets)`.

    Longer tuples give the model several arguments; the targets come last. If the model's output has `logits`, those
    are used.

    Args:
        criterion: A loss module or function of outputs and targets. For torch's cross-entropy and NLL loss, a batch
            weighs as much as its targets do, given `ignore_index` and class weights. For any other, it weighs as
            much as it has examples, and the criterion is taken for a mean unless its `reduction` is `sum`.
        metrics: Further values to log, by name. Each is a torchmetrics object, or a function of outputs and targets
            that returns a mean over the batch, or a `Mean`, `Sum`, `Max` or `Min`. An entry of None is left out.

    Example:
        Supervised(nn.CrossEntropyLoss(label_smoothing=0.1), metrics={"accuracy": accuracy})
    """

    def __init__(
        self, criterion: Callable[..., Tensor], metrics: Mapping[str, Callable[..., Any] | None] | None = None
    ):
        require_callable("task.criterion", criterion)
        require(not isinstance(criterion, type), "task.criterion is a class. Give an instance, with no _partial_.")
        metrics = metrics or {}
        require(
            hasattr(metrics, "items"),  # torchmetrics' MetricCollection is not a Mapping
            "task.metrics must map names to metrics, such as {accuracy: {_target_: framework.accuracy}}.",
        )
        self.criterion = _as_module(criterion)
        self.metrics = {name: metric for name, metric in metrics.items() if metric is not None}
        for name, metric in self.metrics.items():
            require_callable(f"task.metrics.{name}", getattr(metric, "update", metric))
        # A subclass may compute anything, so only torch's own two classes are taken apart.
        is_class_loss = type(self.criterion) in (nn.CrossEntropyLoss, nn.NLLLoss)
        self._total_and_weight = _sum_over_targets if is_class_loss else _sum_over_examples

    def to(self, device: torch.device, dtype: torch.dtype | None) -> None:
        """Move the tensors of the criterion and the metrics, such as class weights. The run calls this itself."""
        for part in (self.criterion, *self.metrics.values()):
            if isinstance(part, nn.Module):
                part.to(device=device, dtype=dtype)

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        return self.loss(call_model(model, self.inputs(batch)), batch)

    def inputs(self, batch: Any) -> Any:
        """Return all of the batch but its targets. A batch to predict on need have none."""
        if isinstance(batch, Tensor):
            return batch
        if not isinstance(batch, list | tuple):
            raise RunError(
                f"Supervised takes (inputs, targets) examples, not {type(batch).__name__}. Return a pair "
                "from the dataset, or write a task: def task(model, batch) -> Loss."
            )
        return batch[0] if len(batch) <= 2 else tuple(batch[:-1])

    def loss(self, outputs: Any, batch: Any) -> Loss:
        """Compare the model's outputs with the batch's targets."""
        if isinstance(batch, Tensor) or len(batch) < 2:
            raise RunError("Supervised takes (inputs, targets) examples, but these have no targets.")
        targets = batch[-1]
        outputs = getattr(outputs, "logits", outputs)
        total, weight = self._total_and_weight(self.criterion, outputs, targets)
        if not self.metrics:
            return Loss(total, weight)
        scores = outputs.detach()
        return Loss(total, weight, {name: _measure(metric, scores, targets) for name, metric in self.metrics.items()})


def _as_module(criterion: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Replace one of torch's common loss functions with its module, whose kind and options can be seen."""
    function = criterion.func if isinstance(criterion, partial) else criterion
    options = criterion.keywords if isinstance(criterion, partial) else {}
    for functional, module in _LOSS_MODULES.items():
        if function is functional:
            with suppress(TypeError):  # mse_loss and its like take a weight that their modules do not.
                return module(**options)
    return criterion


def _sum_over_targets(criterion: Any, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
    """Return a cross-entropy or an NLL loss as a sum, and the weight by which torch would divide that for a mean."""
    class_weights = criterion.weight
    ignored = criterion.ignore_index
    if isinstance(criterion, nn.NLLLoss):
        total = F.nll_loss(outputs, targets, class_weights, ignore_index=ignored, reduction="sum")
    else:
        smoothing = criterion.label_smoothing
        total = F.cross_entropy(
            outputs, targets, class_weights, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
        )
    if targets.is_floating_point():  # The targets are probabilities, with the classes along dimension 1.
        return total, targets.numel() // targets.shape[1]
    if total.dtype.itemsize >= 4 and type(total.grad_fn).__name__ == NLL_LOSS_NODE:  # 16 bits would round the weight.
        return total, saved_total_weight(total.grad_fn)
    counted = targets != ignored
    if class_weights is None:
        return total, counted.sum()
    return total, (class_weights[targets * counted] * counted).sum()


def _sum_over_examples(criterion: Any, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | int]:
    """Return any criterion's loss as a sum over the examples, and their number."""
    if isinstance(criterion, _ELEMENTWISE_LOSSES):
        if outputs.shape != targets.shape:
            raise RunError(
                f"The outputs have shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, but "
                f"{type(criterion).__name__} compares them number by number. Make the shapes equal."
            )
        if targets.dtype != outputs.dtype:  # Python's numbers are collated as float64 or int64.
            targets = targets.to(torch.promote_types(outputs.dtype, torch.float32))
    value = criterion(outputs, targets)
    examples = len(targets)
    if getattr(criterion, "reduction", None) == "sum":
        return value, examples
    mean = value.mean() if value.ndim else value
    return mean * examples, examples


def _measure(metric: Any, outputs: Tensor, targets: Tensor) -> object:
    """Apply one of the metrics of `Supervised`, and return an entry for `Loss.metrics`."""
    if hasattr(metric, "update"):
        metric.update(outputs, targets)
        return metric
    value = metric(outputs, targets)
    return Mean(value * len(targets), len(targets)) if isinstance(value, Tensor | float) else value


class NextToken:
    """The task of a plain language model: cross-entropy for each labelled token.

    A batch holds `tokens` and `labels` of the same shape, as `data=text` and `data=tokens` give them. The labels
    are already shifted, and -100 marks those to leave out. `model(tokens)` returns (batch, length, vocabulary) logits.
    """

    def __call__(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        return self.loss(model(self.inputs(batch)), batch)

    def inputs(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Return the batch's tokens."""
        return batch["tokens"]

    def loss(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Loss:
        """Compare the logits with the batch's labels."""
        return _cross_entropy(outputs, batch["labels"])


class CausalLM:
    """The task of a Hugging Face causal language model: cross-entropy for each labelled token.

    A batch is a mapping with `input_ids`, and with `labels` that are not shifted, in which -100 marks the tokens to
    leave out. Without `labels`, every token that `attention_mask` keeps is predicted. The model gets all tensors but
    the labels as keywords, so any loss of its own is not used.

    Example:
        Runner(AutoModelForCausalLM.from_pretrained(name), CausalLM(), Data(tokenized, collate=Pad()))
    """

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Loss:
        return self.loss(model(**self.inputs(batch)), batch)

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model's keywords, which also turn off its cache of keys and values."""
        return {**_model_inputs(batch), "use_cache": False}

    def loss(self, outputs: Any, batch: Mapping[str, Any]) -> Loss:
        """Compare the logits at each position with the label at the next."""
        labels = batch.get("labels")
        if labels is None:
            labels = batch["input_ids"]
            if "attention_mask" in batch:
                labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)
        # Shifting the labels, and not the far larger logits, saves a copy.
        next_labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        return _cross_entropy(getattr(outputs, "logits", outputs), next_labels)


class Classifier:
    """The task of a Hugging Face model that classifies texts, tokens or images, or fills in masked words.

    A batch is a mapping with class numbers in `labels` or `label`, where -100 marks those to leave out. The model
    gets all other tensors as keywords, and returns logits with the classes last. The loss is the cross-entropy for
    each label, and `accuracy` is logged with it.

    Example:
        Runner(model, Classifier(), Data(tokenized, collate=Pad(mask="attention_mask")))
    """

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Loss:
        return self.loss(model(**self.inputs(batch)), batch)

    def inputs(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the model's keywords."""
        return _model_inputs(batch)

    def loss(self, outputs: Any, batch: Mapping[str, Any]) -> Loss:
        """Compare the logits with the batch's labels."""
        logits = getattr(outputs, "logits", outputs)
        labels = batch.get("labels", batch.get("label"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            raise RunError(
                f"Classifier needs class numbers in the field label or labels; the fields are {', '.join(batch)}. "
                "For any other target, write a task: def task(model, batch) -> Loss."
            )
        loss = _cross_entropy(logits, labels)
        return Loss(loss.total, loss.weight, {"accuracy": (logits.argmax(-1) == labels).sum()})


def _model_inputs(batch: object) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping):
        raise RunError("This task takes examples that are mappings. For (inputs, targets), use framework.Supervised.")
    if isinstance(batch.get("input_ids"), list):
        raise RunError("input_ids holds lists. Make tensors of them with data.collate: {_target_: framework.Pad}.")
    return {key: value for key, value in batch.items() if isinstance(value, Tensor) and key not in ("labels", "label")}


def _cross_entropy(logits: Tensor, labels: Tensor) -> Loss:
    """Return the cross-entropy of logits with the classes last, computed in at least float32."""
    scores = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return Loss(F.cross_entropy(scores, labels.flatten(), reduction="sum"), (labels != IGNORE_INDEX).sum())
