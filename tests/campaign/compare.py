"""What a finished run or sweep left, in a form that must equal the undisturbed one's."""

import json
import logging
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

from framework.checkpoint.manifest import verify

_EXACT = ("weights/*", "metrics.jsonl", "metrics.csv", "summary.csv", "gradient_report.json")
logging.getLogger("tensorboard").addFilter(lambda record: "Purging expired events" not in record.getMessage())


def runs_in(directory):
    return sorted(path.parent for path in directory.rglob("environment.json"))


def status_of(run):
    path = run / "result.json"
    return json.loads(path.read_text())["status"] if path.exists() else None


def outcome(directory):
    found = {path: path.read_bytes() for pattern in _EXACT for path in directory.rglob(pattern)}
    for run in runs_in(directory):
        assert status_of(run) in ("completed", "stopped"), f"{run} is {status_of(run)}"
        result = json.loads((run / "result.json").read_text())
        found |= {run / "result.json" / key: value for key, value in result.items() if key != "seconds"}
        verify(run / result["best"]["checkpoint"])
        events = EventAccumulator(str(run / "tensorboard"), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
        for kind, read in {"scalars": events.Scalars, "histograms": events.Histograms}.items():
            for tag in events.Tags()[kind]:
                points = [[value for key, value in vars(each).items() if key != "wall_time"] for each in read(tag)]
                found[run / "tensorboard" / tag] = repr(points)  # as text, because NaN differs from itself
    hidden = [path for path in directory.rglob(".*") if path.name not in (".lock", ".code")]
    found |= dict.fromkeys([*hidden, *directory.glob("report.html")], "present")
    return {str(Path(path).relative_to(directory)): value for path, value in found.items()}


def assert_same(directory, expected):
    found = outcome(directory)
    different = sorted(name for name in {*found, *expected} if found.get(name) != expected.get(name))
    assert not different, f"differs from the undisturbed run in: {', '.join(different[:12])}"
