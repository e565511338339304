"""Sweeps through another of Hydra's launchers, with joblib's as the example."""

import subprocess
import sys

import pytest
from omegaconf import OmegaConf

from framework import RunError
from framework.config.job import Job
from framework.launch.plugin import PluginLauncher
from tests.jobs import assert_weights, result
from tests.launch.orders import PROBE, order, starts
from tests.processes import cli

pytestmark = pytest.mark.usefixtures("probe")
JOBLIB = ("-m", PROBE, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep")


def interpreter(*arguments):
    """A forked command would wait at its end for joblib's idle workers."""
    return subprocess.run([sys.executable, "-m", "framework.run", *arguments], timeout=150).returncode


def test_each_job_has_a_fresh_process_whose_death_harms_no_other(capfd):
    order("SIGKILL", seed=0)
    assert interpreter(*JOBLIB, "seed=0,1,2") == 1
    output = capfd.readouterr().out
    assert (output.count("seed-0 failed: "), output.count("seed-1 completed, ")) == (1, 1)
    assert "SIGKILL" in result("sweep/seed-0")["reason"]
    assert [(starts(seed), result(f"sweep/seed-{seed}")["status"]) for seed in (1, 2)] == [(1, "completed")] * 2

    order("raise", seed=0)
    assert interpreter("resume=sweep", "sweep.retries=1") == 0
    assert [starts(seed) for seed in range(3)] == [3, 1, 1]
    cli(PROBE, "hydra.run.dir=plain")
    assert_weights("sweep/seed-0", "plain")


@pytest.mark.parametrize("option", ["sweep.fail_fast=true", "sweep.jobs=2"])
def test_options_that_it_cannot_honour_are_refused(option):
    assert option.partition("=")[0] in cli(*JOBLIB, option, status=2)


def test_it_says_that_it_cannot_stop_a_job():
    launcher = PluginLauncher(OmegaConf.create({"hydra": {"launcher": {"_target_": "some.Launcher"}}}))
    with pytest.raises(RunError, match=r"some\.Launcher cannot stop a job"):
        launcher.stop(launcher.start([Job({})]))
