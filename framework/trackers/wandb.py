"""Weights & Biases. Whatever goes wrong with it, training goes on."""

import json
import logging
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from framework.core.errors import EXIT_STATUS
from framework.core.files import read_lines, write_text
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
        import wandb

        self.wandb, folder = wandb, run.directory / "wandb"
        folder.mkdir(exist_ok=True)
        if not (folder / "id").exists():
            write_text(folder / "id", uuid.uuid4().hex[:12])
        # wandb cannot forget steps, so those that a killed start already sent are not sent again.
        self._sent: dict[str, int] = next((row for _, row in read_lines(folder / "sent")), {})
        self._record = os.open(folder / "sent", os.O_WRONLY | os.O_CREAT, 0o666)
        mode = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode == "online":
            try:
                if not self._has_key():  # wandb would prompt for one
                    raise LookupError("there is no login")
                self._run = self._start(run, mode)
                return
            except Exception as error:
                log.warning("wandb is offline (%s). Upload later with: wandb sync %s", error, folder / "offline-run-*")
                mode = "offline"
        self._run = self._start(run, mode)

    def _has_key(self) -> bool:
        from wandb.sdk.lib import wbauth

        host = self.settings.get("base_url") or self.wandb.Settings().base_url
        host = os.environ.get("WANDB_BASE_URL", host)
        known = os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
        return bool(known or wbauth.read_netrc_auth(host=host))

    def _start(self, run: Tracking, mode: str) -> Any:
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
            settings=self.wandb.Settings(**{"silent": True, **private, **limits, **self.settings}),
        )
        started.define_metric("*", step_metric="step")
        return started

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        fresh = {key: value for key, value in values.items() if step > self._sent.get(key, -1)}
        if not fresh or self._run is None:
            return
        try:
            self._run.log({"step": step, **fresh})
        except Exception as error:
            log.warning("wandb stopped taking values at step %d (%s). metrics.jsonl has them all.", step, error)
            self._run = None
        self._sent |= dict.fromkeys(fresh, step)
        os.pwrite(self._record, json.dumps(self._sent).encode() + b"\n", 0)  # it only ever grows

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._log(step, values)

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        make = self.wandb.Histogram
        self._log(step, {key: make(np_histogram=(each.counts, each.edges)) for key, each in values.items()})

    def close(self, status: str) -> None:
        os.close(self._record)
        try:
            if self._run is not None:
                self._run.summary["status"] = status
                if status == "interrupted":
                    self._run.mark_preempting()
                self._run.finish(exit_code=EXIT_STATUS[status])
        except Exception as error:
            log.warning("wandb did not finish (%s). metrics.jsonl has every value.", error)
