"""The hyperparameter view, as TensorBoard's own reader and plugin serve it."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from framework.trackers import TensorBoard, Tracking
from tests.jobs import result
from tests.processes import cli


def view(directory):
    """Each row's hyperparameters, metrics and status, by its run's folder."""
    reader = EventMultiplexer().AddRunsFromDirectory(directory)
    reader.Reload()
    plugin = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(reader, directory)))
    query = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS", "STATUS_FAILURE"], "sliceSize": 100}
    response = Client(plugin.get_plugin_apps()["/session_groups"]).post(data=json.dumps(query))
    return {
        group["name"].removesuffix("/tensorboard"): (
            group["hparams"],
            {each["name"]["tag"]: each["value"] for each in group["metricValues"]},
            group["sessions"][0]["status"],
        )
        for group in response.json["sessionGroups"]
    }


def start(directory, hyperparameters, loss, status):
    Path(directory).mkdir(parents=True, exist_ok=True)
    tracker = TensorBoard()
    tracker.open(Tracking(Path(directory), 0, hyperparameters, None))
    tracker.write(1, {"loss": loss})
    tracker.close(status)


def test_a_continued_sweep_shows_each_job_once_with_its_latest_settings():
    cli("-m", "optimizer.lr=1e-3,1e-2", "duration=4", "hydra.sweep.dir=s")
    cli("resume=s", "duration=8")
    rows = view("s")
    assert set(rows) == {"optimizer.lr-0.001", "optimizer.lr-0.01"}
    for name, (settings, metrics, status) in rows.items():
        assert (settings["optimizer.lr"], settings["duration"]) == (float(name.split("-")[1]), 8)
        assert metrics["val/loss"] == pytest.approx(result(f"s/{name}")["metrics"]["val/loss"])
        assert status == "STATUS_SUCCESS"


def test_jobs_of_the_same_name_stay_apart_and_a_fresh_start_replaces_a_failed_one():
    start("outputs/a/job", {"lr": 9, "old": True}, 9.0, "failed")
    start("outputs/a/job", {"lr": 1, "betas": [0.9], "limit": None}, 0.5, "interrupted")
    start("outputs/b/job", {"lr": 2, "flag": True}, 0.25, "failed")
    assert view("outputs") == {
        "a/job": ({"lr": 1, "betas": "[0.9]"}, {"loss": 0.5}, "STATUS_UNKNOWN"),
        "b/job": ({"lr": 2, "flag": True}, {"loss": 0.25}, "STATUS_FAILURE"),
    }
