"""The parts of an update: parameter groups, optimizers, schedules, precision and clipping."""

from framework.optim.gradients import ClipNorm, ClipPerGroup, ClipValue, NoClipping
from framework.optim.groups import NO_DECAY
from framework.optim.muon import Muon
from framework.optim.precision import BF16, FP16, FP32, FP64, AutoPrecision, Precision
from framework.optim.schedule import Phase, Schedule, TorchSchedule

__all__ = [
    "BF16",
    "FP16",
    "FP32",
    "FP64",
    "NO_DECAY",
    "AutoPrecision",
    "ClipNorm",
    "ClipPerGroup",
    "ClipValue",
    "Muon",
    "NoClipping",
    "Phase",
    "Precision",
    "Schedule",
    "TorchSchedule",
]
