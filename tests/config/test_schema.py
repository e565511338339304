"""A setting is declared once, and the config, `Runner` and the rules of a resume all follow from that."""

import inspect
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import yaml

from framework import Data, Runner, Stage
from framework.config import CONF, PACKAGE
from framework.config.instantiate import instantiate
from framework.config.schema import RUN_SETTINGS, CommandSettings, SweepOptions, base_config, on_resume
from framework.config.stored import digest, read_config, settings_of
from framework.engine.declarations import OnResume
from framework.engine.settings import Settings, by_name
from tests.config.helpers import job
from tests.processes import cli

NEW_FIELDS = """\
    plain: int = 3
    log_level: int = setting(default=1, key="log.level", check=require_count, on_resume=NEUTRAL)
    probe_function: Any = setting(default=None, key="probe.function", build=Build.FUNCTION, on_resume=REFUSED)
"""
# Runs the command line of the changed copy, with the torch that the tests have imported already.
CHANGED_COMMAND = """\
import sys

def main():
    for name in [name for name in sys.modules if name.split(".")[0] == "framework"]:
        del sys.modules[name]
    from framework import Runner, run

    def show_and_run(self, train=Runner.run, **options):
        print("Runner got", self.plain, self.log_level, self.probe_function)
        return train(self, **options)

    Runner.run = show_and_run
    return run.main()
"""


def test_adding_a_field_is_all_that_a_new_setting_needs(toy):
    shutil.copytree(PACKAGE, "framework")
    shutil.copytree(CONF, "conf")
    source = Path("framework/engine/settings.py")
    source.write_text(
        source.read_text().replace("    invocation: Invocation", f"{NEW_FIELDS}    invocation: Invocation")
    )
    Path("changed.py").write_text(CHANGED_COMMAND)

    def command(*arguments, status=0):
        return cli("experiment=toy", "tracker=none", "hydra.run.dir=run", *arguments, module="changed", status=status)

    config = yaml.safe_load(command("--cfg", "job"))
    assert (config["plain"], config["log"], config["probe"]) == (3, {"every": 50, "level": 1}, {"function": None})
    assert "log.level (command line) must be a whole number" in command("log.level=0", status=2)
    given = ("plain=1e1", "log.level=2", "probe.function._target_=os.path.join")
    assert "Runner got 10 2 <function join" in command(*given)
    assert "Already finished" in command(*given, "log.level=3")
    assert "can have no effect:\n  plain: 10.0 -> 4" in command(*given, "plain=4", status=2)
    assert "cannot change:\n  probe.function._target_" in command(*given, f"{given[-1]}s", status=2)


def test_the_declarations_load_neither_torch_nor_hydra():
    code = "import sys, framework.config.stored; assert not {'torch', 'hydra'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_python_and_the_base_config_have_the_same_defaults():
    base = base_config()
    parameters = inspect.signature(Runner).parameters
    in_sections = {
        f"{key}_{name}": each for key, node in base.items() if isinstance(node, dict) for name, each in node.items()
    }
    shared = {
        key: value
        for key, value in (base | in_sections).items()
        if key in parameters and not isinstance(value, dict) and value != "???"
    }
    assert len(shared) > 15
    assert shared == {key: parameters[key].default for key in shared}


def comparable(name, value):
    if name == "optimizer":
        optimizer = value([torch.zeros(1, requires_grad=True)])
        return type(optimizer), optimizer.defaults
    if name in ("trackers", "callbacks"):
        return [comparable("", each) for each in by_name(value).values()]
    return type(value), getattr(value, "__dict__", value)


def test_the_default_options_build_the_defaults_of_python(small):
    from_config = instantiate(job())
    data = from_config.data()
    assert data == Data(data.train, collate=data.collate)
    from_python = Runner(from_config.model, from_config.task, from_config.data)
    for name in [declared.name for declared in RUN_SETTINGS]:
        assert comparable(name, getattr(from_config, name)) == comparable(name, getattr(from_python, name)), name


def test_the_primary_config_only_chooses_an_option_for_each_declared_group():
    primary = yaml.safe_load((CONF / "config.yaml").read_text())
    assert list(primary) == ["defaults", "hydra"]
    groups = {name for entry in primary["defaults"][1:] for name in entry if "hydra/" not in name}
    declared = {"/".join(each.path) for each in RUN_SETTINGS if each.config_group}
    assert groups == declared | {"experiment", "debug"}


def test_a_stored_config_keeps_its_order_and_its_digest():
    stored = read_config(Path(__file__).parent.parent / "fixtures/format-1/run")
    assert digest(settings_of(stored)) == "4889878570bf7795"
    shared = set(stored) & set(base_config())
    assert [key for key in base_config() if key in shared] == [key for key in stored if key in shared]


@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        (OnResume.REFUSED, "mode seed source load.keys.a.prefix model.width task._target_ optimizer._target_"),
        (OnResume.REFUSED, "data.train.path data.shuffle stages.a.data.val.path"),
        (OnResume.NEUTRAL, "experiment ranks parallel.shard tracker.csv._target_ log.every log.own data.workers"),
        (OnResume.MATERIAL, "duration optimizer.lr task.criterion._target_ evaluate.batches evaluate.own own seeds"),
        (OnResume.MATERIAL, "data.train_path data.batch_size stages.a.duration stages.a.data.workers"),
    ],
)
def test_a_key_has_the_resume_rule_of_the_setting_that_it_lies_in(rule, keys):
    assert {key: on_resume(key) for key in keys.split()} == dict.fromkeys(keys.split(), rule)


@pytest.mark.parametrize("cls", [Settings, Stage, CommandSettings, SweepOptions])
def test_the_docstring_explains_every_argument(cls):
    section = inspect.getdoc(cls).partition("\nArgs:\n")[2].partition("\n\n")[0]
    assert re.findall(r"^    (\w+): \S", section, re.MULTILINE) == [each.name for each in fields(cls)]
