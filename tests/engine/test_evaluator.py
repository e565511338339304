import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from framework import ConfigError, Loss, Max, Mean, Min, Objective, Sum, Supervised, accuracy
from framework.data import FixedAccumulation
from framework.optim import FP64
from framework.parallel import DDP, FSDP
from tests.jobs import (
    Augmented,
    assert_weights,
    classifying,
    network,
    points,
    result,
    rows,
    run_in_pieces,
    sequences,
    tagging,
    weights,
)
from tests.processes import on_ranks


def outputs(directory, inputs, make=network):
    model = make().double().eval()
    model.load_state_dict(weights(directory))
    return model(inputs.double()).detach()


def counting(model, batch):
    inputs, targets = batch
    total = F.cross_entropy(model(inputs), targets, reduction="sum")
    first = {"max": Max(inputs[:, 0]), "min": Min(inputs[:, 0]), "mean": inputs[:, 0].sum()}
    return Loss(total, len(targets), {"count": Sum(len(targets)), "first": first})


class Plain:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_example_counts_once(ranks):
    sets = {"one": points(1, 1), "five": points(5, 2), "many": points(101, 3)}
    data = {"val": {**sets, "stream": Plain(sets["many"])}}
    make = partial(network, 0.2, True)

    def train():
        for size in (1, 7, 200):
            options = {"task": counting, "precision": FP64(), "duration": 2, "evaluate_every": None}
            classifying(
                f"run{size}", model=make, data={**data, "eval_batch_size": size, "batch_size": 12}, **options
            ).run()

    on_ranks(ranks, train)
    for size in (1, 7, 200):
        metrics, totals = result(f"run{size}")["metrics"], 0
        for name, dataset in {**sets, "stream": sets["many"]}.items():
            inputs, targets = dataset.tensors
            loss, first = F.cross_entropy(outputs(f"run{size}", inputs, make), targets).item(), inputs[:, 0].double()
            expected = {"loss": loss, "count": len(targets)}
            expected |= {
                "first/max": first.max().item(),
                "first/min": first.min().item(),
                "first/mean": first.mean().item(),
            }
            assert {key: metrics[f"val/{name}/{key}"] for key in expected} == pytest.approx(expected, abs=1e-12)
            totals += loss * len(targets)
        assert metrics["val/loss"] == pytest.approx(totals / 208)


@pytest.mark.parametrize("ranks", [1, 3])
def test_watching_a_run_does_not_change_it(ranks):
    def train():
        options = {
            "model": partial(network, 0.3, True),
            "data": {"train": Augmented(30), "val": Augmented(7), "batch_size": 12},
        }
        classifying("rarely", log_every=None, evaluate_every=None, checkpoint_every=None, **options).run()
        classifying("often", log_every=1, evaluate_every=1, checkpoint_every=1, **options).run()

    on_ranks(ranks, train)
    assert_weights("often", "rarely")


@pytest.mark.parametrize("parallel", [DDP(), FSDP()], ids=["ddp", "fsdp"])
def test_metrics_that_few_ranks_report_and_huge_counts(parallel):
    def task(model, batch):
        inputs, targets = batch
        metrics = {"huge": Sum(torch.tensor(2**24 + 1) * len(targets)), "n" * 3000: Sum(len(targets))}
        if (inputs[:, 0] > 1).any():
            metrics["rare"] = Mean(inputs[:, 0][inputs[:, 0] > 1].sum(), (inputs[:, 0] > 1).sum())
        return Loss(model(inputs).sum(), len(targets), metrics)

    job = partial(classifying, task=task, duration="1epoch", data={"batch_size": 3}, parallel=parallel)
    on_ranks(3, lambda: run_in_pieces(job, 4))
    first = points(30).tensors[0][:, 0]
    (row,) = rows(having="train/loss")
    assert 0 < (first > 1).sum() < 8
    assert row["train/rare"] == pytest.approx(first[first > 1].mean().item())
    assert (row["train/huge"], row["train/" + "n" * 3000]) == (30 * (2**24 + 1), 30)


@pytest.mark.parametrize("ranks", [1, 3])
def test_torchmetrics_objects_see_each_example_once(ranks):
    from torchmetrics import MetricCollection, PearsonCorrCoef, functional
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall

    pearson = PearsonCorrCoef()
    together = MetricCollection({"f1": MulticlassF1Score(3), "recall": MulticlassRecall(3, average=None)})
    supervised = Supervised(nn.CrossEntropyLoss(), {"all": together, "auroc": MulticlassAUROC(3), "accuracy": accuracy})

    def task(model, batch):
        loss = supervised(model, batch)
        pearson.update(batch[0][:, 0].float(), batch[1].float())
        return Loss(loss.total, loss.weight, {**loss.metrics, "pearson": pearson})

    data = {"val": points(41, 5), "batch_size": 14}
    job = partial(classifying, task=task, data=data, precision=FP64(), duration="1epoch", evaluate_every=None)
    on_ranks(ranks, lambda: run_in_pieces(job, 1))
    (inputs, targets), metrics = data["val"].tensors, result()["metrics"]
    scores, kind = outputs("run", inputs), {"task": "multiclass", "num_classes": 3}
    assert metrics["val/all/f1"] == pytest.approx(functional.f1_score(scores, targets, average="macro", **kind).item())
    assert metrics["val/all/recall/1"] == pytest.approx((scores.argmax(1)[targets == 1] == 1).double().mean().item())
    assert metrics["val/auroc"] == pytest.approx(functional.auroc(scores, targets, **kind).item())
    assert metrics["val/accuracy"] == (scores.argmax(1) == targets).double().mean().item()
    for split, (inputs, targets) in {"val": data["val"].tensors, "train": points(30).tensors}.items():
        expected = torch.corrcoef(torch.stack([inputs[:, 0], targets]))[0, 1].item()
        assert metrics[f"{split}/pearson"] == pytest.approx(expected, abs=1e-5)


def test_an_objective_that_never_appears_is_refused_with_the_real_names(tmp_path):
    with pytest.raises(ConfigError, match=r"val/acuracy, which the task does not report.*val/loss, val/count"):
        classifying(task=counting, objective=Objective("val/acuracy", "max")).run()
    assert not (tmp_path / "run/metrics.jsonl").exists()


def scripted(scores):
    """A task whose evaluations give these losses, in turn."""
    remaining = iter(scores)
    return lambda model, batch: counting(model, batch) if model.training else Loss(torch.tensor(next(remaining)), 1)


def test_nan_is_never_best():
    data = {"val": points(1)}
    outcome = classifying(task=scripted([torch.nan, 2.0, -torch.inf, torch.nan]), data=data, duration=4).run()
    assert (outcome.best["step"], outcome.best["value"]) == (2, 2.0)
    assert [row["val/loss"] for row in rows(having="val/loss")] == [None, 2.0, None, None]


@pytest.mark.parametrize(("use", "steps"), [("best", 4), ("last", 12)])
def test_the_test_set_uses_the_best_weights_and_the_export_the_last(use, steps):
    scores = iter([1.0, 3.0, 2.0])

    def task(model, batch):
        return Loss(torch.tensor(next(scores)), 1) if len(batch[1]) == 1 else counting(model, batch)

    options = {"task": task, "precision": FP64(), "data": {"val": points(1), "test": points(6, 7)}}
    outcome = classifying(evaluate_every=4, checkpoint_use=use, **options).run()
    classifying("reference", duration=steps, precision=FP64(), task=counting).run()
    classifying("whole", precision=FP64(), task=counting).run()
    inputs, targets = points(6, 7).tensors
    assert outcome.metrics["test/loss"] == pytest.approx(F.cross_entropy(outputs("reference", inputs), targets).item())
    assert outcome.weights == f"the {use} checkpoint (step {steps})"
    assert_weights("run", "whole")


@pytest.mark.parametrize("ranks", [1, 3])
def test_predictions_come_once_and_in_order(ranks):
    classifying(precision=FP64(), checkpoint_use="last").run()
    dataset = points(101, 4)

    def described(model, batch):
        return {"scores": model(batch[0]), "label": [f"class {each}" for each in batch[1].tolist()]}

    def write():
        options = {"source": "run", "precision": FP64(), "checkpoint_use": "last"}
        classifying("default", data={"test": dataset, "batch_size": 6}, task=counting, **options).write_predictions()
        classifying(
            "own", data={"predict": Plain(dataset), "workers": 2}, predict=described, **options
        ).write_predictions()

    on_ranks(ranks, write)
    expected = outputs("run", dataset.tensors[0])
    torch.testing.assert_close(load_file("default/predictions/predictions.safetensors"), {"outputs": expected})
    torch.testing.assert_close(load_file("own/predictions/predictions.safetensors"), {"scores": expected})
    lines = Path("own/predictions/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [{"label": f"class {each}"} for each in dataset.tensors[1].tolist()]


def test_the_training_loss_is_the_weighted_mean_since_the_last_row():
    options = {"task": counting, "accumulation": FixedAccumulation(2)}
    classifying("each", log_every=1, **options).run()
    classifying("some", log_every=5, **options).run()
    each = rows("each", "train/loss")
    for row, part in zip(rows("some", "train/loss"), [each[:5], each[5:10], each[10:]], strict=True):
        total = sum(one["train/loss"] * one["train/count"] for one in part)
        assert row["train/loss"] == pytest.approx(total / row["train/count"])
        assert (row["step"], row["grad_norm"]) == (part[-1]["step"], part[-1]["grad_norm"])


def test_a_limit_on_batches_scores_the_same_examples_on_any_layout():
    examples = sequences(20)
    job = partial(tagging, examples, 4, 1, data={"val": examples}, evaluate_batches=2)
    expected = tagging(examples, 4, 1, "first", data={"val": examples[:8]}).evaluate().metrics["val/loss"]
    found = on_ranks(3, job(accumulation=FixedAccumulation(2)).evaluate)[0]
    assert found.metrics["val/loss"] == pytest.approx(expected, abs=1e-12)
