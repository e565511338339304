"""How a run ended, as `Runner` returns it and as result.json stores it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from framework.core.errors import EXIT_STATUS, ConfigError, DamagedFileError
from framework.core.files import COUNT, check_schema, is_number, read_json_object, write_json

FORMAT = 1
_LIMIT = 2**24
_SCHEMA = {
    "status": ("completed", "stopped", "interrupted", "failed"),
    **dict.fromkeys(("step", "updates", "skipped"), COUNT),
    "metrics": {str: (None, is_number)},
    "best": (None, {"step": COUNT, "metric": str, "direction": ("min", "max"), "value": is_number}),
    **dict.fromkeys(("reason", "weights"), (None, str)),
    "seconds": is_number,
}


@dataclass
class Result:
    """How a start of a run ended. result.json has the same fields, except `directory`.

    Attributes:
        directory: The run's directory.
        status: `completed`, `stopped` (early and on purpose), `interrupted` (it can be continued) or `failed`.
        step: The steps completed, skipped ones included.
        metrics: The metrics of the final step, and of the test set.
        best: The best evaluation, with its `step`, `metric`, `direction`, `value`, `metrics` and `checkpoint`.
        updates: The updates that were applied.
        skipped: The updates that were skipped.
        reason: Why the run stopped, was interrupted or failed.
        weights: Words that say which weights the test set, an evaluation or predictions used.
        seconds: How long the latest start took.
        format: The version of result.json.
    """

    directory: Path
    status: str
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    updates: int = 0
    skipped: int = 0
    reason: str | None = None
    weights: str | None = None
    seconds: float = 0
    format: int = FORMAT

    @property
    def finished(self) -> bool:
        """Whether the work is done, so that there is nothing to continue."""
        return self.status in ("completed", "stopped")

    @property
    def paused(self) -> bool:
        """Whether the run saved and ended because it had reached the step that it was asked to pause at."""
        return self.status == "interrupted" and self.reason == "paused"

    @property
    def exit_status(self) -> int:
        """The status with which the command line exits."""
        return EXIT_STATUS[self.status]


def write_result(path: Path, result: Result) -> None:
    """Write a result.json."""
    content = asdict(result)
    del content["directory"]
    write_json(path, content)


def read_result(path: Path) -> Result:
    """Read a result.json, and refuse one that is damaged or of another format."""
    try:
        content = vars(Result(path.parent, "")) | read_json_object(path, _LIMIT)
        if (found := content["format"]) != FORMAT:
            raise ConfigError(f"{path} has format {found!r}; this version reads format {FORMAT}.")
        check_schema(content, _SCHEMA, path)
    except DamagedFileError as error:
        raise DamagedFileError(f"{error}. Delete it, and the run goes on from its checkpoint.") from error
    return Result(path.parent, **{name: content[name] for name in _SCHEMA})
