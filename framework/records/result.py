"""result.json."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from framework.core.errors import EXIT_STATUS, DamagedFileError
from framework.core.files import read_object, write_json


@dataclass
class Result:
    directory: Path
    status: str  # completed, stopped, interrupted or failed
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of the final step, and of the test set
    best: dict[str, Any] | None = None  # step, metric, direction, value, metrics, checkpoint
    updates: int = 0
    skipped: int = 0
    reason: str | None = None  # why it stopped, was interrupted or failed
    weights: str | None = None  # those that the test set, an evaluation or predictions used
    seconds: float = 0  # of the latest start
    format: int = 1

    @property
    def finished(self) -> bool:
        return self.status in ("completed", "stopped")

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.status]

    def write(self) -> None:
        content = asdict(self)
        write_json(content.pop("directory") / "result.json", content)

    @classmethod
    def read(cls, directory: Path) -> "Result | None":
        """None while the run is going on, or after it was killed."""
        path = directory / "result.json"
        if not path.exists():
            return None
        content = read_object(path)
        if content.get("status") not in list(EXIT_STATUS):
            raise DamagedFileError(f"{path} has no valid status.")
        return cls(directory, **{each.name: content[each.name] for each in fields(cls)[1:] if each.name in content})
