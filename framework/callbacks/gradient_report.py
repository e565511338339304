"""Which parameters get non-finite gradients, and which get none."""

import logging
import math
from pathlib import Path

from framework import Callback, GradientsUnscaled, RunStart
from framework.core.errors import require_count
from framework.core.files import write_json
from framework.core.tensors import local_tensor

log = logging.getLogger(__name__)
_KINDS = {"non_finite": "a non-finite gradient", "missing": "no gradient"}
_MOST_NAMED = 8
Findings = dict[str, dict[str, dict[str, int]]]  # by kind and parameter: the first and last step, and how many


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
            more = f" and {len(new) - _MOST_NAMED} more" if len(new) > _MOST_NAMED else ""
            log.warning("At step %d, %s%s got %s.", step, ", ".join(new[:_MOST_NAMED]), more, _KINDS[kind])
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
