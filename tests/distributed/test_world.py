"""The collectives, and what a run leaves behind of its process groups."""

import gc
import os
import socket
from functools import partial

import pytest
import torch
import torch.distributed as dist

from framework import RunError
from framework.compat.torch_distributed import get_timeout
from framework.core.tensors import full_tensor
from framework.distributed.world import World, joined
from framework.parallel import DDP, FSDP
from tests.jobs import assert_weights, weights
from tests.parallel.layouts import LAYOUTS, Stack, job
from tests.processes import FORK, on_ranks, process_groups

CPU = torch.device("cpu")


def test_values_of_any_size_are_gathered_and_tensors_of_any_size_summed():
    def main():
        world = World(CPU)
        for length in (0, 1020, 5000):  # The pickles fit the first message on all ranks, on some, and on only one.
            assert world.all_gather_object("x" * length * world.rank) == ["", "x" * length, "x" * 2 * length]
        for length in (3, 2**18):
            assert torch.equal(world.all_reduce(torch.full((length,), world.rank + 1.0)), torch.full((length,), 6.0))

    on_ranks(3, main)


def test_a_failure_on_one_rank_is_raised_on_all():
    def main():
        world = World(CPU)

        def fail_on_rank1():
            if world.rank == 1:
                raise RunError("The disk is full.")

        with pytest.raises(RunError, match="The disk is full"):
            world.run_on_all_ranks(fail_on_rank1)

    on_ranks(2, main)


def test_runs_in_the_callers_process_group_leave_no_groups_or_threads():
    def state():
        gc.collect()
        return process_groups(), len(os.listdir("/proc/self/task")), get_timeout(dist.group.WORLD, CPU)

    layouts = {"ddp": DDP(), "fsdp": FSDP(), "pipeline": LAYOUTS[4]["fsdp-pipeline"]}
    layouts |= dict.fromkeys(["tensor", "tensor-again"], LAYOUTS[4]["fsdp-tensor"])  # DTensor caches by equal meshes.

    def main():
        before = state()
        for name, parallel in layouts.items():
            job(name, parallel, partial(Stack, tied=True), steps=1).run()
            assert state() == before, name

    on_ranks(4, main)
    assert_weights("tensor-again", "tensor")


def test_a_model_that_the_caller_gave_keeps_the_groups_that_it_is_sharded_over():
    def main():
        model = Stack()
        job("run", LAYOUTS[4]["hsdp"], model, steps=1).run()
        assert torch.equal(full_tensor(model.head.weight), weights()["head.weight"])
        block = model.blocks[0]
        assert block(torch.zeros(2, 7, dtype=torch.float64)).isfinite().all()

    on_ranks(4, main)


def test_a_default_group_that_a_run_formed_is_destroyed_only_after_success():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def main(rank):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank))
        # Holding the store keeps rank 0's server up, and so the same, for both attempts.
        _server = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False, multi_tenant=True)
        with joined("cpu", 60) as world:
            assert world.all_gather_object(rank) == [0, 1]
        assert not dist.is_initialized()
        with pytest.raises(RunError), joined("cpu", 60):
            raise RunError("A step failed.")
        dist.barrier()
        os._exit(0)

    processes = [FORK.Process(target=main, args=(rank,), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(90)
    assert [process.exitcode for process in processes] == [0, 0]


@pytest.mark.gpu
def test_the_current_gpu_is_put_back():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def main():
        with joined("cuda:1", 60):
            inside = torch.cuda.current_device()
        return inside, torch.cuda.current_device()

    assert on_ranks(1, main) == [(1, 0)]
