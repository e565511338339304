import pytest
import torch
from torch import nn

from framework.callbacks import DetectAnomaly
from tests.jobs import classifying


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.root = nn.Linear(4, 3), nn.Linear(4, 3, bias=False), nn.Parameter(torch.zeros(3))

    def forward(self, inputs):
        return self.used(inputs) + (self.root.sqrt() * 0)


def test_anomaly_detection_names_the_operation_and_is_then_switched_off():
    with pytest.raises(RuntimeError, match="SqrtBackward"), pytest.warns(UserWarning, match="in forward"):
        classifying(model=Branches, callbacks=[DetectAnomaly()]).run()
    assert not torch.is_anomaly_enabled()
