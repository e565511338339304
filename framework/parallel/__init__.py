"""Placing the model on ranks, and executing microbatches there."""

from framework.parallel.options import DDP, FSDP, HSDP, Pipeline, TensorParallel

__all__ = ["DDP", "FSDP", "HSDP", "Pipeline", "TensorParallel"]
