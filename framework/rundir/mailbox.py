"""How `framework.control` talks to a live run: request and reply files in the run's `control` folder."""

import logging
import re
import time
import uuid
from pathlib import Path
from typing import Any

from framework.core.errors import DamagedFileError, RunError
from framework.core.files import read_json_object, write_json, writing
from framework.rundir.directory import RunDir

log = logging.getLogger(__name__)
ACTIONS = ("save", "evaluate", "stop", "status")
_LARGEST_REQUEST = 2**16  # bytes
_REQUEST_NAME = re.compile(r"[\w-]{1,64}\.request", re.ASCII)


class Mailbox:
    """The control requests and replies of the run in `directory`.

    The sender uses `send`, `take_reply` and `withdraw`, and the run uses `waiting`, `receive` and `reply`. Whoever
    deletes a request's file first owns the request, so it is never both withdrawn and followed.
    """

    def __init__(self, directory: Path):
        self.folder = RunDir(directory).control

    def send(self, changes: dict[str, Any], actions: list[str]) -> str:
        """Ask the run to change settings and to do some of `ACTIONS`. Return the name of the request."""
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        write_json(self.folder / f"{name}.request", {"set": changes, "do": actions})
        return name

    def withdraw(self, name: str) -> bool:
        """Delete a request. Return False if the other side had already deleted it."""
        try:
            (self.folder / f"{name}.request").unlink()
        except FileNotFoundError:
            return False
        return True

    def take_reply(self, name: str) -> dict[str, Any] | None:
        """Read and delete the reply to a request, or return None if there is none yet."""
        path = self.folder / f"{name}.reply"
        if not path.exists():
            return None
        reply = read_json_object(path)
        path.unlink()
        return reply

    def waiting(self) -> list[Path]:
        """The files of the requests that have not been received, oldest first."""
        return sorted(
            path for path in self.folder.glob("*.request") if _REQUEST_NAME.fullmatch(path.name) and path.is_file()
        )

    def receive(self) -> list[dict[str, Any]]:
        """Take the waiting requests, each with its name as `id`. A malformed one gets an error as its reply."""
        requests = []
        for path in self.waiting():
            try:
                request = checked_request(read_json_object(path, _LARGEST_REQUEST), path)
            except DamagedFileError as error:
                if self.withdraw(path.stem):
                    self.reply(path.stem, {"error": str(error)})
                continue
            if self.withdraw(path.stem):
                requests.append({**request, "id": path.stem})
        return requests

    def reply(self, name: str, answer: dict[str, Any]) -> None:
        """Answer a request. A failure to write is only logged, because it is no reason to end the run."""
        try:
            write_json(self.folder / f"{name}.reply", answer)
        except RunError as error:
            log.warning("A control request could not be answered. %s", error)


def checked_request(request: object, path: Path) -> dict[str, Any]:
    """Return the `set` and `do` of a request that was read from `path`, and refuse one of another form."""
    fields = request if isinstance(request, dict) else {}
    changes = fields.get("set")
    actions = fields.get("do")
    if not (isinstance(changes, dict) and isinstance(actions, list) and all(each in ACTIONS for each in actions)):
        raise DamagedFileError(f"{path} must hold `set`, a mapping, and `do`, a list of {', '.join(ACTIONS)}.")
    for key, value in changes.items():
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise DamagedFileError(f"In {path}, {key} must be a number, a duration or a list of numbers.")
    return {"set": changes, "do": actions}
