import itertools
import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from framework import RunError, Skip, Stage
from framework.callbacks import EMA, DetectAnomaly, EarlyStopping, GradientReport, Profiler, Throughput
from framework.optim import FP64
from framework.parallel import DDP, FSDP
from tests.engine.scripted_callbacks import at, calling, interrupt_at
from tests.jobs import assert_weights, classifying, network, points, result, rows, weights
from tests.processes import on_ranks


@pytest.mark.parametrize(("ranks", "parallel"), [(1, DDP()), (3, DDP()), (2, FSDP())], ids=["single", "ddp", "fsdp"])
def test_the_average_is_torchs_and_serves_evaluation_and_export_across_a_resume(ranks, parallel):
    torch.manual_seed(0)
    model, (inputs, targets) = network(0.0).double(), points(30).tensors
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    for step in (0, 1, 3, 4):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[6 * step :][:6].double()), targets[6 * step :][:6]).backward()
        optimizer.step()
        average.update_parameters(model)

    def train():
        for more in ([interrupt_at(2)], []):
            callbacks = [EMA(0.7, warmup=False), at("on_batch_ready", {3: Skip("test")}), *more]
            options = {"precision": FP64(), "clipping": None, "duration": 5, "parallel": parallel}
            data = {"batch_size": 6, "shuffle": False}
            classifying(model=partial(network, 0.0), data=data, callbacks=callbacks, **options).run()

    on_ranks(ranks, train)
    assert_weights("run", average.module, 1e-10)
    inputs, targets = points(9, 1).tensors
    assert result()["metrics"]["val/loss"] == pytest.approx(F.cross_entropy(average(inputs.double()), targets).item())


def test_the_averages_warm_up_and_interval():
    seen = {}
    look = calling("on_step_done", lambda event: seen.update({event.step: event.model[0].bias.detach().clone()}))
    classifying(duration=6, callbacks=[EMA(0.4, every=2), look]).run()
    expected = seen[2].lerp(seen[4], 1 - (5 / 14) ** 2).lerp(seen[6], 1 - 0.4**2)
    torch.testing.assert_close(weights()["0.bias"], expected)


def scored(scores, *callbacks, **settings):
    """A job whose validation loss after step n is `scores[n - 1]`."""
    steps = []

    def task(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        return loss if model.training else torch.tensor(float(scores[steps[-1] - 1]))

    callbacks = [calling("on_step_done", lambda event: steps.append(event.step)), *callbacks]
    return classifying(task=task, callbacks=callbacks, evaluate_every=1, duration=len(scores), **settings).run()


@pytest.mark.parametrize("interrupted", [0, 3, 5])
def test_early_stopping_counts_evaluations_without_enough_gain_across_a_resume(interrupted):
    scores = [5, 6, 4, 3.95, float("nan"), 4.2, 1, 1]
    if interrupted:
        assert scored(scores, EarlyStopping(3, 0.1), interrupt_at(interrupted)).status == "interrupted"
    outcome = scored(scores, EarlyStopping(3, 0.1))
    assert (outcome.status, outcome.step, outcome.best["step"], outcome.exit_status) == ("stopped", 6, 4, 0)


def test_early_stopping_watches_only_the_last_stage():
    assert scored([1, 2, 3, 9, 8, 9, 9, 9, 9], EarlyStopping(2), stages={"a": Stage(3), "b": Stage(6)}).step == 7


def test_early_stopping_needs_something_to_watch():
    with pytest.raises(RunError, match=r"data\.val is not set"):
        classifying(data={"val": None}, callbacks=[EarlyStopping()]).run()


def test_throughput_splits_the_time(monkeypatch):
    """The clock moves only when an example is read, or the model runs."""
    now, base = [0.0], points(32)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    class Slow:
        def __len__(self):
            return len(base)

        def __getitem__(self, index):
            now[0] += 0.25
            return base[index]

    def task(model, batch):
        now[0] += 3 if model.training else 4
        return F.cross_entropy(model(batch[0]), batch[1])

    data = {"train": Slow(), "val": points(8)}
    classifying(task=task, data=data, callbacks=[Throughput()], log_every=4, evaluate_every=6, duration=8).run()
    first, second = rows(having="time/step")
    assert (first["time/step"], first["throughput/examples_per_second"]) == (5, 8 / 5)
    assert [second[f"time/{name}"] for name in ("data", "compute", "evaluating", "step")] == [2, 3, 1, 6]
    assert 0.05 < second["memory/host_gb"] < 50


def test_throughput_counts_saving_and_all_ranks_examples():
    on_ranks(
        2, lambda: classifying(callbacks=[Throughput()], log_every=4, evaluate_every=None, checkpoint_every=6).run()
    )
    found = rows(having="time/step")
    assert [row["time/saving"] > 0 for row in found] == [False, True, False]
    assert [row["throughput/examples_per_second"] * row["time/step"] for row in found] == pytest.approx([7.5] * 3)


def test_the_profiler_records_its_steps_on_each_rank():
    def train():
        classifying(callbacks=[Profiler(after=2, steps=4, every=8)], evaluate_every=None).run()

    on_ranks(2, train)
    for (step, steps), rank in itertools.product([(6, 4), (12, 2)], (0, 1)):
        path = Path(f"run/profile/step-{step:06d}-rank-{rank}.json")
        names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
        assert names.count("TanhBackward0") == steps
        assert "Self CPU" in path.with_suffix(".txt").read_text()


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.root = nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.used(inputs) + (self.root.sqrt() * 0)


@pytest.mark.parametrize(("ranks", "parallel"), [(1, DDP()), (2, DDP()), (2, FSDP())], ids=["single", "ddp", "fsdp"])
def test_the_gradient_report_names_the_parameters_even_when_the_run_fails(ranks, parallel):
    def train():
        with pytest.raises(RunError, match="not finite"):
            classifying(model=Branches, callbacks=[GradientReport()], max_non_finite=3, parallel=parallel).run()

    on_ranks(ranks, train)
    seen = {"first": 1, "last": 3, "count": 3}
    report = json.loads(Path("run/gradient_report.json").read_text())
    assert report == {"non_finite": {"root": seen}, "missing": {"unused.weight": seen}}
    assert Path("run/run.log").read_text().count("root got a non-finite gradient") == 1


def test_anomaly_detection_names_the_operation_and_is_then_switched_off():
    with pytest.raises(RuntimeError, match="SqrtBackward"), pytest.warns(UserWarning, match="in forward"):
        classifying(model=Branches, callbacks=[DetectAnomaly()]).run()
    assert not torch.is_anomaly_enabled()
