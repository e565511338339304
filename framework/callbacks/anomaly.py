"""autograd's anomaly detection, for as long as training lasts."""

from contextlib import ExitStack

import torch

from framework.core.events import RunStart


class DetectAnomaly:
    """The first NaN in a backward pass fails the run, with the line of the forward pass that led to it."""

    def __init__(self) -> None:
        self._mode = ExitStack()

    def on_run_start(self, event: RunStart) -> None:
        # A loss scale finds its level by overflowing.
        self._mode.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=event.run.loss_scale is None))

    def close(self) -> None:
        self._mode.close()
