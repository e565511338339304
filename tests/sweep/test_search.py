"""Searches with Hydra's Optuna sweeper."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from tests.launch.orders import PROBE, held, order, starts
from tests.processes import Command, cli

pytestmark = pytest.mark.usefixtures("probe")
OPTUNA = ("-m", PROBE, "hydra/sweeper=optuna", "hydra.sweep.dir=search")
GRID = (*OPTUNA, "hydra/sweeper/sampler=grid")
SCORES = (*OPTUNA, "task.score=interval(0,1)", "hydra.sweeper.n_trials=4")


def trials(directory="search"):
    return {job["name"]: job["swept"] for job in json.loads(Path(directory, "sweep.json").read_text())["jobs"]}


def best():
    return yaml.safe_load(Path("search/optimization_results.yaml").read_text())["best_params"]


def extend(text):
    Path("experiments/search").mkdir()
    defaults = "defaults:\n  - probe\n  - override /hydra/sweeper: optuna\n  - _self_\n"
    Path("experiments/search/config.yaml").write_text(defaults + text)
    return ("-m", "experiment=search", "hydra.sweep.dir=search")


@pytest.mark.parametrize(("direction", "pick"), [("min", min), ("max", max)])
def test_the_search_follows_the_objective(direction, pick):
    cli(*SCORES, f"objective.direction={direction}")
    scores = [swept["task.score"] for swept in trials().values()]
    assert len(set(scores)) == 4
    assert best() == {"task.score": pick(scores)}


@pytest.mark.parametrize(
    ("space", "good", "status"),
    [("task.score=raise,1", 1, 1), ("task.score=invalid,1", 1, 0), ("data.batch_size=0,8", 8, 1)],
    ids=["raises", "scores NaN", "is invalid"],
)
def test_a_bad_trial_does_not_end_the_search(space, good, status):
    cli(*OPTUNA, space, "seed=range(0,1000)", "hydra.sweeper.n_trials=4", "hydra/sweeper/sampler=random", status=status)
    key = space.partition("=")[0]
    were_good = [swept[key] == good for swept in trials().values()]
    assert len(were_good) == 4 and not all(were_good[:2])
    assert float(best()[key]) == good


def test_a_search_that_outgrows_a_sweep_is_refused_and_writes_nothing_outside_it(monkeypatch):
    monkeypatch.setattr("framework.sweep.jobs._MOST_JOBS", 2)
    before = set(Path().iterdir())
    assert "at most 2 jobs" in cli(*SCORES, status=2)
    assert set(Path().iterdir()) - before == {Path("search"), Path("starts")}
    assert len(trials()) == 2 and Path("search/summary.csv").exists()


def test_a_misspelt_key_is_refused():
    assert "weight_decay" in cli(*OPTUNA, "+optimizer.weight_decy=interval(0,1)", status=2)
    assert not Path("search").exists()


@pytest.mark.parametrize("search", [(*OPTUNA, "hydra.sweeper.n_trials=2"), GRID], ids=["tpe", "grid"])
def test_a_search_without_any_score_fails(search):
    assert "No trial of the search" in cli(*search, "task.score=invalid", "seed=0,1", status=1)


@pytest.mark.parametrize("same_command", [True, False])
def test_an_interrupted_search_continues_with_the_same_trials(same_command):
    search = (*OPTUNA, "seed=range(0,1000)", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1")
    search += ("hydra.sweeper.sampler.n_startup_trials=2",)  # later trials depend on earlier scores
    cli(*search, "hydra.sweep.dir=whole")
    seeds = [swept["seed"] for swept in trials("whole").values()]
    Path("starts").unlink()
    hold = order("hold", seeds[2])
    command = Command(*search).until(lambda: held(seeds[2]))
    os.kill(command.pid, signal.SIGTERM)
    command.wait(75)
    hold.unlink()
    cli(*(search if same_command else ["resume=search"]))
    assert trials() == trials("whole")
    assert [starts(seed) for seed in seeds] == [1, 1, 2, 1]


def test_an_experiment_can_hold_the_search_space():
    cli(
        *extend(
            "hydra:\n  sweeper:\n    n_trials: 3\n    params:\n      optimizer.lr: tag(log, interval(1e-4, 1e-2))\n"
        )
    )
    rates = {swept["optimizer.lr"] for swept in trials().values()}
    assert len(rates) == 3 and all(1e-4 <= rate <= 1e-2 for rate in rates)


def test_trials_run_side_by_side():
    order("meet", seed=0)
    order("meet", seed=1)
    cli(*GRID, "seed=0,1", "sweep.jobs=2")
    assert held(0) and held(1)


@pytest.mark.parametrize("in_a_file", [True, False])
def test_a_chosen_failure_rate_is_kept_even_if_it_is_the_plugins_default(in_a_file):
    search = extend("hydra: {sweeper: {max_failure_rate: 0}}") if in_a_file else OPTUNA
    rate = [] if in_a_file else ["hydra.sweeper.max_failure_rate=0"]
    assert "max_failure_rate" in cli(*search, *rate, "task.score=raise", "seed=range(0,1000)", status=1)
    assert len(trials()) == 2


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (["hydra.sweeper.direction=maximize"], "to minimize val/loss"),
        (["hydra.sweeper.direction=minimize", "objective.direction=max"], "to maximize val/loss"),
        (["sweep.jobs=4"], "hydra.sweeper.n_jobs"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(lines, complaint):
    assert complaint in cli(*SCORES, *lines, status=2)
