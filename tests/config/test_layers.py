"""Which layer wins, and what a new target, phase or choice drops."""

from pathlib import Path

import pytest

from tests.config.helpers import composed
from tests.jobs import rows
from tests.processes import cli
from tests.toy import CONFIG, write_toy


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
