"""A user's own experiment, for tests of the command line. `task.fault` makes it misbehave."""

import json
from pathlib import Path

CONFIG = """\
model: {_target_: experiments.toy.toy.Model, width: 8}
task: {_target_: experiments.toy.toy.Task}
data:
  train: {_target_: experiments.toy.toy.Points, count: 30}
  val: {_target_: experiments.toy.toy.Points, count: 9}
  batch_size: 6
optimizer: {lr: 1e-2}
duration: 20
evaluate: {every: 50%}
"""

CODE = '''\
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

SCALE = 1.0
assert Path(__file__).with_name("beside.txt").exists()


class Model(nn.Sequential):
    def __init__(self, width: int, note=None):
        assert torch.get_default_dtype() == torch.float32
        super().__init__(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 2))


class Points:
    def __init__(self, count: int):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(4) + np.random.rand() + random.random()
        return self.inputs[index] + 0.1 * noise, int(self.inputs[index, 0] > 0)


class Task:
    """At its `at`-th call on one rank, does `fault`. A file named `healed` turns that off."""

    def __init__(self, fault: str = "", at: int = 5, rank: int = 0):
        self.fault, self.left = fault, at if int(os.environ.get("RANK", 0)) == rank else -1

    def __call__(self, model, batch):
        if model.training:
            self.left -= 1
            if self.left == 0 and not Path("healed").exists():
                self.misbehave()
        return SCALE * nn.functional.cross_entropy(model(batch[0]), batch[1])

    def misbehave(self):
        if self.fault == "raise":
            raise ValueError("the task broke " + os.environ.get("TOKEN", ""))
        if self.fault == "exit":
            sys.exit(0)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "dtype":
            torch.set_default_dtype(torch.float16)
        if self.fault == "wait":
            Path(f"waiting-{os.getpid()}").touch()
            while not Path("healed").exists():
                time.sleep(0.01)
'''


def write_toy(config=CONFIG, name="toy"):
    folder = Path("experiments", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
    if name == "toy":
        (folder / "toy.py").write_text(CODE)
        (folder / "beside.txt").write_text("data")
    return folder


def waiting():
    """The processes that are held in the task, by `task.fault=wait`."""
    return [int(path.name.partition("-")[2]) for path in Path().glob("waiting-*")]


def heal():
    Path("healed").touch()


def logged_step(directory="run"):
    path = Path(directory, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


def files(directory):
    """Every file with its content and time, to show that nothing changed."""
    found = (path for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in found}
