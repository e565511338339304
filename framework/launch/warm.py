"""Loading once, in the parent, what each forked rank or job would otherwise load for itself."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from framework.rundir.environment import installation

_NEEDS_NO_COMPILER = {"torch.optim.AdamW", "torch.optim.Adam", "torch.optim.SGD", "framework.optim.Muon"}


def warm(settings: Mapping[str, Any]) -> None:
    installation()
    divided = settings["ranks"] != 1 and not str(settings.get("parallel._target_")).endswith(".DDP")
    wanted = {
        "framework.launch.ranks": settings["ranks"] != 1,
        "framework.parallel.pipeline": divided,
        "torch._dynamo": divided or settings["compile"] or settings["optimizer._target_"] not in _NEEDS_NO_COMPILER,
        "tensorboard.summary.writer.record_writer": "tracker.tensorboard._target_" in settings,
        "tensorboard.plugins.hparams.plugin_data_pb2": "tracker.tensorboard._target_" in settings,
        "wandb": "tracker.wandb._target_" in settings,
    }
    for module in (module for module, needed in wanted.items() if needed):
        import_module(module)
