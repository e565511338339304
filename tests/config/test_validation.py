"""A bad config gives status 2 and a few lines, before anything is written."""

import pytest

from tests.config.helpers import refused
from tests.processes import cli
from tests.toy import CONFIG, write_toy


@pytest.mark.parametrize("prefix", ["", "+", "++"])
@pytest.mark.parametrize(
    ("key", "real"),
    [
        ("optimizer.weight_decy", "weight_decay"),
        ("durration", "duration"),
        ("checkpoint.kep", "keep"),
        ("data.train.cuont", "count"),
        ("scheduler.phases.warmup.duraton", "duration"),
    ],
)
def test_a_misspelt_override_is_refused_with_the_nearest_key(toy, prefix, key, real):
    output = refused("experiment=toy", "scheduler=wsd", f"{prefix}{key}=3")
    assert f"{key} (command line)" in output
    assert f"Did you mean {real}?" in output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("clipping: {max_nrom: 2}", "clipping.max_nrom (experiments/toy/config.yaml) is not a setting of ClipNorm"),
        ("log: {evry: 2}", "log.evry (experiments/toy/config.yaml) is not a setting of log. Did you mean every?"),
        (
            "schedular: {start: 2}",
            "schedular (experiments/toy/config.yaml) is not a setting of a run. Did you mean scheduler?",
        ),
        ("tracker: {tensorbord: {x: 1}}", "tracker.tensorbord (experiments/toy/config.yaml) has no _target_"),
        ("stages: {a: {duration: 2, frieze: x}}", "Did you mean freeze?"),
        ("stages: {a: {duration: 2, optimizer: {lrr: 1}}}", "optimizer.lrr (stages.a)"),
        ("sizes: {a: 1, b: 2}\nseed: ${sizes.a}", "sizes.b (experiments/toy/config.yaml) is not used by anything"),
        ("seed: ${nothing}", "seed (experiments/toy/config.yaml) cannot be resolved"),
        ("seed: ${oc.env:NOT_SET}", "NOT_SET is not set"),
        ("duration: 5", "duplicate key"),
        ("\tseed: 1", "experiments/toy/config.yaml is not valid YAML"),
        ("defaults: [{override /optimizer: adamx}]", "optimizer has no option adamx. Did you mean adam"),
        ("precision: bf16", "- override /precision: bf16"),
        ("callbacks: [ema]", "- override /callbacks"),
    ],
)
def test_a_bad_key_in_an_experiment_is_refused_with_its_origin(text, expected):
    write_toy(CONFIG + text)
    assert expected in refused("experiment=toy")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("optimizer=adamx", "Did you mean adam"),
        ("optimiser=sgd", "Did you mean optimizer?"),
        ("experiment=tyo", "Did you mean toy?"),
        ("optimizer.lr=fast", "optimizer.lr (command line) must be a number"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("optimizer.lr=1,2", "--multirun"),
        ("data.batch_size=0", "data.batch_size (command line) must be a whole number"),
        ("data.shuffle=maybe", "true or false"),
        ("duration=soon", "is not a duration"),
        ("time_limit=100", "clock time"),
        ("ranks=0", "ranks (command line) must be"),
        ("mode=test", "Choose from: evaluate, predict, train"),
        ("device=tpu", "device (command line) cannot be"),
        ("accumulation=micro_batch", "accumulation.size (accumulation=micro_batch) must be set"),
        ("objective=val/score", "Set objective.direction"),
        ("objective=val/accuracy", "It reports: val/loss"),
        ("model._target_=experiments.toy.toy.Modle", "cannot be imported"),
        ("model._target_=experiments.toy.toy.Points", "model.count must be set"),
        ("freeze=backbone", "no parameter matches"),
        ("source=nowhere", "does not exist"),
        ("resume=nowhere", "is not a directory"),
        ("parallel.shard=2", "do not fit 1 rank"),
        ("seed", "is not an override"),
        ("~nothing", "cannot be deleted"),
        ("hydra.sweep.dir=x", "is for -m"),
    ],
)
def test_a_bad_value_is_refused(toy, argument, expected):
    assert expected in refused("experiment=toy", argument)


def test_what_only_the_data_shows_is_still_status_2_on_several_ranks(toy):
    output = refused(
        "experiment=toy", "ranks=2", "duration=1epoch", "scheduler=wsd", "scheduler.phases.warmup.duration=6"
    )
    assert "ends at 6 steps, but the run has only 5" in output


def test_keys_that_an_interpolation_uses_and_settings_not_yet_listed_are_fine():
    write_toy(
        CONFIG.replace("width: 8", "width: '${sizes.width}'").replace("count: 9", "count: '${..held}'")
        + "sizes: {width: 3}"
    )
    cli(
        "experiment=toy",
        "+data.held=4",
        "optimizer.amsgrad=true",
        "data.batch_size=1e1",
        "hydra.run.dir=${name}",
        "name=run",
    )
    assert "Continuing" in cli("resume=run", "duration=21")


def test_a_key_of_one_optimizer_with_another_names_both():
    write_toy(CONFIG.replace("lr: 1e-2", "betas: [0.9, 0.95]"))
    output = refused("experiment=toy", "optimizer=sgd")
    assert "optimizer.betas (experiments/toy/config.yaml) is not a setting of SGD (from optimizer=sgd)" in output
