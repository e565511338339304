"""The shipped callbacks. They use only the events, `event.run` and the directives, as a callback of your own would."""

from framework.callbacks.anomaly import DetectAnomaly
from framework.callbacks.batch_growth import BatchGrowth
from framework.callbacks.controller import Controller
from framework.callbacks.early_stopping import EarlyStopping
from framework.callbacks.ema import EMA
from framework.callbacks.gradient_report import GradientReport
from framework.callbacks.profiler import Profiler
from framework.callbacks.spike_guard import SpikeGuard
from framework.callbacks.statistics import Statistics
from framework.callbacks.throughput import Throughput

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
