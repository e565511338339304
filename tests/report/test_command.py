import subprocess
import sys
from pathlib import Path

import pytest

from framework.rundir.directory import RunDir
from tests.jobs import classifying, result, rows
from tests.report.folders import Page, printed_rows, write_run, write_sweep

ROWS = [{"step": 2, "val/loss": 0.7}, {"step": 4, "val/loss": 0.6}]


def test_every_kind_of_unfinished_job_is_listed(report):
    outcomes = [{"status": None, "rows": ROWS}] * 2 + [None, {"status": "interrupted", "reason": "SIGTERM"}]
    write_sweep("s", [({"seed": seed}, outcome) for seed, outcome in enumerate(outcomes)])
    with Path("s/job1/metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "val/lo')
    with RunDir(Path("s/job0")).locked():
        output = report("s")
    assert {row["run"]: (row["status"], row["step"], row["so far"]) for row in printed_rows(output, "Not ranked")} == {
        "job0": ("running", "4", "val/loss 0.6"),
        "job1": ("killed", "4", "val/loss 0.6"),
        "job2": ("pending", "-", "-"),
        "job3": ("interrupted", "10", "-"),
    }
    assert "Best run" not in output
    assert Page("s/report.html").curve("val/loss", "job1") == [(2, 0.7), (4, 0.6)]


def test_a_run_started_from_python(report):
    classifying("run", log_every=1).run()
    (row,) = printed_rows(report("run"), "Ranked by val/loss")
    assert float(row["val/loss"]) == pytest.approx(result()["best"]["value"], rel=1e-3)
    logged = [(row["step"], pytest.approx(row["train/loss"], rel=1e-4)) for row in rows(having="train/loss")]
    assert Page("run/report.html").curve("train/loss", "run") == logged


def test_a_folder_of_runs_and_sweeps_counts_each_run_once(report):
    write_run("outputs/a/monday", 0.3, {"seed": 0, "lr": 3})
    write_sweep("outputs/b/sweep", [({"lr": 1}, {"loss": 0.1})])
    write_run("outputs/.hidden/run", 0.01)
    write_run("elsewhere", 0.4)
    Path("outputs/linked").symlink_to("../elsewhere")
    Path("outputs/a/circle").symlink_to("..")
    found = printed_rows(report("outputs/b/sweep/job0", "outputs", "outputs/a/monday"), "Ranked")
    assert [row["best run"] for row in found] == ["b/sweep/job0", "a/monday", "linked"]
    assert Path("report.html").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", '{"status": "comp'),
        ("result.json", '{"status": "completed", "metrics": [1]}'),
        ("result.json", '{"status": "completed", "best": {"value": "low"}}'),
        ("result.json", '{"status": "completed", "step": null}'),
        ("config.yaml", "a: [1"),
        ("config.yaml", "a: ${missing}"),
        ("config.yaml", "objective: {metric: mystery}"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(report, name, content):
    write_sweep("s", [({"lr": 1}, {"loss": 0.1}), ({"lr": 2}, {"loss": 0.2})])
    Path("s/job0", name).write_text(content)
    output = report("s")
    assert "Best run: s/job1\n" in output
    assert [(row["run"], row["status"]) for row in printed_rows(output, "Not ranked")] == [("job0", "damaged")]


@pytest.mark.parametrize("line", ["\0\0\0", "[1]", '{"step": "three"}'])
def test_a_damaged_log_costs_only_the_rest_of_its_curves(report, line):
    write_run("run", 0.1, rows=ROWS)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(f'{line}\n{{"step": 6, "val/loss": 0.5}}\n')
    assert "Best run: run\n" in report("run")
    assert Page("run/report.html").curve("val/loss", "run") == [(2, 0.7), (4, 0.6)]
    assert "metrics.jsonl, line 3" in Path("run/report.html").read_text(encoding="utf-8")


def test_a_sweep_with_a_damaged_list_of_jobs_still_shows_them(report):
    write_sweep("s", [({"lr": 1}, {"loss": 0.1})])
    Path("s/sweep.json").write_text("{")
    output = report("s")
    assert "Best run: s/job0\n" in output
    assert "sweep.json cannot be read" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing"], "missing does not exist"),
        (["run/result.json"], "run/result.json is not a directory"),
        (["empty"], "empty holds no runs"),
        (["run", "--output", "missing/a.html"], "missing is not a directory"),
        (["run", "--output", "run/metrics.jsonl"], "must be a directory or an .html file"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(report, arguments, message):
    write_run("run", 0.1)
    Path("empty").mkdir()
    assert message in report(*arguments, status=2)
    assert not list(Path().rglob("*.html"))


@pytest.mark.parametrize(("output", "written"), [("a.html", "a.html"), (".", "report.html")])
def test_output_names_a_file_or_a_directory(report, output, written):
    write_run("run", 0.1)
    assert f"Report: {written}\n" in report("run", "--output", output)
    assert list(Path().rglob("*.html")) == [Path(written)]


def test_the_command_imports_nothing_heavy():
    write_run("run", 0.1, {"seed": 0}, ROWS)
    command = [sys.executable, "-X", "importtime", "-m", "framework.report", "run"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert {"rich", "torch", "numpy", "plotly"} & {line.split("|")[-1].strip() for line in lines} == {"rich"}
