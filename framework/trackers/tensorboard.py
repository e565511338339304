"""TensorBoard event files: scalars, histograms and hyperparameters."""

import time
from collections.abc import Mapping
from typing import Any

from framework.core.files import writing
from framework.core.loss import Histogram
from framework.trackers.tracker import Tracker, Tracking


class TensorBoard(Tracker):
    """Writes a row as one event, where torch's SummaryWriter would queue one for each value."""

    def open(self, run: Tracking) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self.event = event_pb2.Event
        folder = run.directory / "tensorboard"
        # TensorBoard reads files in the order of their names, and clocks differ between machines.
        self.path = folder / f"events.out.tfevents.{len(list(folder.glob('events.*'))):010d}.framework"
        with writing(self.path):
            folder.mkdir(exist_ok=True)
            self._file = self.path.open("wb")
        self._records = RecordWriter(self._file)
        self._put(self.event(file_version="brain.Event:2"))
        # This hides the steps that an earlier start logged after its checkpoint.
        self._put(self.event(step=run.step and run.step + 1, session_log={"status": event_pb2.SessionLog.START}))
        self._put_hyperparameters(run)

    def _put(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing(self.path):
            self._records.write(event.SerializeToString())
            self._file.flush()

    def _put_hyperparameters(self, run: Tracking) -> None:
        from tensorboard.plugins.hparams import plugin_data_pb2

        data = plugin_data_pb2.HParamsPluginData()
        data.session_start_info.group_name = run.directory.name
        for key, value in run.hyperparameters.items():
            entry = data.session_start_info.hparams[key]
            if isinstance(value, bool):
                entry.bool_value = value
            elif isinstance(value, int | float):
                entry.number_value = value
            else:
                entry.string_value = str(value)
        event = self.event(step=run.step)
        value = event.summary.value.add(tag="_hparams_/session_start_info")
        value.metadata.plugin_data.plugin_name = "hparams"
        value.metadata.plugin_data.content = data.SerializeToString()
        self._put(event)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = self.event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._put(event)

    def histograms(self, step: int, values: Mapping[str, Histogram]) -> None:
        event = self.event(step=step)
        for tag, each in values.items():
            histogram = {"min": each.edges[0], "max": each.edges[-1], "num": sum(each.counts)}
            event.summary.value.add(tag=tag, histo={**histogram, "bucket_limit": each.edges[1:], "bucket": each.counts})
        self._put(event)

    def close(self, status: str) -> None:
        self._file.close()
