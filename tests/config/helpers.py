"""Ways to compose a config in a test, and the files of a small experiment."""

from pathlib import Path

import yaml
from omegaconf import OmegaConf

from framework.config.job import compose_job
from framework.config.loader import ConfigLoader
from tests.processes import cli

SMALL_CODE = """
import torch

def pairs(count: int = 6):
    for index in range(count):
        yield torch.ones(4) * index, index % 3

def join(examples):
    return torch.utils.data.default_collate(examples)

def criterion(outputs, targets): ...
def swapped(batch, model): ...
"""


SMALL_CONFIG = """\
model: {_target_: torch.nn.Linear, in_features: 4, out_features: 3}
task:
  _target_: framework.Supervised
  criterion: {_target_: torch.nn.functional.cross_entropy, weight: [1, 2, 3]}
  metrics:
    accuracy: {_target_: framework.accuracy}
data:
  train: {_target_: experiments.small.code.pairs}
  collate: {_target_: experiments.small.code.join}
"""


def job(*lines):
    """Compose the `small` experiment without a process or Hydra's node, which would take most of the time."""
    return compose_job(
        ConfigLoader(),
        OmegaConf.create({"hydra": {"run": {"dir": ""}, "sweep": {"dir": ""}, "job": {"name": ""}}}),
        ["experiment=small", *lines],
    )


def composed(*arguments):
    """What `--cfg job` prints."""
    return yaml.safe_load(cli(*arguments, "--cfg", "job"))


def refused(*arguments):
    """Check that a command is refused in a few lines, before it writes anything, and return those lines."""
    output = cli(*arguments, status=2)
    assert len(output.splitlines()) <= 6, output
    assert not list(Path().glob("outputs/*/*"))
    return output
