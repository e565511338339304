import json
from pathlib import Path

from tests.jobs import classifying


def test_a_prediction_that_is_not_finite_is_null():
    classifying(predict=lambda model, batch: [float("nan")] * len(batch[0])).write_predictions()
    lines = Path("run/predictions/predictions.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"outputs": None}] * 9
