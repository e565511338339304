"""Runs whose ranks torchrun starts and restarts."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

import framework.run
from tests.jobs import assert_weights, rows
from tests.launch.orders import PROBE, order, starts
from tests.processes import Command, cli

pytestmark = pytest.mark.usefixtures("probe")
TORCHRUN = ("--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


@pytest.mark.parametrize("directory", [["hydra.run.dir=outputs/probe/named"], []], ids=["named", "new"])
def test_a_killed_rank_is_restarted_and_the_run_ends_as_if_undisturbed(directory):
    order("SIGKILL", rank=1)
    cli(*TORCHRUN, "--max-restarts=1", "-m", "framework.run", PROBE, *directory, module="torch.distributed.run")
    assert (starts(rank=0), starts(rank=1)) == (2, 2)
    (run,) = Path("outputs/probe").iterdir()
    assert [row["step"] for row in rows(run, "train/loss")] == list(range(1, 13))
    cli(PROBE, "ranks=2", "hydra.run.dir=plain")
    assert_weights(run, "plain")


def main():
    """The command line, which then says whether it has left a process group behind."""
    status = framework.run.main()
    print(f"connected: {dist.is_initialized()}")
    return status


def test_ranks_that_agree_on_a_new_directory_leave_no_process_group_behind():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    ranks = [Command(PROBE, env={"WORLD_SIZE": "2", "RANK": rank, **shared}, module=__name__) for rank in "01"]
    outputs = [rank.wait(0, timeout=60).output for rank in ranks]
    assert all("connected: False" in output for output in outputs)
    assert len(list(Path("outputs/probe").iterdir())) == 1


def test_restarts_on_several_machines_need_a_named_directory():
    agent = {"TORCHELASTIC_MAX_RESTARTS": "3", "GROUP_WORLD_SIZE": "2"}
    assert "set hydra.run.dir" in cli(PROBE, env=agent, status=2)


def test_ranks_meet_again_though_their_agents_count_restarts_differently():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    order("SIGTERM")
    for counts, status in [("00", 75), ("01", 0)]:
        own = [{"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": count} for rank, count in enumerate(counts)]
        ranks = [Command(PROBE, "hydra.run.dir=run", env={"WORLD_SIZE": "2", **shared, **each}) for each in own]
        with ExitStack() as stack:
            for rank in ranks:
                stack.callback(rank.wait, status, timeout=60)
