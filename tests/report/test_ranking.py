import itertools
from pathlib import Path

import numpy as np
import pytest

from framework.report import conclude
from tests.jobs import result
from tests.processes import cli
from tests.report.folders import Page, printed_rows, summary, write_run, write_sweep


def test_a_real_sweep_ends_with_its_ranking_summary_and_page():
    output = cli("-m", "optimizer.lr=1e-4,1e-2", "seed=0,1", "duration=10", "tracker=none", "hydra.sweep.dir=s")
    results = {path.name: result(path) for path in Path("s").glob("optimizer*")}
    rows = printed_rows(output, "Ranked by val/loss, lowest first, at each run's best checkpoint")
    assert [row["optimizer.lr"] for row in rows] == ["0.01", "0.0001"]
    for row in rows:
        losses = [results[f"optimizer.lr-{row['optimizer.lr']}_seed-{seed}"]["best"]["value"] for seed in (0, 1)]
        assert float(row["val/loss"]) == pytest.approx(np.mean(losses), rel=1e-3)
    assert f"Best run: s/{min(results, key=lambda name: results[name]['best']['value'])}\n" in output
    found = {row["folder"]: (float(row["objective"]), float(row["val/accuracy"])) for row in summary("s")}
    assert found == {name: (each["best"]["value"], each["metrics"]["val/accuracy"]) for name, each in results.items()}
    assert {"val/loss", "train/loss", "lr", "val/loss by optimizer.lr"} <= set(Page("s/report.html").figures)


@pytest.mark.parametrize(("metric", "sign"), [("val/loss", 1), ("val/accuracy", -1)])
def test_configurations_are_ranked_by_their_mean_over_seeds(report, metric, sign):
    scores = np.random.default_rng(0).random((6, 3))
    jobs = [
        ({"width": width, "seed": seed}, {"loss": scores[width, seed], "metric": metric})
        for width, seed in itertools.product(range(6), range(3))
    ]
    write_sweep("s", jobs, objective={"metric": metric}, data={"split_seed": "${seed}"})
    rows = printed_rows(report("s"), f"Ranked by {metric}")
    order = np.argsort(sign * scores.mean(1))
    assert [int(row["width"]) for row in rows] == list(order)
    assert [float(row[metric]) for row in rows] == pytest.approx(scores.mean(1)[order], rel=1e-3)
    assert [float(row["± std"]) for row in rows] == pytest.approx(scores.std(1, ddof=1)[order], rel=0.05)
    assert list(rows[0]) == ["#", "width", metric, "± std", "seeds"]


@pytest.mark.parametrize(("use", "winner"), [("best", "job0"), ("last", "job1")])
def test_the_ranking_says_which_checkpoint_it_uses(report, use, winner):
    jobs = [({"width": 1}, {"loss": 0.1, "last": 0.9}), ({"width": 2}, {"loss": 0.2, "last": 0.3})]
    output = report(write_sweep("s", jobs, checkpoint={"use": use}))
    assert f"at each run's {use} checkpoint" in output
    assert f"Best run: s/{winner}\n" in output


def test_runs_scored_at_different_checkpoints_each_say_which(report):
    write_run("a", 0.1, {"mode": "train"})
    write_run("b", 0.1, {"mode": "train", "checkpoint": {"use": "last"}}, last=0.2)
    write_run("c", None, {"mode": "evaluate"}, last=0.3)
    assert [row["checkpoint"] for row in printed_rows(report("a", "b", "c"), "Ranked")] == ["best", "last", "source"]


def test_a_lucky_seed_is_the_best_run_but_not_the_best_configuration(report):
    losses = {(1, 0): 0.1, (1, 1): 0.9, (2, 0): 0.4, (2, 1): 0.3}
    output = report(write_sweep("s", [({"width": w, "seed": s}, {"loss": loss}) for (w, s), loss in losses.items()]))
    assert "Best run: s/job0\nBest run of #1: s/job3\n" in output


def test_failed_and_non_finite_seeds_are_counted_and_never_win(report):
    outcomes = [{"loss": 0.5}, {"loss": 0.01, "status": "failed", "reason": "out of memory"}, {"loss": None}]
    output = report(write_sweep("s", [({"seed": seed}, outcome) for seed, outcome in enumerate(outcomes)]))
    (row,) = printed_rows(output, "Ranked")
    assert (row["val/loss"], row["seeds"]) == ("0.5", "1 of 3")
    reasons = {row["run"]: row["reason"] for row in printed_rows(output, "Not ranked")}
    assert reasons == {"job1": "out of memory", "job2": "its val/loss is not finite"}


def test_different_objectives_are_ranked_apart(report):
    for name, value, metric in [("a", 0.2, "val/loss"), ("b", 0.1, "val/accuracy"), ("c", 0.9, "val/accuracy")]:
        write_run(name, value, metric=metric)
    output = report("a", "b", "c")
    assert [row["best run"] for row in printed_rows(output, "Ranked by val/accuracy, highest")] == ["c", "b"]
    assert [row["best run"] for row in printed_rows(output, "Ranked by val/loss, lowest")] == ["a"]


def test_sampled_values_are_shown_and_the_keys_that_a_group_brings_are_not(report):
    jobs = [
        ({"kind": kind, "trial": trial}, {"loss": 1.0, "config": {"momentum": kind == "sgd", "lr": 0.1**trial}})
        for kind, trial in itertools.product(["sgd", "adam"], range(2))
    ]
    assert list(printed_rows(report(write_sweep("s", jobs)), "Ranked")[0]) == ["#", "kind", "trial", "lr", "val/loss"]
    assert "momentum" in Page("s/report.html").cells


def test_a_setting_that_differs_between_sweeps_is_shown(report):
    write_sweep("a", [({"lr": lr}, {"loss": lr}) for lr in (1, 2)], width=8)
    write_sweep("b", [({"lr": lr}, {"loss": lr}) for lr in (3, 4)], width=16)
    assert [row["width"] for row in printed_rows(report("a", "b"), "Ranked")] == ["8", "8", "16", "16"]


def test_a_job_that_was_continued_alone_shows_the_settings_that_it_ran_with(report):
    write_sweep("s", [({"lr": 1}, {"loss": 0.1}), ({"lr": 2}, {"loss": 0.2})])
    Path("s/job0/config.yaml").write_text("seed: 0\nlr: 7\n")
    assert [row["lr"] for row in printed_rows(report("s"), "Ranked")] == ["7", "2"]


def test_a_long_table_is_cut_in_the_terminal_alone(capsys):
    directory = write_sweep("s", [({"width": width}, {"loss": 1 / width}) for width in range(1, 41)])
    conclude(directory, write=False)
    *rows, rest = printed_rows(capsys.readouterr().out, "Ranked")
    assert [int(row["width"]) for row in rows] == list(range(40, 25, -1))
    assert rest["#"].startswith("and 25 more")
    assert not list(directory.glob("summary.csv")) + list(directory.glob("report.html"))
    conclude(directory, write=True)
    assert [float(row["objective"]) for row in summary("s")] == [1 / width for width in range(1, 41)]
