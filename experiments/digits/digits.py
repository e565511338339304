"""Handwritten digits of 8 by 8 pixels.

digits.csv.gz is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(1998, UCI Machine Learning Repository, CC BY 4.0), as scikit-learn ships it: 1,797 labelled images.
"""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


def dataset(split: Literal["train", "val"]) -> TensorDataset:
    """Return 64 pixels from -1 to 1, and the digit, for each image. Every fifth image is for validation."""
    table = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.int64))
    is_val = torch.arange(len(table)) % 5 == 0
    rows = table[is_val if split == "val" else ~is_val]
    return TensorDataset(rows[:, :64] / 8 - 1, rows[:, 64].clone())


class MLP(nn.Sequential):
    """A classifier with two hidden layers.

    Args:
        width: The units in each hidden layer.
        dropout: The probability of dropping a hidden unit.
    """

    def __init__(self, width: int = 128, dropout: float = 0.0):
        layers: list[nn.Module] = []
        for inputs in (64, width):
            layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(*layers, nn.Linear(width, 10))
