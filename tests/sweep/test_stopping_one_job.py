"""Stopping or pausing one job of a real sweep, and starting it again.

The command is an ordinary one, except that a policy of this file drives its scheduler.
"""

import os

import pytest

from framework.sweep.scheduler import SweepScheduler
from tests.jobs import assert_weights, rows
from tests.launch.orders import PROBE, held, order, starts
from tests.processes import cli

pytestmark = [pytest.mark.usefixtures("probe"), pytest.mark.parametrize("launcher", ["fork", "submitit_local"])]
SWEEP = ("-m", PROBE, "hydra.sweep.dir=sweep", "sweep.retries=1", "sweep.fail_fast=true", "threads=1")


def main():
    import framework.run

    SweepScheduler.run = globals()[os.environ["POLICY"]]
    return framework.run.main()


def drive(policy, *arguments):
    return cli(*SWEEP, *arguments, module=__name__, env={"POLICY": policy.__name__})


def assert_as_if_undisturbed(folder, *arguments):
    cli(PROBE, *arguments, "threads=1", "hydra.run.dir=plain")
    assert_weights(f"sweep/{folder}", "plain")
    assert rows(f"sweep/{folder}") == rows("plain")


def stop_the_first_job(scheduler):
    while not (held(0) and held(1)):
        assert scheduler.advance() == []
    job = scheduler.running["seed-0"]
    scheduler.stop(job)
    while not (results := scheduler.advance()):
        pass
    assert [(each.directory.name, each.status, each.step) for each in results] == [("seed-0", "interrupted", 5)]
    assert list(scheduler.running) == ["seed-1"]
    for seed in (0, 1):
        order("hold", seed).unlink()
    scheduler.submit(job)
    while scheduler.busy:
        scheduler.advance()


def test_a_stopped_job_saves_and_goes_on_exactly_while_the_other_runs_on(launcher):
    order("hold", seed=0)
    order("hold", seed=1)
    drive(stop_the_first_job, f"hydra/launcher={launcher}", "seed=0,1", "sweep.jobs=2")
    assert (starts(0), starts(1)) == (2, 1)
    assert_as_if_undisturbed("seed-0", "seed=0")
