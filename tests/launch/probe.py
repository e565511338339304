"""An experiment that tests can disturb without changing its config. It is copied to experiments/probe/."""

import math
import os
import signal
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from framework.distributed.signals import interruption

steps = 0  # in this process


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))


def points(count):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


def task(model, batch, seed, score=None):
    """`score`, if given, is the validation loss. It may also be `raise`, or `invalid` for NaN."""
    global steps
    loss = F.cross_entropy(model(batch[0]), batch[1])
    if not model.training:
        return loss if score is None else loss * 0 + (math.nan if score == "invalid" else score)
    steps += 1
    order = Path("orders", f"{seed}-{os.environ.get('RANK', 0)}")
    if steps == 1:
        with Path("starts").open("a") as file:
            file.write(f"{order.name}\n")
    if steps == 5 and order.exists():
        obey(order)
    if score == "raise":
        raise ArithmeticError("a bad trial")
    return loss


def obey(order):
    what = order.read_text()
    if what == "hold":
        order.with_suffix(".held").touch()
        while order.exists() and not interruption.reason:
            time.sleep(0.02)
        return
    if what == "meet":  # only jobs that run side by side get past this
        order.with_suffix(".held").touch()
        while len(list(order.parent.glob("*.held"))) < 2:
            time.sleep(0.02)
        return
    order.unlink()
    if what == "raise":
        raise ArithmeticError("as ordered")
    os.kill(os.getppid() if what.endswith("parent") else os.getpid(), signal.Signals[what.split()[0]])
    while what.endswith("parent") and not interruption.reason:
        time.sleep(0.02)
