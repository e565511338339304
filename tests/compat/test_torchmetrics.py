"""Merged states of a torchmetrics object give what one object that saw everything gives."""

import pytest
import torch

from framework.compat.torchmetrics import compute_from, merge_states, merges_incrementally, unsynchronised_copy

torchmetrics = pytest.importorskip("torchmetrics")


@pytest.mark.filterwarnings("error:The ``compute`` method")
@pytest.mark.parametrize(
    ("name", "incremental"), [("MeanSquaredError", True), ("PearsonCorrCoef", False), ("CosineSimilarity", False)]
)
def test_merged_states_compute_as_one_object_would(name, incremental):
    outputs, targets = torch.randn(2, 12, 1, generator=torch.Generator().manual_seed(0))
    make = getattr(torchmetrics, name)
    states = []
    for part in (slice(0, 5), slice(5, 12)):
        metric = make()
        metric.update(outputs[part], targets[part])
        states.append(metric.metric_state)
    copied = unsynchronised_copy(metric)
    torch.testing.assert_close(compute_from(copied, merge_states(copied, states)), make()(outputs, targets))
    assert merges_incrementally(copied) == incremental


def test_a_copy_computes_without_other_ranks():
    metric = torchmetrics.SumMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda *_, **__: 1 / 0)
    metric.update(3)
    assert compute_from(unsynchronised_copy(metric), metric.metric_state) == 3
