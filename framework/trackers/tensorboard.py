"""TensorBoard event files: scalars, histograms and hyperparameters."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from framework.core.files import writing
from framework.core.loss import Histogram
from framework.trackers.tracker import Tracker, Tracking

T = TypeVar("T")
_OUTCOMES = {"completed": "STATUS_SUCCESS", "stopped": "STATUS_SUCCESS", "failed": "STATUS_FAILURE"}


class _EventFile:
    def __init__(self, path: Path):
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.path, self.event = path, Event
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # a TensorBoard that has the old one open must not read on into the new
            self.file = path.open("wb")
        self._records = RecordWriter(self.file)
        self.put(Event(file_version="brain.Event:2"))

    def put(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing(self.path):
            self._records.write(event.SerializeToString())
            self.file.flush()


def _as_hyperparameter(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"bool_value": value}
    return {"number_value": value} if isinstance(value, int | float) else {"string_value": str(value)}


class TensorBoard(Tracker):
    """Writes a row as one event, where torch's SummaryWriter would queue one for each value."""

    def open(self, run: Tracking) -> None:
        folder, self._resumed = run.directory / "tensorboard", run.step
        # TensorBoard reads files in the order of their names, and believes the first hyperparameters that it
        # meets. So they have a file that sorts first, which each start replaces.
        self._session = _EventFile(folder / "events.out.tfevents.0.hparams")
        # One null would turn a column of numbers into text. With no group named, each run is a row of its own.
        values = {key: _as_hyperparameter(value) for key, value in run.hyperparameters.items() if value is not None}
        self._describe("session_start_info", hparams=values)
        # These are numbered, because clocks differ between machines.
        number = len(list(folder.glob("events.*.framework")))
        self._events = _EventFile(folder / f"events.out.tfevents.{number:010d}.framework")
        # This hides the steps that an earlier start logged after its checkpoint.
        self._events.put(self._events.event(step=run.step and run.step + 1, session_log={"status": "START"}))

    def _describe(self, kind: str, **content: Any) -> None:
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        data = {"plugin_name": "hparams", "content": HParamsPluginData(**{kind: content}).SerializeToString()}
        value = {"tag": f"_hparams_/{kind}", "metadata": {"plugin_data": data}}
        self._session.put(self._session.event(summary={"value": [value]}))

    def _unwritten(self, step: int, values: Mapping[str, T]) -> Mapping[str, T]:
        """What an earlier start logged at its checkpoint's own step, as it does the test scores, is not hidden."""
        if not step or step != self._resumed:
            return values
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        written: set[str] = set()
        for path in sorted(self._events.path.parent.glob("events.*.framework")):
            for event in LegacyEventFileLoader(str(path)).Load():
                if event.HasField("session_log") and event.step <= step:
                    written.clear()
                elif event.step == step:
                    written |= {value.tag for value in event.summary.value}
        return {tag: value for tag, value in values.items() if tag not in written}

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = self._events.event(step=step)
        for tag, value in self._unwritten(step, values).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._events.put(event)

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        event = self._events.event(step=step)
        for tag, each in self._unwritten(step, values).items():
            histogram = {"min": each.edges[0], "max": each.edges[-1], "num": sum(each.counts)}
            event.summary.value.add(tag=tag, histo={**histogram, "bucket_limit": each.edges[1:], "bucket": each.counts})
        self._events.put(event)

    def close(self, status: str) -> None:
        with self._events.file, self._session.file:
            if status in _OUTCOMES:
                self._describe("session_end_info", status=_OUTCOMES[status])
