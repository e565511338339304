import pytest
import torch.nn.functional as F

from framework.callbacks import Throughput
from tests.jobs import classifying, points, rows
from tests.processes import on_ranks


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
