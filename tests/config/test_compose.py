"""Precedence, and experiment folders."""

import inspect
from pathlib import Path

import pytest
import yaml

from framework import Runner
from framework.core.paths import CONF
from tests.jobs import assert_weights, rows
from tests.processes import cli
from tests.toy import CONFIG, write_toy


def composed(*arguments):
    return yaml.safe_load(cli(*arguments, "--cfg", "job"))


def test_the_command_line_beats_the_experiment_which_beats_the_option(toy):
    config = composed("experiment=toy", "optimizer=sgd", "optimizer.momentum=0.5", "data.batch_size=3")
    assert config["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.01, "momentum": 0.5, "weight_decay": 0.0}
    assert config["data"]["batch_size"] == 3
    assert config["task"] == {"_target_": "experiments.toy.toy.Task"}  # nothing of the default job


def test_another_target_drops_the_old_ones_keys():
    write_toy(CONFIG.replace("{lr: 1e-2}", "{_target_: torch.optim.RMSprop, alpha: 0.5}"))
    assert composed("experiment=toy")["optimizer"] == {"_target_": "torch.optim.RMSprop", "alpha": 0.5}
    assert composed("experiment=toy", "optimizer=adam")["optimizer"].keys() == {
        "_target_",
        "lr",
        "weight_decay",
        "betas",
    }
    typed = composed(
        "experiment=toy", "optimizer.lr=2", "optimizer._target_=torch.optim.Adagrad", "optimizer/groups=no_decay"
    )
    assert (typed["optimizer"]["lr"], list(typed["optimizer"]["groups"])) == (2, ["no_decay"])
    assert "alpha" not in typed["optimizer"]


def test_phases_are_tuned_by_name_replaced_by_new_names_and_decided_by_the_command_line():
    chosen = "defaults:\n  - override /scheduler: wsd\n"
    write_toy(chosen + CONFIG + "scheduler: {phases: {hold: {duration: 5}}}")
    phases = composed("experiment=toy")["scheduler"]["phases"]
    assert (list(phases), phases["hold"]) == (
        ["warmup", "hold", "decay"],
        {"duration": 5, "to": 1.0, "curve": "linear"},
    )
    write_toy(
        chosen
        + CONFIG
        + "scheduler: {start: 0.5, phases: {warmup: {duration: 2, to: 1}, fall: {duration: rest, to: 0}}}"
    )
    assert list(composed("experiment=toy")["scheduler"]["phases"]) == ["warmup", "fall"]
    constant = composed("experiment=toy", "scheduler=constant")["scheduler"]
    assert (constant["start"], constant["phases"]) == (1.0, {})
    assert "phases" not in composed("experiment=toy", "scheduler=plateau")["scheduler"]


def test_an_entry_is_removed_with_null(toy):
    cli(
        "experiment=toy",
        "scheduler=cosine_warmup",
        "scheduler.phases.decay=null",
        "tracker.tensorboard=null",
        "log.every=1",
        "hydra.run.dir=run",
    )
    assert [row["lr"] for row in rows(having="lr")] == [pytest.approx(1e-4)] + [0.01] * 19
    assert not Path("run/tensorboard").exists()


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


def test_settings_for_a_tracker_lapse_with_it():
    write_toy("defaults: [{override /tracker: wandb}]\ntracker: {wandb: {project: mine}}\n" + CONFIG)
    assert composed("experiment=toy", "tracker=[csv,wandb]")["tracker"]["wandb"]["project"] == "mine"
    assert list(composed("experiment=toy", "tracker=csv")["tracker"]) == ["csv"]


def test_yaml_as_editors_save_it_gives_the_same_run(toy):
    cli("experiment=toy", "duration=3epochs", "hydra.run.dir=clean")
    messy = "# @package _global_\n# Résumé\n" + CONFIG.replace(
        "duration: 20", "duration: 3 Epochs\nlog: {every: 10_000}"
    )
    write_toy(b"\xef\xbb\xbf" + messy.replace("1e-2", "10E-3").replace("\n", "  \r\n").encode())
    cli("experiment=toy", "hydra.run.dir=mes données (1)/a=b", "model.note=café crème")
    assert_weights("mes données (1)/a=b", "clean")
    assert "Already finished" in cli("resume=mes données (1)/a=b")


def test_hydras_own_flags_work(toy):
    assert "experiment: digits, finetune, shakespeare, toy" in cli("--help")
    assert "experiment/toy" in cli("experiment=toy", "--info", "defaults")
    assert "ForkLauncher" in cli("--cfg", "hydra")
    assert cli("experiment=shakespeare", "--cfg", "job", "--resolve", "-p", "model.context").strip().endswith("64")
    completed = cli("-sc", "query=bash", env={"COMP_LINE": "python run.py experiment=t"})
    assert completed.split() == ["experiment=toy"]


def test_hydra_config_callbacks_and_resolvers_reach_the_job(toy):
    (toy / "hooks.py").write_text(
        "from pathlib import Path\nfrom hydra.core.hydra_config import HydraConfig\n"
        "from hydra.experimental.callback import Callback\n"
        "class Mark(Callback):\n"
        "    def on_job_end(self, config, job_return, **_): Path('ended').write_text(str(config.duration))\n"
        "class Where:\n    def __init__(self, path): self.path = path\n"
        "    def on_run_start(self, event): Path(self.path, 'seen').write_text(HydraConfig.get().runtime.output_dir)\n"
    )
    where = "callbacks.where={_target_:experiments.toy.hooks.Where,path:'${hydra:runtime.output_dir}'}"
    cli("experiment=toy", where, "hydra.run.dir=plain")
    cli("experiment=toy", where, "hydra.run.dir=run", "+hydra.callbacks.mark._target_=experiments.toy.hooks.Mark")
    assert [Path(name, "seen").read_text() for name in ("plain", "run")] == [
        str(Path(name).absolute()) for name in ("plain", "run")
    ]
    assert Path("ended").read_text() == "20"


def test_python_and_yaml_have_the_same_defaults():
    base, defaults = yaml.safe_load((CONF / "config.yaml").read_text()), inspect.signature(Runner).parameters
    flat = {
        f"{key}_{name}": each for key, node in base.items() if isinstance(node, dict) for name, each in node.items()
    }
    shared = {
        key: value
        for key, value in (base | flat).items()
        if key in defaults and not isinstance(value, dict) and value != "???"
    }
    assert len(shared) > 15
    assert shared == {key: defaults[key].default for key in shared}


@pytest.mark.parametrize("path", sorted(CONF.glob("*/**/*.yaml")), ids=lambda path: str(path.relative_to(CONF)))
def test_each_option_opens_with_when_to_choose_it(path):
    assert path.read_text().startswith("# ")
