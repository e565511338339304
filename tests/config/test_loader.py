"""Hydra's own flags and features work with the loader, and the right layer of a config wins."""

import shutil
from pathlib import Path

import pytest
import yaml

from framework.config import CONF
from tests.config.helpers import composed, refused
from tests.jobs import rows
from tests.processes import cli
from tests.toy import CONFIG, write_toy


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


def write_primary_config(text):
    """A copy of conf/, with `text` added to its primary config under another name."""
    shutil.copytree(CONF, "mine")
    Path("mine/main.yaml").write_text((CONF / "config.yaml").read_text() + text)
    return "--config-path", "mine", "--config-name", "main"


def test_a_primary_config_of_the_users_own_lies_over_the_declared_defaults(toy):
    flags = write_primary_config("seed: 7\nduration: 3\ncheckpoint: {keep: 5}\n")
    cli(*flags, "experiment=toy", "hydra.run.dir=run")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (stored["seed"], stored["duration"]) == (7, 20)
    assert stored["checkpoint"] == {"every": "10min", "keep": 5, "use": "best", "trainable_only": False}


@pytest.mark.parametrize(("text", "key"), [("patience: 3", "patience"), ("log: {level: 3}", "log.level")])
def test_a_key_that_is_declared_nowhere_is_refused_in_the_primary_config_too(toy, text, key):
    assert f"{key} (mine/main.yaml) is not a setting of" in refused(*write_primary_config(text), "experiment=toy")


def test_hydras_keys_can_read_a_draw(toy):
    arguments = ("experiment=toy", "model.width=${stepped:2,900}")
    width = composed(*arguments, "--resolve")["model"]["width"]
    cli(*arguments, "duration=1", "hydra.run.dir=width-${model.width}")
    assert yaml.safe_load(Path(f"width-{width}/config.yaml").read_text())["model"]["width"] == width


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


def test_settings_for_a_tracker_lapse_with_it():
    write_toy("defaults: [{override /tracker: wandb}]\ntracker: {wandb: {project: mine}}\n" + CONFIG)
    assert composed("experiment=toy", "tracker=[csv,wandb]")["tracker"]["wandb"]["project"] == "mine"
    assert list(composed("experiment=toy", "tracker=csv")["tracker"]) == ["csv"]
