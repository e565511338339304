import itertools
import json
from pathlib import Path

from framework.callbacks import Profiler
from tests.jobs import classifying
from tests.processes import on_ranks


def test_the_profiler_records_its_steps_on_each_rank():
    def train():
        classifying(callbacks=[Profiler(after=2, steps=4, every=8)], evaluate_every=None).run()

    on_ranks(2, train)
    for (step, steps), rank in itertools.product([(6, 4), (12, 2)], (0, 1)):
        path = Path(f"run/profile/step-{step:06d}-rank-{rank}.json")
        names = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
        assert names.count("TanhBackward0") == steps
        assert "Self CPU" in path.with_suffix(".txt").read_text()
