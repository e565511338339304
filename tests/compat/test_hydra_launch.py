"""What the command line and the launchers rely on in Hydra's private names."""

import pytest
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode
from omegaconf import OmegaConf

from framework.compat.hydra_launch import BASIC_SWEEPER, HydraCallbacks, argument_parser, hydra_app, raise_if_failed
from framework.config.loader import ConfigLoader


class Announce:
    def on_multirun_start(self, config, config_name):
        print(f"starting {config_name}")


def test_the_parser_knows_hydras_flags():
    args = argument_parser().parse_intermixed_args(["seed=1,2", "-m", "--cfg", "job", "duration=3"])
    assert (args.multirun, args.cfg, args.overrides) == (True, "job", ["seed=1,2", "duration=3"])


def test_the_app_shows_what_our_loader_composes(capsys):
    loader = ConfigLoader()
    hydra_app("run", loader).show_cfg(loader.name, ["seed=17"], "job", None, False)
    assert "seed: 17" in capsys.readouterr().out


def test_the_basic_sweeper_is_the_default():
    loader = ConfigLoader()
    assert loader.load_configuration(loader.name, [], RunMode.MULTIRUN).hydra.sweeper["_target_"] == BASIC_SWEEPER


def test_callbacks_are_made_from_the_config_and_called(capsys):
    config = OmegaConf.create({"hydra": {"callbacks": {"announce": {"_target_": f"{__name__}.Announce"}}}})
    HydraCallbacks(config).on_multirun_start(config=config, config_name="mine")
    assert capsys.readouterr().out == "starting mine\n"


def test_a_failed_task_function_raises_without_a_notice(capsys):
    returned = JobReturn(status=JobStatus.COMPLETED)
    returned.return_value = KeyError("the cause")
    raise_if_failed(returned)
    returned.status = JobStatus.FAILED
    with pytest.raises(KeyError, match="the cause"):
        raise_if_failed(returned)
    assert capsys.readouterr().err == ""
