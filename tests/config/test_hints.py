"""A config that is wrong in a common way gets a message that says what to write."""

from pathlib import Path

import pytest

from framework import ConfigError
from framework.config.instantiate import instantiate, validate
from tests.config.helpers import SMALL_CONFIG, job
from tests.processes import cli

pytestmark = pytest.mark.usefixtures("small")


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
        ("task._target_=experiments.small.code.criterion", "goes in framework.Supervised"),
        ("task._target_=experiments.small.code.swapped", "(model, batch), in that order"),
        ("task._target_=framework.Supervized", "Did you mean Supervised?"),
        ("model._target_=torch.nn.Liner", "torch.nn has no Liner. Did you mean Linear?"),
        ("model._target_=helper.Net", "Did you mean experiments.small.helper.Net?"),
        ("model._target_=experiments.small.broken.Net", "broken.py, line 2"),
        ("model._target_=experiments.small.sibling.Net", "Import it as experiments.small.helper"),
    ],
)
def test_a_wrong_override_is_told_what_to_write(line, expected):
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
def test_yaml_that_is_not_what_was_meant_is_told_what_to_write(text, expected):
    Path("experiments/small/config.yaml").write_text(SMALL_CONFIG + text)
    with pytest.raises(ConfigError) as caught:
        validate(job())
    assert expected in str(caught.value)


def test_a_flag_in_place_of_a_setting_is_told_the_form():
    assert "Settings are written key=value" in cli("--lr", "0.1", status=2)
