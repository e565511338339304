"""Trackers copy a run's metrics to other tools. They run on rank 0 alone."""

from framework.trackers.csv import CSV
from framework.trackers.tensorboard import TensorBoard
from framework.trackers.tracker import Tracker, Tracking
from framework.trackers.wandb import Wandb

__all__ = ["CSV", "TensorBoard", "Tracker", "Tracking", "Wandb"]
