import csv
import os
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.jobs import rows
from tests.processes import Command, cli
from tests.toy import heal, waiting
from tests.trackers.wandb_logs import QUIET, wandb_history, wandb_records

HISTOGRAM = """
from framework import Histogram

class Note:
    def on_evaluated(self, event):
        event.log({"spread": Histogram([0.0, 1.0, 2.0], [3, 4]), "=1+1": 2})
"""


def test_after_a_kill_each_step_is_once_in_every_log(toy):
    (toy / "note.py").write_text(HISTOGRAM)
    arguments = (
        "experiment=toy",
        "hydra.run.dir=run",
        "tracker=[tensorboard,csv,wandb]",
        QUIET,
        "log.every=1",
        "checkpoint.every=4",
    )
    arguments += ("task.fault=wait", "task.at=16", "callbacks.note._target_=experiments.toy.note.Note")
    command = Command(*arguments).until(lambda: waiting() and Path("run/checkpoints/step-000012").exists())
    os.kill(command.pid, signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    first = Path("run/wandb/id").read_text()
    heal()
    assert "Continuing from step 12" in cli(*arguments)

    expected = [(row["step"], row["train/loss"]) for row in rows(having="train/loss")]
    assert [step for step, _ in expected] == list(range(1, 21))
    events = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()
    assert [(each.step, each.value) for each in events.Scalars("train/loss")] == [
        (s, pytest.approx(v)) for s, v in expected
    ]
    assert [(each.step, each.histogram_value.bucket) for each in events.Histograms("spread")] == [
        (10, [3, 4]),
        (20, [3, 4]),
    ]
    table = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [(int(row["step"]), float(row["train/loss"])) for row in table] == expected
    assert (float(table[9]["val/loss"]), table[9]["'=1+1"]) == (rows(having="val/loss")[0]["val/loss"], "2")
    history = wandb_history("run")
    assert [(row["step"], row["train/loss"]) for row in history if "train/loss" in row] == expected
    assert [(row["_step"], row["step"]) for row in history] == list(enumerate(row["step"] for row in rows()))
    assert [(row["step"], row["spread.values"]) for row in history if "spread.values" in row] == [(20, [3, 4])]
    starts = [record.run for record in wandb_records("run") if record.HasField("run")]
    assert {start.run_id for start in starts} == {first}
    assert ("optimizer.lr", "0.01") in {(item.key, item.value_json) for item in starts[0].config.update}
