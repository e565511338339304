"""What an interpolation reads from the environment is not written down."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.processes import cli


@pytest.mark.parametrize("sweep", [False, True])
def test_secrets_reach_no_file(toy, sweep):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", *arguments], check=True, capture_output=True
        )

    Path(".env").write_text("KEY=old\n")
    Path("secrets.py").write_text("KEY = 'old'\n")
    Path(".gitignore").write_text("private.py\nrun\n")
    git("init")
    git("remote", "add", "origin", "https://me:hunter2-in-remote@example.org/repo.git")
    git("add", ".")
    git("commit", "-m", "first")
    for name in (".env", "secrets.py", "private.py"):
        Path(name).write_text("KEY = 'hunter2-in-file'\n")
    (toy / "beside.txt").write_text("an honest change")
    arguments = ["model.note='a ${oc.env:TOKEN}'", "task.fault=raise", "task.at=15", "tracker=[tensorboard,csv,wandb]"]
    place = ["-m", "hydra.sweep.dir=run"] if sweep else ["hydra.run.dir=run"]
    cli(
        "experiment=toy",
        *arguments,
        "tracker.wandb.settings.x_disable_stats=true",
        *place,
        env={"TOKEN": "hunter2-in-env"},
        status=1,
    )
    written = [path for path in Path("run").rglob("*") if path.is_file()]
    assert len(written) > 10
    assert [path for path in written if b"hunter2" in path.read_bytes()] == []
    state = json.loads(next(Path("run").rglob("environment.json")).read_text())["git"]
    assert (state["remote"], len(state["commit"])) == ("https://example.org/repo.git", 40)
    assert "+an honest change" in state["diff"]
