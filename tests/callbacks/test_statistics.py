import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from framework import ConfigError, Skip, Supervised
from framework.callbacks import Statistics, probes
from framework.data import FixedAccumulation
from framework.distributed.world import World
from framework.optim import BF16, FP16, FP64, ClipNorm
from framework.parallel import DDP, FSDP, Pipeline, TensorParallel
from framework.trackers import Tracker
from tests.engine.scripted_callbacks import at, interrupt_at
from tests.jobs import Tagger, assert_weights, classifying, network, points, rows, sequences, tagging
from tests.processes import on_ranks

LAYOUTS = pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(1, DDP()), (3, DDP()), (3, DDP(bucket_mb=1e-5)), (2, FSDP())],
    ids=["single", "packet", "buckets", "fsdp"],
)


def moments(what, layer, tensors):
    values = torch.cat([tensor.flatten() for tensor in tensors]).detach().numpy()
    found = {"norm": np.linalg.norm(values), "mean": values.mean(), "variance": values.var()}
    found["q50"] = np.quantile(values, 0.5, method="inverted_cdf")  # the tensors are smaller than the sample
    return {f"stats/{what}/{measure}/{layer}": value for measure, value in found.items()}


def direct_statistics():
    """Two steps, on 13 examples and then on 2, which leaves a third rank with none."""
    torch.manual_seed(0)
    model, data, found = network(0.0).double(), points(15), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for inputs, targets in (data[:13], data[13:]):
        row, layers = {}, {"0": model[0], "4": model[4]}
        optimizer.zero_grad()
        F.cross_entropy(model(inputs.double()), targets).backward()
        before = {name: [each.detach().clone() for each in layer.parameters()] for name, layer in layers.items()}
        for name, layer in layers.items():
            row |= moments("activation", name, [model[: int(name) + 1](inputs.double())])
            row |= moments("gradient", name, [each.grad for each in layer.parameters()])
            row |= moments("weight", name, before[name])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        for name, layer in layers.items():
            row |= moments("update", name, [new - old for new, old in zip(layer.parameters(), before[name])])
            ratio = row[f"stats/update/norm/{name}"] / row[f"stats/weight/norm/{name}"]
            row |= {f"stats/update/to_weight/{name}": ratio, f"stats/update/trust/{name}": 0.01 / ratio}
        found.append(row)
    return found


@LAYOUTS
def test_the_values_match_a_direct_computation_on_any_layout(ranks, parallel):
    def train():
        data = {"train": points(15), "batch_size": 13, "shuffle": False}
        options = {"precision": FP64(), "clipping": ClipNorm(0.1), "accumulation": FixedAccumulation(2), "duration": 2}
        callbacks = [Statistics(every=1, quantiles=[0.5])]
        classifying(model=partial(network, 0.0), data=data, parallel=parallel, callbacks=callbacks, **options).run()

    on_ranks(ranks, train)
    for row, expected in zip(rows(having="stats/weight/norm/0"), direct_statistics(), strict=True):
        del row["step"]
        row.pop("stats/noise_scale", None)
        assert row == pytest.approx(expected, rel=1e-9, abs=1e-14)


@LAYOUTS
def test_gathering_them_changes_no_bit_of_the_weights(ranks, parallel):
    def train():
        options = {"parallel": parallel, "accumulation": FixedAccumulation(2), "duration": 5}
        classifying("plain", **options).run()
        classifying("watched", callbacks=[Statistics(every=1, samples=8)], **options).run()

    on_ranks(ranks, train)
    assert_weights("watched", "plain")


def deep():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("parallel", "activations"),
    [
        (TensorParallel(plan={"0": "colwise", "2": "rowwise"}), False),
        (Pipeline(split_points=["2"]), False),
        (FSDP(blocks=["0", "2"], activation_checkpointing=True), True),
    ],
    ids=["tensor", "pipeline", "recomputed"],
)
def test_divided_and_recomputed_layers_are_counted_once(parallel, activations):
    def train(directory, **options):
        callbacks = [Statistics(every=2, quantiles=[], activations=directory == "divided" or activations)]
        classifying(directory, model=deep, precision=FP64(), callbacks=callbacks, duration=2, **options).run()

    train("single")
    on_ranks(2, partial(train, "divided", parallel=parallel))
    (found,), (expected,) = rows("divided", "stats/weight/norm/0"), rows("single", "stats/weight/norm/0")
    found.pop("stats/noise_scale", None)
    assert found == pytest.approx(expected, rel=1e-9, abs=1e-14)


def test_tied_sparse_and_frozen_parameters():
    def model():
        built = Tagger()
        built.embedding.sparse, built.twin = True, nn.Linear(8, 8)
        built.twin.weight = built.hidden.weight
        built.norm = nn.Sequential(built.twin, built.norm.requires_grad_(False))
        return built

    options = {"optimizer": partial(torch.optim.SGD, lr=0.1), "accumulation": FixedAccumulation(2)}
    tagging(sequences(8), 8, 1, model=model, callbacks=[Statistics(every=1)], **options).run()
    (row,) = rows(having="stats/gradient/norm/embedding")
    norms = [value for key, value in row.items() if key.startswith("stats/gradient/norm/")]
    assert math.hypot(*norms) == pytest.approx(rows(having="grad_norm")[0]["grad_norm"])
    assert {"stats/activation/norm/hidden", "stats/activation/norm/norm.0", "stats/activation/norm/norm.1"} <= set(row)


@pytest.mark.parametrize("precision", [BF16(), FP16()], ids=["bf16", "fp16"])
def test_in_half_precision_they_are_unscaled_and_change_nothing(precision):
    options = {"accumulation": FixedAccumulation(2), "duration": 4, "model": partial(network, 0.0)}
    classifying("plain", precision=precision, **options).run()
    classifying("half", precision=precision, callbacks=[Statistics(every=2)], **options).run()
    classifying("full", callbacks=[Statistics(every=2)], **options).run()
    assert_weights("half", "plain")
    for key in ("stats/gradient/norm/0", "stats/noise_scale"):
        assert rows("half", key)[-1][key] == pytest.approx(rows("full", key)[-1][key], rel=0.1)


@LAYOUTS
def test_the_noise_scale_matches_the_microbatches_own_gradients(ranks, parallel):
    examples = [each | {"labels": each["labels"] % 2} for each in sequences(12)]
    torch.manual_seed(0)
    model, means, weights = Tagger().double(), [], []
    for start in range(0, 12, 2):
        part = examples[start : start + 2]
        logits = torch.cat([model(example["tokens"][None])[0] for example in part])
        loss = F.cross_entropy(logits, torch.cat([example["labels"] for example in part]))
        means.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())]).numpy())
        weights.append(len(logits))
    mean = np.average(means, 0, weights)
    per_token = sum(weight * np.sum((each - mean) ** 2) for each, weight in zip(means, weights)) / 5
    expected = per_token / (mean @ mean - per_token / sum(weights)) * 12 / sum(weights)

    options = {"parallel": parallel, "accumulation": FixedAccumulation(6 // ranks)}
    on_ranks(ranks, lambda: tagging(examples, 12, 1, callbacks=[Statistics(every=1)], **options).run())
    assert rows(having="stats/noise_scale")[0]["stats/noise_scale"] == pytest.approx(expected, rel=1e-9)


def test_the_noise_scale_finds_a_known_value():
    """At zero weights, each example's gradient is its target: of mean 1 and variance 25 in each dimension."""

    def zeroed():
        return nn.Linear(1, 50, bias=False).apply(lambda layer: nn.init.zeros_(layer.weight))

    targets = 1 + 5 * torch.randn(1280, 50, generator=torch.Generator().manual_seed(0))
    data = {"train": TensorDataset(torch.ones(1280, 1), targets), "val": None, "batch_size": 64}
    options = {"optimizer": partial(torch.optim.SGD, lr=0), "accumulation": FixedAccumulation(4), "duration": 20}
    callbacks = [Statistics(every=1, noise_smoothing=0.99)]
    classifying(model=zeroed, task=Supervised(nn.MSELoss()), data=data, callbacks=callbacks, **options).run()
    assert rows(having="stats/noise_scale")[-1]["stats/noise_scale"] == pytest.approx(25, rel=0.15)


def test_large_tensors_have_exact_moments_and_close_quantiles(monkeypatch):
    monkeypatch.setattr(probes, "_CHUNK", 70_000)
    generator = torch.Generator().manual_seed(0)
    tensors = [1e6 + torch.randn(200_000, generator=generator), 1e6 + 50 + torch.randn(500, generator=generator)]
    measurements = probes.Measurements(4096, 0, torch.device("cpu"))
    for tensor in tensors:
        measurements.add(probes.Key("weight", "layer", 0), tensor)
    summary = measurements.summarise(World(torch.device("cpu")))["weight", "layer"]
    values = torch.cat(tensors).double().numpy()
    assert (summary.mean, summary.variance) == pytest.approx((values.mean(), values.var()), rel=1e-9)
    quantiles, histogram = summary.distribution([0.1, 0.5, 0.99, 0.999])
    assert quantiles == pytest.approx(np.quantile(values, [0.1, 0.5, 0.99, 0.999]), abs=0.15)
    assert sum(histogram.counts) == pytest.approx(len(values))
    assert histogram.counts == pytest.approx(np.histogram(values, histogram.edges)[0], abs=0.02 * len(values))


def test_by_group_with_histograms_and_a_skipped_step():
    class Histograms(Tracker):
        def histograms(self, step, values):
            received[step] = values

    received, callbacks = {}, [Statistics(every=4, by="group"), at("on_batch_ready", {8: Skip("test")})]
    classifying(groups={"head": {"match": "4"}}, callbacks=callbacks, trackers=[Histograms()], log_every=4).run()
    found = rows(having="stats/gradient/norm/head")
    assert [(row["step"], "stats/update/norm/head" in row) for row in found] == [(4, True), (8, False), (12, True)]
    for row, plain in zip(found, rows(having="grad_norm"), strict=True):
        norm = math.hypot(row["stats/gradient/norm/head"], row["stats/gradient/norm/default"])
        assert norm == pytest.approx(plain["grad_norm"], rel=1e-5)
    assert sum(received[4]["stats/weight/histogram/head"].counts) == 3 * 8 + 3


def test_a_resumed_run_logs_the_same_values_once():
    def job(directory, *more):
        callbacks = [Statistics(every=2, samples=8), *more]
        return classifying(directory, callbacks=callbacks, accumulation=FixedAccumulation(4))

    job("whole").run()
    assert job("parts", interrupt_at(6)).run().step == 6
    job("parts").run()
    assert rows("parts") == rows("whole")
    assert rows("parts", "stats/noise_scale")[-1]["step"] > 6


def test_a_crash_leaves_no_hook_on_the_model():
    model = network()
    with pytest.raises(ZeroDivisionError):
        classifying(model=model, task=lambda model, batch: 1 / 0, callbacks=[Statistics(every=1)]).run()
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("setting", [{"every": 0}, {"by": "block"}, {"quantiles": [50]}, {"noise_smoothing": 1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        Statistics(**setting)
