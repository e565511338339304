"""wandb runs offline, or against a port of this machine that the test holds."""

import json
import os
import signal
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb

from framework.trackers import Wandb
from tests.jobs import classifying, result
from tests.processes import Command, cli, on_ranks
from tests.toy import heal, waiting
from tests.trackers.wandb_logs import QUIET, wandb_history, wandb_records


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


def track(directory, callbacks=(), **settings):
    tracker = Wandb(timeout=5, settings={"x_disable_stats": True, **settings})
    return classifying(directory, duration=2, trackers=[tracker], callbacks=callbacks).run()


def test_a_run_leaves_no_variable_thread_or_exit_hook_of_wandb_behind():
    def host_state():
        variables = {name: value for name, value in os.environ.items() if name.startswith("WANDB")}
        threads = [thread.name for thread in threading.enumerate() if "wandb" in thread.name.lower()]
        return variables, threads, sys.exit, sys.excepthook

    def host():
        before = host_state()
        for directory in ("first", "second"):
            track(directory)
            assert host_state() == before
        with pytest.raises(ValueError, match="misspelt"):
            track("refused", misspelt=True)
        assert host_state() == before

    on_ranks(1, host)
    assert wandb_history("second")[-1]["step"] == 2


def test_a_wandb_run_of_the_users_own_goes_on():
    def host():
        settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, silent=True)
        with wandb.init(dir="own", settings=settings) as own:
            track("run")
            own.log({"after": 1})
        wandb.teardown()

    Path("own").mkdir()
    on_ranks(1, host)
    assert wandb_history("own")[-1]["after"] == 1


def test_a_service_that_died_fails_neither_its_run_nor_the_next():
    class KillService:
        def on_step_done(self, event):
            if event.step == 1:
                (service,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
                os.kill(int(service), signal.SIGKILL)

    assert on_ranks(1, lambda: [track("first", [KillService()]).status, track("second").status]) == [["completed"] * 2]
    assert "wandb" in Path("first/run.log").read_text()
    assert wandb_history("second")[-1]["step"] == 2
