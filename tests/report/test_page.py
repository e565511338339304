import html
import math
from pathlib import Path

import numpy as np
import pytest
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from framework.report import conclude
from tests.report.folders import Page, summary, write_run, write_sweep

AWKWARD = [
    "a/b\\c",
    "say \"hi\", 'twice'",
    "</script><!--<script>",
    "<img src=x onerror=alert(1)>",
    "<b>%{x}</b> $y$ &amp;",
    "[red]x[/red] [/] :smile:",
    "naïve 模型",
]


def test_awkward_text_stays_text_in_the_terminal_the_csv_and_the_page(capsys):
    values = [*AWKWARD, "line\nbreak \x1b[2J", "x" * 5000]
    jobs = [({"<u>key": value}, {"loss": 0.1, "rows": [{"step": 1, "<s>metric": 1}]}) for value in values]
    jobs += [({"<u>key": ["<p>", 1]}, {"status": "failed", "reason": "<marquee>[bold]"})]
    conclude(write_sweep("<em>s", jobs), write=True)
    output, page = capsys.readouterr().out, Page("<em>s/report.html")

    assert all(value in output for value in [*AWKWARD, "<marquee>[bold]", r"line\nbreak \x1b[2J"])
    assert max(map(len, output.splitlines())) < 120
    assert [row["<u>key"] for row in summary("<em>s")] == [*values, '["<p>", 1]']
    assert {*values, '["<p>", 1]', "<u>key", "<marquee>[bold]"} <= set(page.cells)
    assert not {"img", "b", "u", "s", "em", "marquee"} & {tag for tag, _ in page.tags}
    assert set(page.figures) == {"<s>metric", "val/loss by <u>key"}

    figure = page.figures["val/loss by <u>key"]
    axis = figure["layout"]["xaxis"]
    labels = [*axis["ticktext"], axis["title"]["text"], *figure["data"][0]["text"]]
    assert not set("<%$") & set("".join(labels).replace("<br>", ""))
    assert {f"<u>key={value}" for value in AWKWARD} <= {html.unescape(each.split("<br>")[0]) for each in labels}


def test_nothing_in_the_csv_is_a_formula_and_no_column_hides_another():
    jobs = [({"=key": value, "status": value}, {"loss": -0.5, "reason": "@cmd"}) for value in ("=1+1", "-x", -3)]
    conclude(write_sweep("s", jobs), write=True)
    rows = summary("s")
    assert [row["'=key"] for row in rows] == [row["config.status"] for row in rows] == ["'=1+1", "'-x", "-3"]
    assert {(row["status"], row["objective"], row["reason"]) for row in rows} == {("completed", "-0.5", "'@cmd")}


def test_the_page_holds_plotly_and_valid_figures_and_refers_to_nothing(report):
    rows = [{"step": step, "val/loss": 1 / step, "lr": 0.1, "stats/weight/norm/a": 10**step} for step in range(1, 6)]
    report(write_sweep("s", [({"lr": lr, "kind": str(lr)}, {"loss": lr, "rows": rows}) for lr in (0.1, 0.2)]))
    page = Page("s/report.html")
    assert get_plotlyjs() in Path("s/report.html").read_text(encoding="utf-8")
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & set(attributes)]
    assert set(page.figures) == {"val/loss", "lr", "val/loss by lr", "val/loss by kind", "weight norm (log₁₀)"}
    for figure in page.figures.values():
        Figure(figure)  # raises for anything outside plotly's schema


def test_a_long_curve_is_thinned_but_keeps_its_ends_spikes_and_gaps(report):
    losses = dict(enumerate(np.random.default_rng(0).uniform(1, 2, 20_000).round(3).tolist(), 1))
    losses |= {777: 90.0, 5001: 0.01, 12_345: None, 15_000: math.inf}
    write_run("run", 0.1, rows=[{"step": step, "train/loss": loss} for step, loss in losses.items()])
    report("run")
    curve = Page("run/report.html").curve("train/loss", "run")
    steps = [step for step, _ in curve]
    assert 500 < len(steps) < 1100
    assert steps == sorted(set(steps))
    assert {1, 777, 5001, 12_345, 15_000, 20_000} <= set(steps)
    assert set(curve) <= set((losses | {15_000: None}).items())


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1e-4, 1e-3, 1e-2, 1e-1], "log"),
        ([1e-4, 1e-2], "log"),
        ([32, 64, 128, 256], "log"),
        ([0.01, 0.25, 0.5, 0.75, 1.0], "linear"),
        ([0, 0.01, 0.1, 1], "linear"),
    ],
)
def test_the_objective_is_plotted_against_a_sampled_value_on_a_fitting_axis(report, values, kind):
    jobs = [({"trial": trial}, {"loss": trial + 1, "config": {"x": value}}) for trial, value in enumerate(values)]
    report(write_sweep("s", jobs))
    ((title, figure),) = Page("s/report.html").figures.items()
    assert (title, figure["layout"]["xaxis"]["type"]) == ("val/loss by x", kind)
    points = zip(figure["data"][0]["y"], figure["data"][0]["x"])
    assert sorted(points) == list(enumerate(values, 1))


def test_layer_statistics_become_a_heatmap_that_keeps_spikes(report):
    layers, values = ["embed", "blocks/0", "head"], np.random.default_rng(0).normal(size=(3, 400)).round(3)
    values[1, 123] = -50
    rows = [
        {"step": step + 1, "stats/noise_scale": 1} | {f"stats/gradient/mean/{n}": v for n, v in zip(layers, column)}
        for step, column in enumerate(values.T.tolist())
    ]
    write_run("run", 0.1, rows=rows)
    report("run")
    figures = Page("run/report.html").figures
    assert set(figures) == {"gradient mean", "stats/noise_scale"}
    (trace,) = figures["gradient mean"]["data"]
    assert (trace["y"], trace["x"]) == (layers, list(range(2, 401, 2)))
    assert np.array_equal(np.abs(trace["z"]), np.abs(values).reshape(3, 200, 2).max(2))
    assert trace["z"][1][61] == -50


def test_of_very_many_runs_the_best_and_the_failed_are_drawn(report):
    rows = [{"step": 1, "val/loss": 1}]
    jobs = [({"lr": number}, {"loss": number, "rows": rows}) for number in range(210)]
    report(write_sweep("s", [*jobs, ({"lr": -1}, {"status": "failed", "rows": rows})]))
    figures = Page("s/report.html").figures
    assert {trace["name"] for trace in figures["val/loss"]["data"]} == {f"job{n}" for n in [*range(199), 210]}
    assert len(figures["val/loss by lr"]["data"][0]["x"]) == 210
