"""What reaches a run from outside the loop: signals, the clock, a failed save, a pause, and control requests."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.core.directives import Actions, Directive, Evaluate, Save, Set, Stop
from framework.core.errors import RunError
from framework.core.files import COUNT, check_schema, read_json_lines, to_json, write_text
from framework.distributed.signals import interruption
from framework.distributed.world import World
from framework.engine.counters import Counters
from framework.engine.directives import Asked, Directives
from framework.rundir.directory import RunDir
from framework.rundir.mailbox import Mailbox, checked_request

log = logging.getLogger(__name__)
_CHECK_EVERY = 0.1  # seconds between two looks at the disk
_DIRECTIVES: dict[str, Callable[[str], Directive]] = {"save": Save, "evaluate": Evaluate, "stop": Stop}

Request = dict[str, Any]  # its `id`, the hyperparameters to `set`, and the actions to `do`


@dataclass
class _RankReport:
    """What one rank has found."""

    interruption: str | None
    timers_due: set[str]
    save_failed: bool
    control_requests: list[Request]


@dataclass(kw_only=True)
class Requests:
    """Turns what comes from outside into directives that act on all ranks after the same step.

    Each rank checks by itself, which is cheap. Only when one has found something do the ranks exchange it.
    """

    run_dir: RunDir
    world: World
    counters: Counters
    directives: Directives
    store: CheckpointStore
    deadline: float  # the `time.monotonic()` at which the run is interrupted
    pause_at: int | None  # the step after which it is
    timers: Mapping[str, float]  # the seconds between two of `log`, `evaluate` or `save`, where given in clock time

    def __post_init__(self) -> None:
        self.interrupted: str | None = None  # why the run is to save and end for now
        self._due_at = {name: time.monotonic() + seconds for name, seconds in self.timers.items()}
        self._next_check = 0.0
        self._mailbox = Mailbox(self.run_dir.path)
        self._replies: dict[str, dict[str, Any]] = {}
        # A request that bears on the result is written to a journal, so that a resume from an earlier checkpoint
        # can repeat it at the same step.
        self._journal = self.world.broadcast_from_rank0(self._read_journal)
        self._to_repeat = sorted(self._journal, key=lambda request: request["step"])
        self._applied: list[str] = []  # the ids of the journal's requests that the run's state includes

    def _read_journal(self) -> list[Request]:
        journal = [request for _, request in read_json_lines(self.run_dir.changes)]
        for request in journal:
            checked_request(request, self.run_dir.changes)
            check_schema(request, {"step": COUNT, "id": str}, self.run_dir.changes)
        return journal

    def check_locally(self) -> bool:
        """Whether this rank has found something. This is no collective, and mostly only reads the clock."""
        if interruption.reason:
            return True
        now = time.monotonic()
        if now < self._next_check:
            return False
        if now >= self.deadline or self._timers_due() or self.store.failed:
            return True
        if self.world.is_rank0 and self._mailbox.waiting():
            return True
        self._next_check = now + _CHECK_EVERY
        return False

    def _timers_due(self) -> set[str]:
        return {name for name, due_at in self._due_at.items() if time.monotonic() >= due_at}

    def apply_scheduled(self) -> None:
        """Apply what was fixed beforehand to a step that the run has reached: the journal's requests, and a pause."""
        step = self.counters.step
        while self._to_repeat and self._to_repeat[0]["step"] <= step:
            request = self._to_repeat.pop(0)
            self._applied.append(request["id"])
            try:
                self._submit(request)
            except RunError as error:
                log.warning("The change of step %d no longer fits the run. %s", request["step"], error)
        if self.pause_at is not None and step >= self.pause_at:
            self.interrupted = "paused"

    def poll(self, pending: bool) -> None:
        """Pass on what has come in, after a step. This is collective.

        Args:
            pending: Whether `check_locally` was true on any rank during the step.
        """
        self.apply_scheduled()
        # A single process has no one to agree with, so it checks at the last moment.
        if pending or (self.world.size == 1 and self.check_locally()):
            self._exchange()
        if self.interrupted:
            self.directives.add(Actions(save=True))  # It only saves, so that it leaves no trace in the result.

    def _exchange(self) -> None:
        out_of_time = "time_limit" if time.monotonic() >= self.deadline else None
        received = self._mailbox.receive() if self.world.is_rank0 else []
        mine = _RankReport(interruption.reason or out_of_time, self._timers_due(), self.store.failed, received)
        reports = self.world.all_gather_object(mine)

        self.interrupted = next((each.interruption for each in reports if each.interruption), self.interrupted)
        if any(report.save_failed for report in reports):
            self.store.wait()  # This raises the save's error.
        for request in reports[0].control_requests:
            self._serve(request)
        due = {name for report in reports for name in report.timers_due}
        for name in due:
            self._due_at[name] = time.monotonic() + self.timers[name]
        self.directives.add(Actions(log="log" in due, evaluate="evaluate" in due, save="save" in due))

    def _serve(self, request: Request) -> None:
        try:
            self._submit(request)
        except RunError as error:
            self._replies[request["id"]] = {"error": str(error)}
            return
        step = self.counters.step
        self._replies[request["id"]] = {"step": step}
        to_repeat = [action for action in request["do"] if action in ("evaluate", "stop")]
        if request["set"] or to_repeat:
            self._applied.append(request["id"])
            self._journal.append({"step": step, **request, "do": to_repeat})
            text = "".join(to_json(each) + "\n" for each in self._journal)
            self.world.broadcast_from_rank0(lambda: write_text(self.run_dir.changes, text))

    def _submit(self, request: Request) -> None:
        changes = [Set(key, value, "requested") for key, value in request["set"].items()]
        actions = [_DIRECTIVES[action]("requested") for action in request["do"] if action in _DIRECTIVES]
        self.directives.submit([Asked("control", directive) for directive in (*changes, *actions)])

    def reply(self, status: Callable[[], dict[str, Any]]) -> None:
        """Confirm the control requests, once what they asked for is done. `status` describes the run."""
        replies, self._replies = self._replies, {}
        if replies:
            self.store.wait()
        if self.world.is_rank0:
            for name, reply in replies.items():
                self._mailbox.reply(name, reply | status())

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self._applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._applied = state["applied"]
        self._to_repeat = [request for request in self._to_repeat if request["id"] not in self._applied]
