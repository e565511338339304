"""result.json."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from framework.core.errors import EXIT_STATUS, ConfigError, DamagedFileError, RunError
from framework.core.files import read_object, write_json
from framework.core.forms import COUNT, check, is_number

FORMAT = 1
_LIMIT = 2**24
_FORM = {
    "status": ("completed", "stopped", "interrupted", "failed"),
    **dict.fromkeys(("step", "updates", "skipped"), COUNT),
    "metrics": {str: (None, is_number)},
    "best": (None, {"step": COUNT, "metric": str, "direction": ("min", "max"), "value": is_number}),
    **dict.fromkeys(("reason", "weights"), (None, str)),
    "seconds": is_number,
}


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
    format: int = FORMAT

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
        try:
            content = vars(cls(directory, "")) | read_object(path, _LIMIT)
            if (found := content["format"]) != FORMAT:
                raise ConfigError(f"{path} has format {found!r}; this version reads format {FORMAT}.")
            check(content, _FORM, path)
        except DamagedFileError as error:
            raise DamagedFileError(f"{error}. Delete it, and the run goes on from its checkpoint.") from error
        return cls(directory, **{name: content[name] for name in _FORM})

    @classmethod
    def of_job(cls, directory: Path) -> "Result | None":
        """Like `read`, but a damaged file fails only its own job."""
        try:
            return cls.read(directory)
        except RunError as error:
            return cls(directory, "failed", reason=str(error))
