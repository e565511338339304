"""Anomaly detection, the gradient report, throughput and the profiler."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import RunError
from framework.callbacks import DetectAnomaly, GradientReport, Profiler, Throughput
from framework.parallel import DDP, FSDP
from tests.jobs import classifying, points, rows
from tests.processes import on_ranks


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.root = nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.used(inputs) + (self.root.sqrt() * 0)


def test_anomaly_detection_names_the_operation_and_is_then_switched_off():
    with pytest.raises(RuntimeError, match="SqrtBackward"), pytest.warns(UserWarning, match="in forward"):
        classifying(model=Branches, callbacks=[DetectAnomaly()]).run()
    assert not torch.is_anomaly_enabled()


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
