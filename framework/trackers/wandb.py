"""Weights & Biases. Whatever goes wrong with it, training goes on."""

import logging
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from framework.core.errors import EXIT_STATUS
from framework.core.files import write_text
from framework.core.loss import Histogram
from framework.trackers.tracker import Tracker, Tracking

log = logging.getLogger(__name__)


@dataclass
class Wandb(Tracker):
    """`settings` go to `wandb.Settings`. `timeout` is the seconds to wait for the server, at the start and end."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    mode: Literal["online", "offline"] | None = None
    timeout: float = 30
    settings: Mapping[str, Any] = field(default_factory=dict)

    def open(self, run: Tracking) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        self.wandb, folder = wandb, run.directory / "wandb"
        folder.mkdir(exist_ok=True)
        if not (folder / "id").exists():
            write_text(folder / "id", uuid.uuid4().hex[:12])
        self._run, self._logs = self._connect(run), folder / "latest-run"
        # wandb's own step is the row's number in metrics.jsonl, so a row has one place however often it is sent.
        # A kill loses the rows that wandb had not passed on, and an offline start knows of none.
        self._row, self._known = 0, self._run.step
        self._histograms: dict[str, Any] = {}
        for row in run.history():
            self.write(row["step"], row)

    def _connect(self, run: Tracking) -> Any:
        mode = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode == "online":
            try:
                if not self._has_key():  # wandb would prompt for one
                    raise LookupError("there is no login")
                return self._start(run, mode)
            except Exception as error:
                cause, logs = " ".join(str(error).split()), run.directory / "wandb" / "offline-run-*"
                log.warning("wandb is offline (%s). Upload later with: wandb sync %s", cause, logs)
                self.wandb.teardown()  # its service would hold on to the run's id
                mode = "offline"
        return self._start(run, mode)

    def _has_key(self) -> bool:
        from wandb.sdk.lib import wbauth

        host = self.settings.get("base_url") or self.wandb.Settings().base_url
        host = os.environ.get("WANDB_BASE_URL", host)
        known = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
        return bool(known or wbauth.read_netrc_auth(host=host))

    def _start(self, run: Tracking, mode: Any) -> Any:
        # Git remotes, diffs and the console can hold credentials; environment.json has them cleaned.
        private = {"disable_git": True, "save_code": False, "console": "off", "x_disable_meta": True}
        limits = {"init_timeout": self.timeout, "finish_timeout": self.timeout}
        started = self.wandb.init(
            id=(run.directory / "wandb" / "id").read_text(),
            resume="allow" if mode == "online" else None,
            project=self.project,
            entity=self.entity,
            name=self.name or run.directory.name,
            group=self.group or run.group,
            tags=list(self.tags),
            dir=run.directory,
            mode=mode,
            config=dict(run.hyperparameters),
            reinit="create_new",
            settings=self.wandb.Settings(**{**private, **limits, **self.settings}),
        )
        started.define_metric("*", step_metric="step")
        return started

    def write(self, step: int, values: Mapping[str, float]) -> None:
        row, histograms = self._row, self._histograms
        self._row, self._histograms = row + 1, {}
        if row < self._known or self._run is None:
            return
        try:
            self._run.log({"step": step, **values, **histograms}, step=row, commit=True)
        except Exception as error:
            log.warning("wandb stopped taking values at step %d (%s). metrics.jsonl has them all.", step, error)
            self._run = None

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        make = self.wandb.Histogram
        self._histograms = {key: make(np_histogram=(each.counts, each.edges)) for key, each in values.items()}

    def close(self, status: str) -> None:
        try:
            if self._run is not None:
                self._run.summary["status"] = status
                if status == "interrupted":
                    self._run.mark_preempting()
                began = time.monotonic()
                self._run.finish(exit_code=EXIT_STATUS[status])
                if time.monotonic() - began >= self.timeout:  # wandb then gives up without raising
                    raise TimeoutError(f"no answer in {self.timeout} s")
        except Exception as error:
            log.warning("wandb did not finish (%s). Upload the rest with: wandb sync %s", error, self._logs)
