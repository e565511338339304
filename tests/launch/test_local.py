"""The default launcher's sharing of this machine."""

import subprocess
import sys
from pathlib import Path

import pytest

from framework.config.job import Job
from framework.launch.local import LocalLauncher


@pytest.mark.parametrize(
    ("wanted", "ranks", "expected"), [(None, 1, ["3", "5", "6"]), (5, 1, ["3", "5", "6", "3", "5"]), (None, 2, ["35"])]
)
def test_gpus_go_to_the_least_busy(monkeypatch, wanted, ranks, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    given = []
    monkeypatch.setattr("framework.launch.local.Child", lambda work: given.append("".join(work.args[-1])))
    jobs = [Job({"device": "auto", "ranks": ranks}, directory=Path(str(number))) for number in range(9)]
    LocalLauncher(None, jobs, wanted).start(jobs)
    assert given == expected


def test_the_parent_loads_the_compiler_only_for_jobs_that_need_it():
    script = """
import sys
from framework.launch.processes import preload
for compiled in (False, True):
    preload({"ranks": 1, "compile": compiled, "optimizer._target_": "torch.optim.AdamW"})
    print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
