"""Runs and sweeps written without training, and readers for what the report makes of them."""

import csv
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import yaml

from framework.config.stored import settings_of
from framework.rundir.sweep import Entry, SweepFile


def write_run(path, loss=None, config=None, rows=(), status="completed", last=None, metric="val/loss", reason=None):
    """`loss` is the best value and `last` the final one. With no status, there is no result."""
    path = Path(path)
    path.mkdir(parents=True)
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if config is not None:
        (path / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if status:
        direction = "max" if "accuracy" in metric else "min"
        best = None if loss is None else {"metric": metric, "direction": direction, "value": loss, "step": 5}
        metrics = {metric: loss if last is None else last}
        result = {"status": status, "step": 10, "metrics": metrics, "best": best, "reason": reason}
        (path / "result.json").write_text(json.dumps(result))


def write_sweep(path, jobs, **shared):
    """Each job is its swept values, and the arguments of `write_run` or None for a job that never started."""
    path, entries = Path(path), []
    path.mkdir(parents=True)
    for number, (swept, outcome) in enumerate(jobs):
        config = {"seed": 0, **shared, **swept, **(outcome or {}).get("config", {})}
        entries.append(Entry(f"job{number}", swept, config, settings_of(config)))
        if outcome is not None:
            write_run(path / f"job{number}", **{**outcome, "config": config})
    SweepFile(entries).write(path)
    return path


def printed_rows(output, after):
    """The cells of the terminal's table that follows the line that starts with `after`."""
    table = re.search(rf"^{re.escape(after)}.*\n((?:  .*\n)+)", output, re.MULTILINE)[1]
    header, *rows = (re.split(r"  +", line.strip()) for line in table.splitlines())
    return [dict(zip(header, row)) for row in rows]


def summary(directory):
    with Path(directory, "summary.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.cells, self.figures = [], [], {}
        self._inside = self._title = None
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag != "i":
            self._inside = dict(attributes).get("type", tag)

    def handle_endtag(self, tag):
        if tag != "i":
            self._inside = None

    def handle_data(self, data):
        if self._inside in ("td", "th"):
            self.cells.append(data)
        elif self._inside == "span":
            self._title = data
        elif self._inside == "application/json":
            self.figures[self._title] = json.loads(data)

    def curve(self, title, name):
        (trace,) = (trace for trace in self.figures[title]["data"] if trace["name"] == name)
        return list(zip(trace["x"], trace["y"]))
