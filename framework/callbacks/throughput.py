"""How fast the run goes, where its time goes, and how much memory it takes."""

import resource
import sys
import time

import torch

from framework import Callback, MetricsLogged, Progress, RunStart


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
        peaks |= {
            "allocated": torch.cuda.max_memory_allocated(device),
            "reserved": torch.cuda.max_memory_reserved(device),
        }
    return {f"memory/{name}_gb": size / 1e9 for name, size in peaks.items()}
