"""Peak memory of a rank under DDP and FSDP: `python -m tests.benchmarks.memory`.

Each layout builds a GPT of 101 M parameters on 4 ranks, loads weights into it, trains with AdamW, saves
twice and exports. The figure is the kernel's record of peak resident memory, Python and torch included.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from framework import Data, NextToken, Runner
from framework.experiments.shakespeare.gpt import GPT
from framework.parallel import DDP, FSDP

RANKS, VOCABULARY, CONTEXT = 4, 2048, 32
LAYOUTS = {"ddp": DDP, "fsdp": FSDP}
MODEL = partial(GPT, VOCABULARY, CONTEXT, width=640, layers=20, heads=10)


def train(folder, layout, rank):
    dist.init_process_group("gloo", f"file://{folder}/{layout}.store", world_size=RANKS, rank=rank)
    tokens = torch.randint(VOCABULARY, (32, CONTEXT + 1), generator=torch.Generator().manual_seed(0))
    data = Data([{"tokens": row[:-1], "labels": row[1:]} for row in tokens], batch_size=RANKS)
    settings = {"duration": 3, "checkpoint_every": 2, "trackers": [], "device": "cpu", "threads": 1}
    settings |= {"source": folder / "source.safetensors", "directory": folder / layout}
    result = Runner(MODEL, NextToken(), data, parallel=LAYOUTS[layout](), **settings).run()
    assert result.status == "completed" and (folder / layout / "weights").is_dir()
    # Not getrusage, whose peak includes that of the process that started this one.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    (folder / f"{layout}.{rank}.peak").write_text(peak)
    dist.destroy_process_group()


def measure(folder, layout):
    """Each rank's peak in MiB. Ranks are started afresh, because forked ones would not count what they share."""
    command = [sys.executable, "-m", "tests.benchmarks.memory", str(folder), layout]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": sys.stderr}
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(RANKS)]
    if any([rank.wait() for rank in ranks]):  # noqa: C419
        raise RuntimeError(f"A rank failed under {layout}.")
    return [round(int((folder / f"{layout}.{rank}.peak").read_text()) / 1024) for rank in range(RANKS)]


def run() -> list[dict]:
    with tempfile.TemporaryDirectory() as name:
        state = MODEL().state_dict()
        save_file(state, Path(name, "source.safetensors"))
        count = sum(tensor.numel() for tensor in state.values())
        peaks = {layout: measure(Path(name), layout) for layout in LAYOUTS}
    return [
        {
            "layout": layout,
            "parameters": count,
            "peak_mib_by_rank": each,
            "share_of_ddp": round(max(each) / max(peaks["ddp"]), 3),
        }
        for layout, each in peaks.items()
    ]


if __name__ == "__main__":
    if sys.argv[1:]:
        train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    else:
        print(*map(json.dumps, run()), sep="\n")
