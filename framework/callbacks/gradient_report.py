"""Which parameters get non-finite gradients, and which get none."""

import logging
import math
from pathlib import Path

from framework.callbacks.probes import counted
from framework.core.errors import require_count
from framework.core.events import GradientsUnscaled, RunStart
from framework.core.files import write_json
from framework.core.tensors import local

log = logging.getLogger(__name__)
_KINDS = {"non_finite": "a non-finite gradient", "missing": "no gradient"}
_NAMED = 8
Findings = dict[str, dict[str, dict[str, int]]]  # by kind and parameter: the first and last step, and how many


class GradientReport:
    """Warns the first time for each parameter, and leaves `gradient_report.json`, also when the run fails."""

    def __init__(self, every: int = 1):
        require_count("gradient_report.every", every)
        self.listen_every = every
        self.findings: Findings = {kind: {} for kind in _KINDS}
        self._path: Path | None = None

    def on_run_start(self, event: RunStart) -> None:
        if not event.step:
            self.findings = {kind: {} for kind in _KINDS}
        self._path = event.run.directory / "gradient_report.json" if event.run.world.is_rank0 else None

    def on_gradients_unscaled(self, event: GradientsUnscaled) -> None:
        suspect, mine = not math.isfinite(event.grad_norm), set()
        for entry in counted(event.run):
            if (gradient := entry.parameter.grad) is None:
                mine.add(("missing", entry.name))
            elif suspect and not local(gradient).to_dense().isfinite().all():
                mine.add(("non_finite", entry.name))
        found = set().union(*event.run.world.all_gather_object(mine))
        for kind, known in self.findings.items() if found else ():
            names = [entry.name for entry in event.catalog if (kind, entry.name) in found]
            if new := [name for name in names if name not in known]:
                more = f" and {len(new) - _NAMED} more" * (len(new) > _NAMED)
                log.warning("At step %d, %s%s got %s.", event.step, ", ".join(new[:_NAMED]), more, _KINDS[kind])
            for name in names:
                record = known.setdefault(name, {"first": event.step, "last": 0, "count": 0})
                record |= {"last": event.step, "count": record["count"] + 1}

    def close(self) -> None:
        if self._path:
            write_json(self._path, self.findings)

    def state_dict(self) -> Findings:
        return self.findings

    def load_state_dict(self, state: Findings) -> None:
        self.findings = state
