"""The same update on any layout."""

import pytest

from framework.data import FixedAccumulation
from framework.optim import ClipNorm
from framework.parallel import DDP
from tests.jobs import Tagger, assert_weights, plain_loop, rows, sequences, tagging
from tests.processes import on_ranks

# One message for everything, and torch's DDP with a bucket for nearly every parameter.
BOTH_REDUCTIONS = pytest.mark.parametrize("parallel", [DDP(), DDP(bucket_mb=1e-4)], ids=["packet", "buckets"])


@BOTH_REDUCTIONS
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_split_matches_the_full_batch_loop(ranks, parallel):
    examples = sequences(41)  # three batches of 13, then one that is smaller than the rank count
    model, expected = plain_loop(Tagger, examples, 13, 20, max_norm=0.3)

    def train():
        for steps in (1, 2, 3, 4):
            options = {"accumulation": FixedAccumulation(steps), "clipping": ClipNorm(0.3), "parallel": parallel}
            tagging(examples, 13, 20, f"run{steps}", **options).run()

    on_ranks(ranks, train)
    assert max(row["grad_norm"] for row in expected) > 0.3
    for steps in (1, 2, 3, 4):
        assert_weights(f"run{steps}", model, 1e-10)
        for row, reference in zip(rows(f"run{steps}"), expected, strict=True):
            assert {key: row[key] for key in reference} == pytest.approx(reference, abs=1e-10)
