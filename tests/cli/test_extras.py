"""Hydra plugins that may not be installed."""

import subprocess
import sys

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from tests.processes import cli


@pytest.mark.parametrize(
    ("group", "option", "stored", "extra"),
    [("launcher", "slurm", "submitit_slurm", "slurm"), ("sweeper", "optuna", "optuna", "optuna")],
)
def test_a_missing_plugin_names_its_extra(monkeypatch, group, option, stored, extra):
    Plugins.instance()  # the plugins store their configs when Hydra finds them
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"][group], f"{stored}.yaml")
    assert f".[{extra}]" in cli("-m", f"hydra/{group}={option}", status=2)


def test_the_launcher_that_hydra_always_imports_loads_nothing_heavy():
    heavy = {"torch", "optuna", "submitit", "framework"}
    code = f"import sys, hydra_plugins.framework_launcher; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
