"""The tracker that writes TensorBoard's event files.

It writes a row as one event, where torch's `SummaryWriter` would queue an event for each value. TensorBoard's modules
are imported only when they are used, so that a run without this tracker does not wait for them.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from framework.core.files import writing
from framework.core.loss import Histogram
from framework.trackers.tracker import Tracker, Tracking

T = TypeVar("T")

# TensorBoard reads files in the order of their names, and believes the first hyperparameters that it meets. So they
# have a file that sorts first, which each start replaces.
_HPARAMS_FILE = "events.out.tfevents.0.hparams"
_METRICS_FILES = "events.*.framework"
_SESSION_STATUS = {"completed": "STATUS_SUCCESS", "stopped": "STATUS_SUCCESS", "failed": "STATUS_FAILURE"}


class TensorBoard(Tracker):
    """Writes scalars, histograms and hyperparameters to the folder tensorboard/ in the run's directory.

    View them with `tensorboard --logdir outputs`. Each step appears once, however often the run is resumed.
    """

    def open(self, run: Tracking) -> None:
        self._folder = run.directory / "tensorboard"
        self._resumed_step = run.step
        self._hparams = _EventFile(self._folder / _HPARAMS_FILE)
        # One None would turn a column of numbers into text. With no group named, each run is a row of its own.
        hparams = {key: _as_hparam(value) for key, value in run.hyperparameters.items() if value is not None}
        self._write_session_info("session_start_info", hparams=hparams)
        # Each start has a file of its own. They are numbered and not dated, because clocks differ between machines.
        number = len(list(self._folder.glob(_METRICS_FILES)))
        self._metrics = _EventFile(self._folder / f"events.out.tfevents.{number:010d}.framework")
        # A START event hides what earlier files have from its step on, which is all that came after the checkpoint.
        first_hidden = run.step + 1 if run.step else 0
        self._metrics.write(self._metrics.new_event(step=first_hidden, session_log={"status": "START"}))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = self._metrics.new_event(step=step)
        for tag, value in self._not_yet_shown(step, values).items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._metrics.write(event)

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        event = self._metrics.new_event(step=step)
        for tag, histogram in self._not_yet_shown(step, values).items():
            totals = {"min": histogram.edges[0], "max": histogram.edges[-1], "num": sum(histogram.counts)}
            buckets = {"bucket_limit": histogram.edges[1:], "bucket": histogram.counts}
            event.summary.value.add(tag=tag, histo={**totals, **buckets})
        self._metrics.write(event)

    def close(self, status: str) -> None:
        with self._metrics.file, self._hparams.file:
            if status in _SESSION_STATUS:
                self._write_session_info("session_end_info", status=_SESSION_STATUS[status])

    def _write_session_info(self, kind: str, **content: object) -> None:
        """Write a record for TensorBoard's HPARAMS tab."""
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

        plugin_data = {"plugin_name": "hparams", "content": HParamsPluginData(**{kind: content}).SerializeToString()}
        value = {"tag": f"_hparams_/{kind}", "metadata": {"plugin_data": plugin_data}}
        self._hparams.write(self._hparams.new_event(summary={"value": [value]}))

    def _not_yet_shown(self, step: int, values: Mapping[str, T]) -> Mapping[str, T]:
        """Drop what an earlier start logged at the checkpoint's own step, such as test scores, as it is not hidden."""
        if step == 0 or step != self._resumed_step:
            return values
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        shown: set[str] = set()
        for path in sorted(self._folder.glob(_METRICS_FILES)):
            for event in LegacyEventFileLoader(str(path)).Load():
                if event.HasField("session_log") and event.step <= step:
                    shown.clear()
                elif event.step == step:
                    shown |= {value.tag for value in event.summary.value}
        return {tag: value for tag, value in values.items() if tag not in shown}


class _EventFile:
    """A new event file, which is flushed after each event. `new_event` is TensorBoard's protobuf class `Event`."""

    def __init__(self, path: Path):
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.path = path
        self.new_event = Event
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # A TensorBoard that has the old file open must not read on into the new one.
            self.file = path.open("wb")
        self._records = RecordWriter(self.file)
        self.write(Event(file_version="brain.Event:2"))

    def write(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing(self.path):
            self._records.write(event.SerializeToString())
            self.file.flush()


def _as_hparam(value: object) -> dict[str, object]:
    if isinstance(value, bool):
        return {"bool_value": value}
    return {"number_value": value} if isinstance(value, int | float) else {"string_value": str(value)}
