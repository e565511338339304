"""What reaches a run from outside the loop: signals, the clock, a failed save, and control requests."""

import logging
import math
import time
from typing import Any

from framework.checkpoint.store import CheckpointStore
from framework.core import directives as ask
from framework.core.duration import Duration
from framework.core.errors import RunError
from framework.core.files import read_lines, to_json, write_text
from framework.core.schema import COUNT, check_schema
from framework.core.timeline import Interval
from framework.distributed.signals import interruption
from framework.engine.run import Run
from framework.engine.steering import Steering
from framework.rundir.mailbox import Mailbox, checked_request

log = logging.getLogger(__name__)
_LOOK_EVERY = 0.1  # seconds
_ACTIONS = {"save": ask.Save, "evaluate": ask.Evaluate, "stop": ask.Stop}


class Outside:
    """Each rank looks by itself, cheaply. Only when one has news do all confer, after the same step."""

    def __init__(self, run: Run, steering: Steering, checkpoints: CheckpointStore, began: float):
        self.run, self.steering, self.checkpoints = run, steering, checkpoints
        limit = run.settings.time_limit
        self.deadline = began + float(Duration.parse(limit).amount) if limit else math.inf
        self.clocks: dict[str, Interval] = {}  # the intervals that go by clock time
        self.interrupted: str | None = None
        self.mailbox, self.journal = Mailbox(run.directory), run.directory / "changes.jsonl"
        self._next_look = 0.0
        self._answers: list[tuple[str, dict[str, Any]]] = []
        self._recorded = run.world.broadcast_from_rank0(self._read_journal)
        self._ahead = sorted(
            (each for each in self._recorded if each["id"] not in run.followed), key=lambda each: each["step"]
        )

    def _read_journal(self) -> list[dict[str, Any]]:
        entries = [entry for _, entry in read_lines(self.journal)]
        for entry in entries:
            checked_request(entry, self.journal)
            check_schema(entry, {"step": COUNT, "id": str}, self.journal)
        return entries

    def has_news(self) -> bool:
        if interruption.reason:
            return True
        now = time.monotonic()
        if now < self._next_look:
            return False
        due = now >= self.deadline or any(interval.due() for interval in self.clocks.values())
        news = due or self.checkpoints.failed or (self.run.world.is_rank0 and bool(self.mailbox.waiting()))
        self._next_look = now if news else now + _LOOK_EVERY
        return news

    def confer(self) -> set[str]:
        """Act on every rank's news. Gives the names of the intervals that are due."""
        world = self.run.world
        reason = interruption.reason or ("time_limit" if time.monotonic() >= self.deadline else None)
        due = {name for name, interval in self.clocks.items() if interval.due()}
        news = world.all_gather_object(
            (reason, due, self.checkpoints.failed, self.mailbox.receive() if world.is_rank0 else [])
        )
        self.interrupted = next((reason for reason, *_ in news if reason), None)
        if any(failed for _, _, failed, _ in news):
            self.checkpoints.wait()
        for request in news[0][3]:
            self._serve(request)
        return {name for _, due, _, _ in news for name in due}

    def _serve(self, request: dict[str, Any]) -> None:
        run = self.run
        try:
            self._follow(request)
        except RunError as error:
            self._answers.append((request["id"], {"error": str(error)}))
            return
        self._answers.append((request["id"], {"step": run.progress.step}))
        lasting = [action for action in request["do"] if action in ("evaluate", "stop")]
        if request["set"] or lasting:
            run.followed.append(request["id"])
            self._recorded.append({"step": run.progress.step, **request, "do": lasting})
            run.world.broadcast_from_rank0(
                lambda: write_text(self.journal, "".join(to_json(each) + "\n" for each in self._recorded))
            )

    def _follow(self, request: dict[str, Any]) -> None:
        changes = [ask.Set(key, value, "requested") for key, value in request["set"].items()]
        actions = [_ACTIONS[action]("requested") for action in request["do"] if action in _ACTIONS]
        self.steering.follow([("control", directive) for directive in (*changes, *actions)])

    def replay(self) -> None:
        """Make again, at their steps, the changes that came after the checkpoint."""
        while self._ahead and self._ahead[0]["step"] <= self.run.progress.step:
            request = self._ahead.pop(0)
            self.run.followed.append(request["id"])
            try:
                self._follow(request)
            except RunError as error:
                log.warning("The change of step %d no longer fits the run. %s", request["step"], error)

    def answer(self) -> None:
        """Confirm the requests, once what they asked for has been done."""
        if not self._answers:
            return
        run, answers, self._answers = self.run, self._answers, []
        self.checkpoints.wait()
        run.logbook.finish_row()
        status = {"done": run.timeline.fraction, "metrics": run.latest, "best": run.best, "live": run.live.values}
        for name, answer in answers if run.world.is_rank0 else ():
            self.mailbox.reply(name, answer | status)
