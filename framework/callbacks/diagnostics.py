"""Callbacks that find out where a run's gradients go wrong, and where its time and memory go."""

import logging
import math
import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from framework import Callback, Event, GradientsUnscaled, MetricsLogged, Progress, RunEnd, RunStart, StepDone
from framework.core.errors import list_some, require_count
from framework.core.files import write_json, write_text, writing
from framework.core.tensors import local_tensor

log = logging.getLogger(__name__)


_KINDS = {"non_finite": "a non-finite gradient", "missing": "no gradient"}
Findings = dict[str, dict[str, dict[str, int]]]  # by kind and parameter: the first and last step, and how many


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


class GradientReport(Callback):
    """Warns the first time that a parameter gets a non-finite gradient, or none.

    It leaves all findings in `gradient_report.json`, also when the run fails.

    Args:
        every: The steps between two checks.
    """

    def __init__(self, every: int = 1):
        require_count("gradient_report.every", every)
        self.listen_every = every
        self.findings: Findings = {kind: {} for kind in _KINDS}
        self._path: Path | None = None

    def on_run_start(self, event: RunStart) -> None:
        if not event.resumed:
            self.findings = {kind: {} for kind in _KINDS}
        self._path = event.run.directory / "gradient_report.json" if event.rank == 0 else None

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        norm_is_finite = math.isfinite(event.grad_norm)
        on_this_rank = set()
        for entry in event.run.owned_parameters():
            if (gradient := entry.parameter.grad) is None:
                on_this_rank.add(("missing", entry.name))
            elif not norm_is_finite and not local_tensor(gradient).to_dense().isfinite().all():
                on_this_rank.add(("non_finite", entry.name))
        if found := set().union(*event.run.world.all_gather_object(on_this_rank)):
            for kind in _KINDS:
                self._record(kind, [entry.name for entry in event.catalog if (kind, entry.name) in found], event.step)

    def _record(self, kind: str, names: list[str], step: int) -> None:
        known = self.findings[kind]
        if new := [name for name in names if name not in known]:
            log.warning("At step %d, %s got %s.", step, list_some(new), _KINDS[kind])
        for name in names:
            finding = known.setdefault(name, {"first": step, "last": 0, "count": 0})
            finding["last"] = step
            finding["count"] += 1

    def close(self) -> None:
        """Write the report."""
        if self._path:
            write_json(self._path, self.findings)

    def state_dict(self) -> Findings:
        return self.findings

    def load_state_dict(self, state: Findings) -> None:
        self.findings = state


class Throughput(Callback):
    """Logs speed, time and peak memory with each training row, for the steps since the row before.

    `throughput/*` are per second. `time/*` are seconds per step, each of the rank that spent the most, and `compute`
    is what the others leave of `step`. Nothing runs inside a step.
    """

    def on_run_start(self, event: RunStart) -> None:
        self._before = _counts(event.run.progress)

    def on_metrics_logged(self, event: MetricsLogged) -> None:
        run = event.run
        now = _counts(run.progress)
        gained = {name: value - self._before[name] for name, value in now.items()}
        self._before = now
        by_rank = run.world.all_gather_object(gained | _memory(run.world.device))
        most = {name: max(values[name] for values in by_rank) for name in by_rank[0]}
        steps = most["steps"]
        seconds = most["seconds"]
        if not steps:
            return
        spent = {activity: most[activity] for activity in run.progress.seconds}
        spent |= {"compute": max(0, seconds - sum(spent.values())), "step": seconds}
        event.log({f"throughput/{name}_per_second": most[name] / seconds for name in ("steps", "examples", "tokens")})
        event.log({f"time/{name}": value / steps for name, value in spent.items()})
        event.log({name: value for name, value in most.items() if name.startswith("memory/")})


def _counts(progress: Progress) -> dict[str, float]:
    work = {"steps": progress.step, "examples": progress.examples, "tokens": progress.tokens}
    return {**work, **progress.seconds, "seconds": time.perf_counter()}


def _memory(device: torch.device) -> dict[str, float]:
    """The peak memory in GB since the process began."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        peaks["allocated"] = torch.cuda.max_memory_allocated(device)
        peaks["reserved"] = torch.cuda.max_memory_reserved(device)
    return {f"memory/{name}_gb": size / 1e9 for name, size in peaks.items()}


@dataclass(eq=False)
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

    after: int = 10
    steps: int = 5
    every: int | None = None
    shapes: bool = False
    memory: bool = False
    stacks: bool = False

    def __post_init__(self) -> None:
        require_count("profiler.after", self.after, 0)
        require_count("profiler.steps", self.steps)
        if self.every is not None:
            require_count("profiler.every", self.every, self.steps)
        # An event makes the host wait for the device, which would show in the trace, so it takes as few as it can.
        self.listen_every = math.gcd(self.after, self.steps, self.every or 0)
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
