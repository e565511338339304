import shutil
from pathlib import Path

import pytest

CONFIG = """
model: {_target_: experiments.probe.probe.network}
task: {_target_: experiments.probe.probe.task, _partial_: true, seed: "${seed}", score: null}
data:
  train: {_target_: experiments.probe.probe.points, count: 30}
  val: {_target_: experiments.probe.probe.points, count: 9}
  batch_size: 8
duration: 12
device: cpu
evaluate: {every: 100%}
checkpoint: {every: 2}
log: {every: 1}
defaults:
  - override /tracker: none
"""


@pytest.fixture
def probe(in_own_directory):
    """Install the experiment of probe.py."""
    folder = Path("experiments/probe")
    folder.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("probe.py"), folder)
    (folder / "config.yaml").write_text(CONFIG)
    Path("orders").mkdir()
