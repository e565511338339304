"""Datasets and their batches: which examples go to which rank, in an order that a run can resume."""

from framework.data.batch_split import AutoAccumulation, FixedAccumulation, MicroBatchAccumulation
from framework.data.collate import Pad
from framework.data.mixture import mix
from framework.data.spec import Data
from framework.data.text import Text, Tokens, vocabulary_size

__all__ = [
    "AutoAccumulation",
    "Data",
    "FixedAccumulation",
    "MicroBatchAccumulation",
    "Pad",
    "Text",
    "Tokens",
    "mix",
    "vocabulary_size",
]
