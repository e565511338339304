"""What the private parts of Hydra must do."""

import logging
import os.path
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode
from omegaconf import OmegaConf

from framework.compat.hydra import (
    BASIC_SWEEPER,
    HydraApp,
    HydraCallbacks,
    HydraNodeLoader,
    argument_parser,
    import_object,
    raise_if_failed,
    read_header,
)
from framework.config.loader import ConfigLoader

FILES = {
    "main/top.yaml": "defaults: [_self_, size: small]\nown: 1\nhydra: {job: {name: mine}}",
    "main/size/small.yaml": "width: 1",
    "extra/size/large.yaml": "width: 2",
    "first/size/small.yaml": "width: 3",
    "searched/size/huge.yaml": "width: 4",
}


class Loader(HydraNodeLoader):
    def prepare(self, lines):
        return OverridesParser.create().parse_overrides(lines)

    def size(self, *lines):
        entries = self.defaults_list(list(lines), RunMode.RUN).entries
        return self.read(entries[-1], list(lines)).config


@pytest.fixture
def loader():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return Loader("top", Path("main"), Path("extra"))


def test_the_defaults_list_gives_the_choices_and_each_file_in_its_package(loader):
    assert loader.defaults_list(["size=large"], RunMode.RUN).choices["size"] == "large"
    assert loader.size("size=large") == {"size": {"width": 2}}
    assert loader.repository_for([]).get_group_options("size") == ["large", "small"]


def test_only_hydras_node_is_composed(loader):
    config = loader.compose_hydra_node(["hydra.run.dir=there"], RunMode.RUN)
    assert list(config) == ["hydra"]
    assert (config.hydra.job.name, config.hydra.run.dir) == ("mine", "there")


def test_a_file_is_read_once(loader):
    loader.size()
    Path("main/size/small.yaml").write_text("width: 9")
    assert loader.size("size=small").size.width == 1


def test_the_search_path_can_change_between_jobs(loader):
    loader.search_first("test", f"file://{Path('first').absolute()}")
    assert loader.size().size.width == 3
    loader.search_first("test", f"file://{Path('extra').absolute()}")
    assert loader.size().size.width == 1
    assert loader.size("size=huge", f"hydra.searchpath=['file://{Path('searched').absolute()}']").size.width == 4


def test_importing_logs_nothing_and_keeps_the_cause_of_a_failure(caplog):
    caplog.set_level(logging.DEBUG)
    assert import_object("os.path.join") is os.path.join
    with pytest.raises(ImportError) as caught:
        import_object("json.nothing.deeper")
    assert caught.value.__cause__.name == "json.nothing"
    assert not caplog.records


def test_a_header_ends_at_the_first_other_line():
    assert read_header("# @package a.b\n# More.\nkey: 1") == {"package": "a.b"}
    assert read_header("# More.\n# @package a.b\nkey: 1") == {"package": None}


class Announce:
    def on_multirun_start(self, config, config_name):
        print(f"starting {config_name}")


def test_the_parser_knows_hydras_flags():
    args = argument_parser().parse_intermixed_args(["seed=1,2", "-m", "--cfg", "job", "duration=3"])
    assert (args.multirun, args.cfg, args.overrides) == (True, "job", ["seed=1,2", "duration=3"])


def test_the_app_shows_what_our_loader_composes(capsys):
    loader = ConfigLoader()
    HydraApp("run", loader).show_cfg(loader.name, ["seed=17"], "job", None, False)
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
