"""The tracker for Weights & Biases. wandb is imported only when the tracker opens, because that takes half a second."""

import logging
import os
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from framework.compat.wandb import has_stored_login
from framework.core.errors import EXIT_STATUS
from framework.core.files import write_text
from framework.core.loss import Histogram
from framework.trackers.tracker import Tracker, Tracking

log = logging.getLogger(__name__)

_ENVIRONMENT_DEFAULTS = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
# Git remotes, diffs and the console's output can hold credentials. environment.json has them with those taken out.
_PRIVACY_SETTINGS = {"disable_git": True, "save_code": False, "console": "off", "x_disable_meta": True}


@dataclass
class Wandb(Tracker):
    """Logs to Weights & Biases, as one wandb run for the run's directory however often it is resumed.

    With no login or no network it warns once and logs offline, and an outage later on does not hold up training.

    Args:
        project: The wandb project.
        entity: The user or team that owns the project.
        name: The run's name in wandb. By default it is the name of the run's directory.
        group: The run's group in wandb. By default the jobs of a sweep form a group with the sweep's name.
        tags: The run's tags in wandb.
        mode: `online` or `offline`. By default it is `$WANDB_MODE`, or else `online`.
        timeout: The seconds to wait for the server, at the start and again at the end.
        settings: Further arguments for `wandb.Settings`.

    Example:
        Runner(model, task, data, trackers=[Wandb(project="digits", tags=["baseline"])])
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: Sequence[str] = ()
    mode: Literal["online", "offline"] | None = None
    timeout: float = 30
    settings: Mapping[str, Any] = field(default_factory=dict)

    def open(self, run: Tracking) -> None:
        self._folder = run.directory / "wandb"
        id_file = self._folder / "id"  # The first start makes the id up, and stores it for the later ones.
        if not id_file.exists():
            self._folder.mkdir(exist_ok=True)
            write_text(id_file, uuid.uuid4().hex[:12])
        self._id = id_file.read_text()
        self._service_was_running = "WANDB_SERVICE" in os.environ
        self._exit_hooks = (sys.exit, sys.excepthook)
        with ExitStack() as cleanup:
            for name in _ENVIRONMENT_DEFAULTS.keys() - os.environ.keys():
                os.environ[name] = _ENVIRONMENT_DEFAULTS[name]
                cleanup.callback(os.environ.pop, name, None)
            self._wandb_run = self._connect(run)  # It becomes None if wandb stops taking values.
            # wandb's own step is the row's number in metrics.jsonl, so a row has one place however often it is sent.
            self._next_row = 0
            self._rows_in_wandb = self._wandb_run.step
            self._histograms: dict[str, object] = {}
            # A kill loses the rows that wandb had not passed on yet, and an offline start knows of no rows at all.
            for row in run.history():
                self.write(row["step"], row)
            self._cleanup = cleanup.pop_all()

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._wandb_run is not None and self._next_row >= self._rows_in_wandb:
            try:
                self._wandb_run.log({"step": step, **values, **self._histograms}, step=self._next_row, commit=True)
            except Exception as error:
                log.warning("wandb stopped taking values at step %d (%s). metrics.jsonl has them all.", step, error)
                self._wandb_run = None
        self._next_row += 1
        self._histograms = {}

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        import wandb

        self._histograms = {
            key: wandb.Histogram(np_histogram=(each.counts, each.edges)) for key, each in values.items()
        }

    def close(self, status: str) -> None:
        with self._cleanup:
            try:
                if self._wandb_run is not None:
                    self._finish(status)
            except Exception as error:
                logs = self._folder / "latest-run"
                log.warning("wandb did not finish (%s). Upload the rest with: wandb sync %s", error, logs)
                if isinstance(error, TimeoutError):
                    return  # Stopping the service would wait for the server once more, so it is left running.
            self._stop_service()

    def _connect(self, run: Tracking) -> Any:
        """Return a started wandb run, which is offline if it cannot be online."""
        import wandb

        mode = self.mode or os.environ.get("WANDB_MODE", "online")
        if mode != "online":
            return self._init(run, mode)
        try:
            if self._is_logged_in():  # Otherwise wandb would prompt for a key.
                return self._init(run, "online")
            cause = "there is no login"
        except Exception as error:
            cause = " ".join(str(error).split())
            wandb.teardown()  # Its service would hold on to the run's id.
        log.warning("wandb is offline (%s). Upload later with: wandb sync %s", cause, self._folder / "offline-run-*")
        return self._init(run, "offline")

    def _is_logged_in(self) -> bool:
        import wandb

        if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
            return True
        host = self.settings.get("base_url") or wandb.Settings().base_url
        return has_stored_login(os.environ.get("WANDB_BASE_URL", host))

    def _init(self, run: Tracking, mode: Any) -> Any:
        import wandb

        timeouts = {"init_timeout": self.timeout, "finish_timeout": self.timeout}
        wandb_run = wandb.init(
            id=self._id,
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
            settings=wandb.Settings(**{**_PRIVACY_SETTINGS, **timeouts, **self.settings}),
        )
        wandb_run.define_metric("*", step_metric="step")
        return wandb_run

    def _finish(self, status: str) -> None:
        self._wandb_run.summary["status"] = status
        if status == "interrupted":
            self._wandb_run.mark_preempting()
        began = time.monotonic()
        self._wandb_run.finish(exit_code=EXIT_STATUS[status])
        if time.monotonic() - began >= self.timeout:  # wandb then gives up without raising.
            raise TimeoutError(f"no answer in {self.timeout} s")

    def _stop_service(self) -> None:
        """End wandb's background process and undo its exit hooks, unless the user's own code is using them."""
        import wandb

        if self._service_was_running or wandb.run is not None:
            return
        with suppress(Exception, SystemExit):  # wandb raises or exits if its process has died.
            wandb.teardown()
        sys.exit, sys.excepthook = self._exit_hooks
