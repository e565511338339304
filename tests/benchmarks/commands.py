"""Whole commands: starting, sweeping and reporting."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.benchmarks import models, trainers
from tests.benchmarks.harness import ROOT, Sample, command, compare, isolated, python


def in_scratch(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        return function(Path(folder), *arguments)


def start(options):
    def ours(folder):
        halting = "model._target_=tests.benchmarks.models.halting"
        return Sample(command("experiment=mlp", halting, f"device={options.device}", f"hydra.run.dir={folder}"))

    def peer(folder, name):
        job = f"trainers.Job(models.halting, models.points, 64, 500, {options.device!r})"
        return Sample(
            python("-c", f"from tests.benchmarks import models, trainers; trainers.{name}({job}, False)", cwd=folder)
        )

    contenders = {"framework": partial(in_scratch, ours)}
    contenders |= {name: partial(in_scratch, peer, name) for name in ("plain", "accelerate", "lightning")}
    contenders["import torch"] = lambda: Sample(python("-c", "import os, torch; os._exit(0)"))
    contenders["framework --help"] = lambda: Sample(command("--help"))
    contenders["the default job, to its end"] = partial(
        in_scratch, lambda folder: Sample(command(f"hydra.run.dir={folder}"))
    )
    compare("From the command to the end of the first step", contenders, options, "s")


def sweep(options, jobs=16):
    def ours(folder):
        seconds = command(
            "-m", "experiment=mlp", f"seed=range({jobs})", f"device={options.device}", f"hydra.sweep.dir={folder}"
        )
        trained = [partial(trainers.exported, models.mlp, folder / f"seed-{seed}") for seed in range(jobs)]
        return Sample(
            seconds, isolated(lambda: statistics.mean(trainers.score(each(), models.points(), 64) for each in trained))
        )

    def lightning(folder, launcher, tuned):
        settings = (
            f"+seed=range({jobs})",
            f"+tuned={tuned}",
            f"+device={options.device}",
            f"hydra/launcher={launcher}",
        )
        seconds = python("-m", "tests.benchmarks.lightning_app", "-m", *settings, f"hydra.sweep.dir={folder}")
        return Sample(seconds, statistics.mean(float((folder / str(job) / "loss").read_text()) for job in range(jobs)))

    contenders = {"framework": partial(in_scratch, ours)}
    for launcher in ("basic", "joblib"):
        contenders[f"lightning, {launcher}"] = partial(in_scratch, lightning, launcher, False)
        contenders[f"lightning, {launcher}, tuned"] = partial(in_scratch, lightning, launcher, True)
    compare(f"A sweep of {jobs} MLP jobs of 500 steps", contenders, options, "s", rounds=3)


def _tiny_sweep(folder, jobs):
    """The seconds, and the parent's peak memory in MiB."""
    arguments = ["-m", "experiment=mlp", f"seed=range({jobs})", "duration=10", "data.train.count=64", "device=cpu"]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "framework.run", *arguments, f"hydra.sweep.dir={folder}"],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None:
            _, found, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
            peak = int(rest.split()[0]) if found else peak
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"The sweep ended with status {process.returncode}.")
    return time.perf_counter() - began, peak / 1024


def long_sweep(options):
    """And the report on it."""
    with tempfile.TemporaryDirectory() as name:

        def per_job(jobs):
            shutil.rmtree(Path(name, str(jobs)), ignore_errors=True)
            seconds, peak = _tiny_sweep(Path(name, str(jobs)), jobs)
            return Sample(seconds / jobs, note=f"the parent peaks at {peak:.0f} MiB")

        def report(jobs):
            return Sample(python("-m", "framework.report", Path(name, str(jobs)), cwd=name))

        sizes = {f"{jobs:,} jobs": jobs for jobs in (100, 1000)}
        compare(
            "A sweep's time for each job", {key: partial(per_job, n) for key, n in sizes.items()}, options, rounds=1
        )
        compare(
            "python -m framework.report", {key: partial(report, n) for key, n in sizes.items()}, options, "s", rounds=3
        )
