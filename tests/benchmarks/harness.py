"""Running contenders in turn, each in fresh processes, and printing their medians and ratios."""

import gc
import os
import pickle
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.processes import FORK

ROOT = Path(__file__).parents[2]
_SCALES = {"ms": 1e3, "s": 1, "MiB": 1}


@dataclass
class Options:
    device: str = "cpu"
    rounds: int = 5
    corpus: Path | None = None
    peak_tflops: float | None = None
    only: str = ""  # a pattern for the names of the contenders to run


@dataclass
class Sample:
    value: float  # in seconds, unless the table's unit is not a time
    loss: float | None = None
    note: str = ""


def threads(ranks=1):
    return max(1, len(os.sched_getaffinity(0)) // ranks)


def isolated(function, ranks=1):
    """Rank 0's result of `function()`, run in a scratch folder by processes that look started by torchrun."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
        probe.close()

        def main(rank):
            os.chdir(folder)
            with open("output", "ab") as output:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
            if ranks > 1:
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, **meeting}
                os.environ.update({name: str(value) for name, value in place.items()})
            torch.set_num_threads(threads(ranks))
            gc.freeze()  # or every contender would pay for the others' imports
            try:
                Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function()))
            except BaseException:
                traceback.print_exc()
                os._exit(1)

        sys.stdout.flush()
        processes = [FORK.Process(target=main, args=(rank,)) for rank in range(ranks)]
        for process in processes:
            process.start()
        while any(each.is_alive() for each in processes) and not any(each.exitcode for each in processes):
            next((each for each in processes if each.is_alive()), processes[0]).join(1)
        for process in processes:
            process.kill()
            process.join()
        if any(process.exitcode for process in processes):
            raise RuntimeError(Path(folder, "output").read_text())
        return pickle.loads(Path(folder, "0.result").read_bytes())


def python(*arguments, cwd=ROOT):
    """The seconds that a whole command takes."""
    began = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    ended = subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True)
    if ended.returncode:
        raise RuntimeError(f"{arguments} ended with status {ended.returncode}:\n{ended.stderr.decode()}")
    return time.perf_counter() - began


def command(*overrides):
    """The seconds that `python -m framework.run` takes, in a project that has the experiment `mlp`."""
    return python("-m", "framework.run", *overrides, cwd=Path(__file__).parent)


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(title, contenders, options, unit="ms", tolerance=0.03, rounds=None):
    """Each contender gives a Sample. Ratios are to the first; losses must agree within `tolerance`."""
    first, *others = contenders
    names = [first, *(name for name in others if re.search(options.only, name))]
    samples = {name: [] for name in names}
    for _ in range(min(rounds or options.rounds, options.rounds)):
        for name in names:
            samples[name].append(contenders[name]())
    medians = {name: statistics.median(sample.value for sample in each) for name, each in samples.items()}
    print(f"\n{title} ({unit}, median and range of {len(samples[first])})")
    for name, each in samples.items():
        low, *_, high = sorted(sample.value * _SCALES[unit] for sample in each * 2)
        loss = "" if each[-1].loss is None else f"loss {each[-1].loss:.4f}"
        figures = f"{medians[name] * _SCALES[unit]:9.4g}  {f'{low:.4g} to {high:.4g}':<18}"
        print(f"  {name:<40}{figures}{medians[name] / medians[first]:6.2f}×  {loss}  {each[-1].note}".rstrip())
    sys.stdout.flush()
    losses = [sample.loss for each in samples.values() for sample in each if sample.loss is not None]
    if losses and tolerance is not None and not max(losses) <= min(losses) * (1 + tolerance):
        raise RuntimeError(
            f"The contenders did not do the same work: their losses span {min(losses)} to {max(losses)}."
        )
    return medians
