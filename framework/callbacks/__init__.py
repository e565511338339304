"""The shipped callbacks. They use only the events, `event.run` and the directives, as a callback of your own would."""

from framework.callbacks.controller import Controller
from framework.callbacks.diagnostics import DetectAnomaly, GradientReport, Profiler, Throughput
from framework.callbacks.early_stopping import EarlyStopping
from framework.callbacks.ema import EMA
from framework.callbacks.noise import BatchGrowth
from framework.callbacks.spike_guard import SpikeGuard
from framework.callbacks.statistics import Statistics

__all__ = [
    "EMA",
    "BatchGrowth",
    "Controller",
    "DetectAnomaly",
    "EarlyStopping",
    "GradientReport",
    "Profiler",
    "SpikeGuard",
    "Statistics",
    "Throughput",
]
