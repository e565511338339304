"""What people write first either works, or gets a message that says what to write."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from torch import nn

from framework import ConfigError
from framework.config.instantiate import instantiate, validate
from framework.config.job import compose_job
from framework.config.loader import ConfigLoader
from framework.config.stored import run_directory
from framework.data import Text
from tests.jobs import result
from tests.processes import cli

CODE = """
import torch

def pairs(count: int = 6):
    for index in range(count):
        yield torch.ones(4) * index, index % 3

def join(examples):
    return torch.utils.data.default_collate(examples)

def criterion(outputs, targets): ...
def swapped(batch, model): ...
"""
CONFIG = """\
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 3}
task:
  _target_: framework.Supervised
  criterion: {_target_: torch.nn.functional.cross_entropy, weight: [1, 2, 3]}
  metrics:
    accuracy: {_target_: framework.accuracy}
data:
  train: {_target_: experiments.first.code.pairs}
  collate: {_target_: experiments.first.code.join}
"""


@pytest.fixture(autouse=True)
def first(in_own_directory, monkeypatch):
    folder = Path("experiments/first")
    folder.mkdir(parents=True)
    files = {
        "config.yaml": CONFIG,
        "code.py": CODE,
        "broken.py": "\nnn.Linear",
        "sibling.py": "import helper",
        "helper.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "experiments"]:
        del sys.modules[name]


def job(*lines):
    """Without a process or Hydra's own config, which would take most of the time."""
    return compose_job(
        ConfigLoader(),
        OmegaConf.create({"hydra": {"run": {"dir": ""}, "sweep": {"dir": ""}, "job": {"name": ""}}}),
        ["experiment=first", *lines],
    )


def test_functions_need_no_partial_and_class_weights_are_a_list_and_a_generator_is_a_dataset():
    runner = instantiate(job())
    data, model = runner.data(), nn.Linear(4, 3)
    inputs, targets = batch = data.collate(list(data.train))
    loss = runner.task(model, batch)
    expected = F.cross_entropy(model(inputs), targets, torch.tensor([1.0, 2, 3]))
    torch.testing.assert_close(loss.total / loss.weight, expected)
    assert loss.metrics["accuracy"].weight == 6
    assert len(list(data.train)) == 6  # a second pass


@pytest.mark.parametrize("path", ["first/", "experiments/first", "./experiments/first/config.yaml"])
def test_an_experiment_may_be_given_as_its_path(path):
    assert job(f"experiment={path}").config["experiment"] == "first"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("max_steps=5", "Did you mean duration?"),
        ("optimizer.learning_rate=0.1", "Did you mean optimizer.lr?"),
        ("accumulation=4", "takes the name of an option (auto, fixed, micro_batch)"),
        ("optimizer.lr=[0.1,0.2]", "leave out the brackets"),
        ("device=gpu", "Choose from: auto, cpu, cuda"),
        ("0.2", "no spaces around = or after a comma"),
        ("task.criterion=torch.nn.MSELoss", "write {_target_: torch.nn.MSELoss}"),
        ("task.metrics=[accuracy]", "must map names to metrics"),
        ("data.collate=framework.Pad", "write {_target_: framework.Pad}"),
        ("task._target_=torch.nn.CrossEntropyLoss", "goes in framework.Supervised"),
        ("task._target_=experiments.first.code.criterion", "goes in framework.Supervised"),
        ("task._target_=experiments.first.code.swapped", "(model, batch), in that order"),
        ("task._target_=framework.Supervized", "Did you mean Supervised?"),
        ("model._target_=torch.nn.Liner", "torch.nn has no Liner. Did you mean Linear?"),
        ("model._target_=helper.Net", "Did you mean experiments.first.helper.Net?"),
        ("model._target_=experiments.first.broken.Net", "broken.py, line 2"),
        ("model._target_=experiments.first.sibling.Net", "Import it as experiments.first.helper"),
    ],
)
def test_a_mistake_on_the_command_line(line, expected):
    with pytest.raises(ConfigError) as caught:
        validate(job(line))
        instantiate(job(line))
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("log:\n\tevery: 2", "at line 11: found character '\\t' that cannot start any token. YAML takes spaces"),
        ("log: {every: ${seed}}", "an interpolation needs quotes"),
        ('source: "C:\\Users"', "Use single quotes"),
        ("log:\n\xa0\xa0every: 2", "non-breaking spaces"),
        ("log: {every:2}", "a space after the colon"),
        ("optimizer:\n  lr=0.1", "a space after the colon"),
        ("optimizer.lr: 0.1", "nested, not dotted"),
        ("optimizer:\n  betas: (0.9, 0.99)", "must be a list, written [1, 2]"),
    ],
)
def test_a_mistake_in_the_file(text, expected):
    Path("experiments/first/config.yaml").write_text(CONFIG + text)
    with pytest.raises(ConfigError) as caught:
        validate(job())
    assert expected in str(caught.value)


@pytest.mark.parametrize("key", ["resume", "source"])
def test_a_folder_of_runs_is_not_taken_for_the_run_above_it(key):
    for run in (Path(), Path("outputs/first/monday")):
        run.mkdir(parents=True, exist_ok=True)
        (run / "environment.json").write_text("{}")
    with pytest.raises(ConfigError, match=f"the latest: {key}=outputs/first/monday"):
        job(f"{key}=outputs/first")
    assert run_directory(Path("outputs/other")) == Path("outputs/other")
    assert run_directory(Path("checkpoints/step-000001")) == Path()


def test_a_flag_in_place_of_a_setting():
    assert "Settings are written key=value" in cli("--lr", "0.1", status=2)


def test_a_sweep_as_the_source_is_its_best_run_and_no_source_is_pointed_out():
    data = ("experiment=first", "data.val=${data.train}", "tracker=none")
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
    Path("experiments/first/config.yaml").write_text(
        "defaults: [{data: text}]\ndata: {path: a.txt, context: 3}\ntask: {_target_: framework.NextToken}\n"
        "model: {_target_: torch.nn.Embedding, num_embeddings: 4, embedding_dim: 4}"
    )
    assert instantiate(job("data.val.path=b.txt")).data().val[0]["tokens"].tolist() == [3, 2, 1]
    cli("experiment=first", "duration=1", "tracker=none", "hydra.run.dir=run")
    assert "lacks: 'wxyz'" in cli("mode=evaluate", "source=run", "data.path=c.txt", status=2)
    assert "exactly these: 'abcd'" in cli("experiment=first", "source=run", "data.path=c.txt", status=2)
    Path("a.txt").write_text("abce" * 30)
    assert "exactly these: 'abcd'" in cli("resume=run", "duration=2", status=2)
