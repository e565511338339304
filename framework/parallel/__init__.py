"""Parallel training: placing the model on ranks, and running microbatches there."""

from framework.parallel.options import DDP, FSDP, HSDP, Parallel, Pipeline, TensorParallel

__all__ = ["DDP", "FSDP", "HSDP", "Parallel", "Pipeline", "TensorParallel"]
