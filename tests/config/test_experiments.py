"""Experiment folders, and the options that ship in conf/."""

import pytest

from framework.config import CONF
from tests.config.helpers import composed, job, refused
from tests.jobs import assert_weights
from tests.processes import cli
from tests.toy import CONFIG, write_toy


def test_experiments_extend_each_other_and_bring_their_own_options(toy):
    (toy / "optimizer").mkdir()
    (toy / "optimizer/wide.yaml").write_text("_target_: torch.optim.SGD\nmomentum: 0.7\n")
    (toy / "optimizer/adam.yaml").write_text("_target_: torch.optim.Adam\neps: 0.5\n")
    (toy / "config.yaml").write_text(
        "# @package _global_\n" + CONFIG + "scheduler: {phases: {own: {duration: 3, to: 2}}}"
    )
    write_toy("defaults: [toy, {optimizer: wide}, {override /scheduler: wsd}]\nmodel: {width: 3}", "child")
    child = composed("experiment=child")
    assert (child["model"]["width"], child["optimizer"]["momentum"], child["duration"]) == (3, 0.7, 20)
    assert list(child["scheduler"]["phases"]) == ["warmup", "hold", "decay"]
    assert composed("+experiment=toy", "optimizer=adam")["optimizer"]["eps"] == 0.5
    assert "eps" not in composed("optimizer=adam")["optimizer"]


@pytest.mark.parametrize("path", ["small/", "experiments/small", "./experiments/small/config.yaml"])
def test_an_experiment_may_be_given_as_its_path(small, path):
    assert job(f"experiment={path}").config["experiment"] == "small"


def test_yaml_as_editors_save_it_gives_the_same_run(toy):
    cli("experiment=toy", "duration=3epochs", "hydra.run.dir=clean")
    messy = "# @package _global_\n# Résumé\n" + CONFIG.replace(
        "duration: 20", "duration: 3 Epochs\nlog: {every: 10_000}"
    )
    write_toy(b"\xef\xbb\xbf" + messy.replace("1e-2", "10E-3").replace("\n", "  \r\n").encode())
    cli("experiment=toy", "hydra.run.dir=mes données (1)/a=b", "model.note=café crème")
    assert_weights("mes données (1)/a=b", "clean")
    assert "Already finished" in cli("resume=mes données (1)/a=b")


def test_a_broken_module_is_named_and_harms_no_other_experiment(toy):
    (toy / "toy.py").write_text("import not_installed")
    write_toy(b"\xff: [", "other")
    assert "ModuleNotFoundError: No module named 'not_installed'" in refused("experiment=toy")
    assert "is not UTF-8" in refused("experiment=other")
    cli("duration=2")


@pytest.mark.parametrize("path", sorted(CONF.glob("*/**/*.yaml")), ids=lambda path: str(path.relative_to(CONF)))
def test_each_option_opens_with_when_to_choose_it(path):
    text = path.read_text().removeprefix("# @package _global_\n")  # Hydra reads this only on the first line.
    assert text.startswith(("# To ", "# For ", "# When ", "# Before ", "# The usual choice"))
