import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

from framework import ConfigError, Schedule
from framework.data import FixedAccumulation
from framework.optim import FP16, FP64
from framework.parallel import DDP
from tests.jobs import Augmented, InterruptAt, assert_weights, classifying, network, points, result, rows, run_in_pieces
from tests.processes import on_ranks


def noisy(directory, workers=0, **settings):
    data = {"train": Augmented(22), "val": Augmented(5), "batch_size": 6, "workers": workers}
    options = {"model": partial(network, 0.3, True), "scheduler": Schedule(0.1).then(3, to=1).then("rest", to=0)}
    return classifying(directory, data=data, duration="2epochs", log_every=3, evaluate_every=4, **options, **settings)


def same_outcome(directory, reference):
    assert_weights(directory, reference)
    assert Path(directory, "metrics.jsonl").read_text() == Path(reference, "metrics.jsonl").read_text()
    assert {**result(directory), "seconds": 0} == {**result(reference), "seconds": 0}


@pytest.mark.parametrize(
    ("ranks", "workers", "settings"),
    [
        (1, 0, {}),
        (1, 2, {}),
        (1, 0, {"precision": FP16(growth_interval=3)}),
        (3, 0, {}),
        (3, 0, {"parallel": DDP(bucket_mb=1e-4)}),
    ],
)
def test_a_stop_at_every_step_leaves_no_trace(ranks, workers, settings):
    def train():
        noisy("straight", **settings).run()
        run_in_pieces(partial(noisy, "stopped", workers, **settings), *range(1, 8))

    on_ranks(ranks, train)
    same_outcome("stopped", "straight")


def test_other_ranks_accumulation_and_workers_see_the_same_examples():
    def job(directory, steps=1, workers=0, **settings):
        data = {"train": Augmented(22), "batch_size": 6, "workers": workers}
        options = {"model": partial(network, 0), "precision": FP64(), "accumulation": FixedAccumulation(steps)}
        return classifying(directory, data=data, log_every=4, **options, **settings)

    job("straight").run()
    on_ranks(2, job("run", 2, callbacks=[InterruptAt(3)]).run)
    on_ranks(3, job("run", 1, 1, callbacks=[InterruptAt(6)]).run)
    job("run", 3, 2).run()
    assert_weights("run", "straight", 1e-12)
    for row, expected in zip(rows(), rows("straight"), strict=True):
        assert row == pytest.approx(expected, abs=1e-12)


class Endless:
    def __init__(self):
        self.read = 0

    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        self.read += 1
        return torch.full((4,), index / 1e12), index % 3


def test_resuming_replays_no_data():
    data = {"train": Endless(), "val": None}
    classifying(data=data, duration=100).run()
    data["train"].read = 0
    classifying(data=data, duration=102).run()
    assert data["train"].read == 16


def test_a_new_rate_and_a_longer_duration_apply():
    classifying(duration=4, log_every=1, scheduler=Schedule().then("rest", to=0)).run()
    faster = partial(torch.optim.AdamW, lr=0.1)
    classifying(duration=8, log_every=1, scheduler=Schedule().then("rest", to=0), optimizer=faster).run()
    expected = [0.01, 0.0075, 0.005, 0.0025, 0.05, 0.0375, 0.025, 0.0125]
    assert [row["lr"] for row in rows(having="lr")] == pytest.approx(expected)


def test_rows_past_the_checkpoint_and_a_torn_line_are_dropped():
    noisy("straight", checkpoint_every=2, checkpoint_keep=None).run()
    shutil.copytree("straight", "run")
    for name in ("checkpoints/step-000006", "checkpoints/step-000008", "weights"):
        shutil.rmtree(f"run/{name}")
    Path("run/result.json").unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "tra')
    noisy("run", checkpoint_every=2).run()
    same_outcome("run", "straight")


def test_a_finished_run_changes_nothing_and_hands_back_its_weights():
    first = classifying().run()
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    model = network()
    assert classifying(model=model).run() == first
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert_weights("run", model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": {"train": points(31)}}, "had 30 examples"),
        ({"seed": 1}, "seed was 0"),
        ({"model": partial(network, 0, True)}, "Missing: 1.weight"),
        ({"duration": 3}, "ends before step 5"),
    ],
)
def test_what_would_be_another_run_is_refused(change, message):
    classifying(callbacks=[InterruptAt(5)]).run()
    with pytest.raises(ConfigError, match=message):
        classifying(**change).run()
    assert result()["status"] == "interrupted"


def test_a_run_keeps_its_thread_count():
    class Threads:
        def on_run_start(self, event):
            seen.append(torch.get_num_threads())

    def train():
        classifying(threads=2, callbacks=[Threads(), InterruptAt(2)]).run()
        classifying(callbacks=[Threads()]).run()
        return seen, torch.get_num_threads()

    seen = []
    assert on_ranks(1, train) == [([2, 2], 1)]


def test_threads_add_up_the_gradient_of_an_indexing_in_one_order():
    def task(model, batch):
        return (model.weight[torch.randint(4, (20_000,))] * torch.randn(20_000, 8)).mean()

    def train():
        for directory in ("straight", "run"):
            classifying(directory, model=partial(torch.nn.Linear, 8, 4), task=task, threads=2, duration=4).run()
        return torch.are_deterministic_algorithms_enabled()

    assert on_ranks(1, train) == [False]
    assert_weights("run", "straight")
