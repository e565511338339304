"""Stopping or pausing one job of a real sweep, and starting it again.

The command is an ordinary one, except that a policy of this file drives its scheduler.
"""

import pytest

from framework.sweep.scheduler import SweepScheduler
from tests.jobs import assert_weights, rows, saved_steps
from tests.launch.orders import PROBE, held, order, starts
from tests.processes import cli

pytestmark = pytest.mark.usefixtures("probe")


def main():
    import framework.run

    SweepScheduler.run = stop_then_pause_then_finish
    return framework.run.main()


def next_result(scheduler):
    while not (results := scheduler.advance()):
        pass
    (result,) = results
    return result


def stop_then_pause_then_finish(scheduler):
    """Both jobs hold at step 5. The second is held there for as long as the first is stopped and paused."""
    while not (held(0) and held(1)):
        assert scheduler.advance() == []
    job = scheduler.running["seed-0"]
    scheduler.stop(job)
    stopped = next_result(scheduler)
    assert (stopped.directory.name, stopped.status, stopped.step) == ("seed-0", "interrupted", 5)

    order("hold", seed=0).unlink()
    scheduler.submit(job, pause_at=7)
    paused = next_result(scheduler)
    assert (paused.paused, paused.step, saved_steps(job.directory)[-1]) == (True, 7, 7)
    assert list(scheduler.running) == ["seed-1"]

    order("hold", seed=1).unlink()
    scheduler.submit(job)
    while scheduler.busy:
        scheduler.advance()


@pytest.mark.parametrize(("launcher", "ranks"), [("fork", 1), ("fork", 2), ("submitit_local", 1)])
def test_a_job_that_is_stopped_and_paused_ends_as_if_undisturbed_while_the_other_runs_on(launcher, ranks):
    order("hold", seed=0)
    order("hold", seed=1)
    run = (PROBE, f"ranks={ranks}", "threads=1")
    # submitit starts jobs in batches when sweep.jobs is set, and the default launcher needs it on a single core.
    limit = "sweep.jobs=2" if launcher == "fork" else "sweep.jobs=null"
    sweep = (f"hydra/launcher={launcher}", limit, "sweep.retries=1", "sweep.fail_fast=true", "hydra.sweep.dir=sweep")
    assert "seed-0 paused at step 7" in cli("-m", *run, "seed=0,1", *sweep, module=__name__)
    assert (starts(seed=0), starts(seed=1)) == (3, 1)
    cli(*run, "hydra.run.dir=plain")
    assert_weights("sweep/seed-0", "plain")
    assert rows("sweep/seed-0") == rows("plain")
