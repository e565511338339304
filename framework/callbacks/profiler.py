"""torch's profiler, on a schedule."""

import logging
import math

from torch.profiler import ProfilerActivity, profile

from framework import Callback, Event, RunEnd, RunStart, StepDone
from framework.core.errors import require_count
from framework.core.files import write_text, writing

log = logging.getLogger(__name__)


class Profiler(Callback):
    """Profiles a few steps. Each rank writes a trace for Perfetto and a table of operators to the folder `profile`.

    Args:
        after: The step after which recording begins.
        steps: How many steps to record.
        every: If given, recording begins again at this interval.
        shapes: Whether to record the shapes of the operators' inputs.
        memory: Whether to record allocations.
        stacks: Whether to record Python stacks.
    """

    def __init__(
        self,
        after: int = 10,
        steps: int = 5,
        every: int | None = None,
        shapes: bool = False,
        memory: bool = False,
        stacks: bool = False,
    ):
        require_count("profiler.after", after, 0)
        require_count("profiler.steps", steps)
        if every is not None:
            require_count("profiler.every", every, steps)
        self.after = after
        self.steps = steps
        self.every = every
        self.shapes = shapes
        self.memory = memory
        self.stacks = stacks
        # An event makes the host wait for the device, which would show in the trace, so it takes as few as it can.
        self.listen_every = math.gcd(after, steps, every or 0)
        self._recording: profile | None = None
        self._began = 0

    def on_run_start(self, event: RunStart) -> None:
        self._start_if_due(event)

    def on_step_done(self, event: StepDone) -> None:
        if event.step == self._began + self.steps:
            self._write(event)
        self._start_if_due(event)

    def on_run_end(self, event: RunEnd) -> None:
        self._write(event)

    def _start_if_due(self, event: Event) -> None:
        since = event.step - self.after
        if since == 0 or (since > 0 and self.every and since % self.every == 0):
            activities = [ProfilerActivity.CPU]
            if event.run.world.device.type == "cuda":
                activities.append(ProfilerActivity.CUDA)
            self._recording = profile(
                activities=activities, record_shapes=self.shapes, profile_memory=self.memory, with_stack=self.stacks
            )
            self._began = event.step
            self._recording.start()

    def _write(self, event: Event) -> None:
        recording = self._recording
        self.close()
        if recording is None or event.step == self._began:
            return
        path = event.run.directory / "profile" / f"step-{event.step:06d}-rank-{event.rank}.json"
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            recording.export_chrome_trace(str(path))
        order = "self_device_time_total" if event.run.world.device.type == "cuda" else "self_cpu_time_total"
        write_text(path.with_suffix(".txt"), recording.key_averages(self.shapes).table(order, row_limit=40))
        log.info("The profile of steps %d to %d is in %s", self._began + 1, event.step, path.parent)

    def close(self) -> None:
        """Stop recording."""
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()
