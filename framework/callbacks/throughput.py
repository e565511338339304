"""How fast the run goes, where its time goes, and how much memory it takes."""

import resource
import sys
import time

import torch

from framework.core.events import Event, MetricsLogged, RunStart


class Throughput:
    """Logs with each training row, for the steps since the one before. Nothing runs inside a step.

    `time/*` are seconds per step. Each is that of the rank that spent the most, and `compute` is the rest.
    """

    def on_run_start(self, event: RunStart) -> None:
        self._before = _counters(event)

    def on_metrics_logged(self, event: MetricsLogged) -> None:
        run, now = event.run, _counters(event)
        mine, self._before = {name: value - self._before[name] for name, value in now.items()}, now
        views = run.world.all_gather_object(mine | _memory(run.world.device))
        most = {name: max(view[name] for view in views) for name in views[0]}
        steps, seconds = most["steps"], most["seconds"]
        if not steps:
            return
        spent = {name: most[name] for name in run.spent}
        spent |= {"compute": max(0, seconds - sum(spent.values())), "step": seconds}
        event.log({f"throughput/{name}_per_second": most[name] / seconds for name in ("steps", "examples", "tokens")})
        event.log({f"time/{name}": value / steps for name, value in spent.items()})
        event.log({name: value for name, value in most.items() if name.startswith("memory/")})


def _counters(event: Event) -> dict[str, float]:
    progress = event.run.progress
    done = {"steps": progress.step, "examples": progress.examples, "tokens": progress.tokens}
    return {**done, **event.run.spent, "seconds": time.perf_counter()}


def _memory(device: torch.device) -> dict[str, float]:
    """Peaks since the process began."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if device.type == "cuda":
        peaks |= {
            "allocated": torch.cuda.max_memory_allocated(device),
            "reserved": torch.cuda.max_memory_reserved(device),
        }
    return {f"memory/{name}_gb": size / 1e9 for name, size in peaks.items()}
