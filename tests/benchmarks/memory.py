"""Peak memory of a rank under DDP and FSDP, and memory over a long run.

Each layout builds a GPT of 101 M parameters on 4 ranks, loads weights into it, trains with AdamW, saves
twice and exports. The figure is the kernel's record of peak resident memory, Python and torch included.
"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from framework import Data, NextToken, Runner
from framework.distributed.memory import allow_allocator_tuning
from framework.experiments.shakespeare.gpt import GPT
from framework.parallel import DDP, FSDP
from tests.benchmarks import models, trainers
from tests.benchmarks.harness import Sample, compare, isolated, now
from tests.benchmarks.steps import MLP

RANKS, VOCABULARY, CONTEXT = 4, 2048, 32
LAYOUTS = {"ddp": DDP, "fsdp": FSDP}
MODEL = partial(GPT, VOCABULARY, CONTEXT, width=640, layers=20, heads=10)


def _status(field):
    """In KiB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(folder, layout, rank):
    allow_allocator_tuning()  # as the command line does
    dist.init_process_group("gloo", f"file://{folder}/{layout}.store", world_size=RANKS, rank=rank)
    tokens = torch.randint(VOCABULARY, (32, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    data = Data([{"tokens": row[:-1], "labels": row[1:]} for row in tokens], batch_size=RANKS)
    settings = {"duration": 3, "checkpoint_every": 2, "trackers": [], "device": "cpu", "threads": 1}
    settings |= {"source": folder / "source.safetensors", "directory": folder / layout}
    result = Runner(MODEL, NextToken(), data, parallel=LAYOUTS[layout](), **settings).run()
    assert result.status == "completed" and (folder / layout / "weights").is_dir()
    # Not getrusage, whose peak includes that of the process that started this one.
    peak = _status("VmHWM")
    (folder / f"{layout}.{rank}.peak").write_text(str(peak))
    dist.destroy_process_group()


def measure(folder, layout):
    """Each rank's peak in MiB. Ranks are started afresh, because forked ones would not count what they share."""
    command = [sys.executable, "-m", "tests.benchmarks.memory", str(folder), layout]
    place = {
        "cwd": Path(__file__).parents[2],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.DEVNULL,
    }
    ranks = [subprocess.Popen([*command, str(rank)], **place) for rank in range(RANKS)]
    if any([rank.wait() for rank in ranks]):  # noqa: C419
        raise RuntimeError(f"A rank failed under {layout}.")
    return [round(int((folder / f"{layout}.{rank}.peak").read_text()) / 1024) for rank in range(RANKS)]


def memory(options):
    def peak(layout):
        return Sample(max(measure(Path(folder), layout)))

    with tempfile.TemporaryDirectory() as folder:
        isolated(lambda: save_file(MODEL().state_dict(), Path(folder, "source.safetensors")))
        contenders = {layout: partial(peak, layout) for layout in LAYOUTS}
        compare("Peak memory of a rank: 101 M parameters, 4 CPU ranks", contenders, options, "MiB", rounds=1)


def flat(options, steps=200_000, parts=10):
    def train_long():
        allow_allocator_tuning()
        marks, calls = [], itertools.count(1)

        def loss(model, batch):
            if next(calls) % (steps // parts) == 0:
                marks.append((now(), _status("VmRSS") / 1024))
            return models.mean_loss(model, batch)

        trainers.framework(replace(MLP, steps=steps, device=options.device), loss)
        return marks

    marks = isolated(train_long)
    print(f"\nThe MLP over {steps:,} steps")
    for part, ((began, _), (ended, resident)) in enumerate(itertools.pairwise(marks), 2):
        print(
            f"  step {part * steps // parts:>7,}  {(ended - began) / (steps // parts) * 1e3:.3f} ms  {resident:.1f} MiB"
        )


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
