"""autograd's anomaly detection, for as long as training lasts."""

from contextlib import ExitStack

import torch

from framework import Callback, RunStart


class DetectAnomaly(Callback):
    """Fails the run at the first NaN in a backward pass, and shows the line of the forward pass that led to it."""

    def __init__(self) -> None:
        self._mode = ExitStack()

    def on_run_start(self, event: RunStart) -> None:
        # A loss scale finds its level by overflowing, so NaNs are expected with one.
        self._mode.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=not event.run.loss_scaled))

    def close(self) -> None:
        """Put autograd's mode back."""
        self._mode.close()
