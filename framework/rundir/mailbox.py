"""How `framework.control` talks to a live run: request and reply files in the run's `control` folder."""

import logging
import re
import time
import uuid
from pathlib import Path
from typing import Any

from framework.core.errors import DamagedFileError, RunError
from framework.core.files import read_object, write_json, writing

log = logging.getLogger(__name__)
ACTIONS = ("save", "evaluate", "stop", "status")
_LIMIT = 2**16
_REQUEST = re.compile(r"[\w-]{1,64}\.request", re.ASCII)


class Mailbox:
    def __init__(self, directory: Path):
        self.folder = directory / "control"

    def send(self, changes: dict[str, Any], actions: list[str]) -> str:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        write_json(self.folder / f"{name}.request", {"set": changes, "do": actions})
        return name

    def withdraw(self, name: str) -> bool:
        """False if the run has already taken the request."""
        try:
            (self.folder / f"{name}.request").unlink()
        except FileNotFoundError:
            return False
        return True

    def take_reply(self, name: str) -> dict[str, Any] | None:
        path = self.folder / f"{name}.reply"
        if not path.exists():
            return None
        reply = read_object(path)
        path.unlink()
        return reply

    def waiting(self) -> list[Path]:
        return sorted(
            path for path in self.folder.glob("*.request") if _REQUEST.fullmatch(path.name) and path.is_file()
        )

    def receive(self) -> list[dict[str, Any]]:
        """The well-formed requests, each with its `id`. The others are answered with what is wrong."""
        requests = []
        for path in self.waiting():
            try:
                request = read_request(path)
            except DamagedFileError as error:
                if self.withdraw(path.stem):
                    self.reply(path.stem, {"error": str(error)})
                continue
            if self.withdraw(path.stem):
                requests.append({**request, "id": path.stem})
        return requests

    def reply(self, name: str, answer: dict[str, Any]) -> None:
        try:
            write_json(self.folder / f"{name}.reply", answer)
        except RunError as error:  # no reason to end the run
            log.warning("A control request could not be answered. %s", error)


def read_request(path: Path) -> dict[str, Any]:
    return checked_request(read_object(path, _LIMIT), path)


def checked_request(request: Any, path: Path) -> dict[str, Any]:
    changes, actions = (request.get("set"), request.get("do")) if isinstance(request, dict) else (None, None)
    if not (isinstance(changes, dict) and isinstance(actions, list) and all(each in ACTIONS for each in actions)):
        raise DamagedFileError(f"{path} must hold `set`, a mapping, and `do`, a list of {', '.join(ACTIONS)}.")
    for key, value in changes.items():
        if any(isinstance(each, list | dict) for each in (value if isinstance(value, list) else [value])):
            raise DamagedFileError(f"In {path}, {key} must be a number, a duration or a list of numbers.")
    return {"set": changes, "do": actions}
