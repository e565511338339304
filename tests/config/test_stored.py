"""What `resume` and `source` take from a stored run."""

import json
from pathlib import Path

import pytest

from framework import ConfigError
from framework.config.instantiate import instantiate
from framework.config.stored import run_directory
from framework.data import Text
from tests.config.helpers import job
from tests.jobs import result
from tests.processes import cli

pytestmark = pytest.mark.usefixtures("small")


@pytest.mark.parametrize("key", ["resume", "source"])
def test_a_folder_of_runs_is_not_taken_for_the_run_above_it(key):
    for run in (Path(), Path("outputs/small/monday")):
        run.mkdir(parents=True, exist_ok=True)
        (run / "environment.json").write_text("{}")
    with pytest.raises(ConfigError, match=f"the latest: {key}=outputs/small/monday"):
        job(f"{key}=outputs/small")
    assert run_directory(Path("outputs/other")) == Path("outputs/other")
    assert run_directory(Path("checkpoints/step-000001")) == Path()


def test_a_sweep_as_the_source_is_its_best_run_and_no_source_is_pointed_out():
    data = ("experiment=small", "data.val=${data.train}", "tracker=none")
    cli("-m", *data, "optimizer.lr=1e-4,1e-2,1e-3", "hydra.sweep.dir=sweep")
    scores = {
        path.parent.name: json.loads(path.read_text())["best"]["value"] for path in Path().glob("sweep/*/result.json")
    }
    assert min(scores, key=scores.get) == "optimizer.lr-0.01"
    assert "No source" not in cli("mode=evaluate", "source=sweep", "hydra.run.dir=scored")
    assert result("scored")["metrics"]["val/loss"] == pytest.approx(scores["optimizer.lr-0.01"])
    assert "Warning: No source is set" in cli("mode=evaluate", *data)


def test_other_text_keeps_the_numbers_of_the_characters_that_were_trained_on():
    for name, text in {"a.txt": "abcd", "b.txt": "dcb", "c.txt": "wxyz"}.items():
        Path(name).write_text(text * 30)
    assert Text("b.txt", 3, vocabulary="a.txt")[0]["tokens"].tolist() == [3, 2, 1]
    Path("experiments/small/config.yaml").write_text(
        "defaults: [{data: text}]\ndata: {path: a.txt, context: 3}\ntask: {_target_: framework.NextToken}\n"
        "model: {_target_: torch.nn.Embedding, num_embeddings: 4, embedding_dim: 4}"
    )
    assert instantiate(job("data.val.path=b.txt")).data().val[0]["tokens"].tolist() == [3, 2, 1]
    cli("experiment=small", "duration=1", "tracker=none", "hydra.run.dir=run")
    assert "lacks: 'wxyz'" in cli("mode=evaluate", "source=run", "data.path=c.txt", status=2)
    assert "exactly these: 'abcd'" in cli("experiment=small", "source=run", "data.path=c.txt", status=2)
    Path("a.txt").write_text("abce" * 30)
    assert "exactly these: 'abcd'" in cli("resume=run", "duration=2", status=2)
