"""Real trackers. wandb runs offline, or against a port of this machine that the test holds."""

import csv
import json
import os
import signal
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.jobs import result, rows
from tests.processes import Command, cli
from tests.toy import heal, waiting

QUIET = "tracker.wandb.settings.x_disable_stats=true"
HISTOGRAM = """
from framework import Histogram

class Note:
    def on_evaluated(self, event):
        event.log({"spread": Histogram([0.0, 1.0, 2.0], [3, 4]), "=1+1": 2})
"""


def wandb_records(directory, starts=slice(None)):
    """An offline log is a 7-byte header, then 32 KiB blocks of fragments with 7-byte headers of their own."""
    for path in sorted(Path(directory).glob("wandb/offline-run-*/*.wandb"))[starts]:
        data, at, payload = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if 32768 - at % 32768 < 7:
                at += 32768 - at % 32768
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4) and at <= len(data):
                yield Record.FromString(payload)
                payload = b""


def wandb_history(directory):
    """Of the latest start."""
    found = (record.history.item for record in wandb_records(directory, slice(-1, None)) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in found]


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


def test_a_sweep_has_a_wandb_run_for_each_job_with_its_true_status(toy):
    cli("-m", "experiment=toy", "hydra.sweep.dir=sweep", "tracker=wandb", QUIET, "task.fault=none,raise", status=1)
    ids = set()
    for name, code in [("task.fault-none", 0), ("task.fault-raise", 1)]:
        records = list(wandb_records(f"sweep/{name}"))
        (start, *_), (end,) = (
            [getattr(each, kind) for each in records if each.HasField(kind)] for kind in ("run", "exit")
        )
        assert (start.run_group, start.display_name, end.exit_code) == ("sweep", name, code)
        ids.add(start.run_id)
    assert len(ids) == 2


def online(port, tmp_path, key):
    login = {"WANDB_API_KEY": "a" * 40} if key else {}
    return {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{port}", "HOME": str(tmp_path), **login}


@pytest.mark.parametrize("key", [False, True], ids=["no login", "no network"])
def test_wandb_goes_offline_with_one_notice(toy, tmp_path, key):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        options = ("tracker=wandb", QUIET, "tracker.wandb.timeout=2")
        output = cli(
            "experiment=toy", "hydra.run.dir=run", *options, env=online(closed.getsockname()[1], tmp_path, key)
        )
    assert len([line for line in output.splitlines() if "wandb" in line]) == 1, output
    assert "wandb is offline" in output
    assert wandb_history("run")[-1]["step"] == 20


def test_an_outage_in_the_middle_does_not_hold_up_the_run(toy, tmp_path):
    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            project = {"name": "p", "entity": {"name": "e"}}
            data = {"viewer": {"entity": "e", "username": "e", "id": "1"}, "model": None}
            data["upsertBucket"] = {
                "bucket": {"id": "1", "name": "n", "displayName": "n", "project": project},
                "inserted": True,
            }
            body = json.dumps({"data": data}).encode()
            self.send_response(503 if waiting() else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        options = ("tracker=wandb", QUIET, "tracker.wandb.timeout=5", "task.fault=wait")
        command = Command(
            "experiment=toy", "hydra.run.dir=run", *options, env=online(server.server_port, tmp_path, True)
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command.until(waiting)
        heal()
        output = command.wait(0, 40).output
        server.shutdown()
    assert "wandb is offline" not in output
    (notice,) = [line for line in output.splitlines() if "wandb" in line]
    assert "wandb sync run/wandb/latest-run" in notice
    assert result()["step"] == 20
