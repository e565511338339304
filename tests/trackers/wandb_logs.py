"""Reading back what wandb logged offline."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

QUIET = "tracker.wandb.settings.x_disable_stats=true"


def wandb_records(directory, starts=slice(None)):
    """An offline log is a 7-byte header, then 32 KiB blocks of fragments with 7-byte headers of their own."""
    for path in sorted(Path(directory).glob("wandb/offline-run-*/*.wandb"))[starts]:
        data, at, payload = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if 32768 - at % 32768 < 7:
                at += 32768 - at % 32768
                continue
            _, length, kind = struct.unpack_from("<IHB", data, at)
            payload, at = payload + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4) and at <= len(data):
                yield Record.FromString(payload)
                payload = b""


def wandb_history(directory):
    """Of the latest start."""
    found = (record.history.item for record in wandb_records(directory, slice(-1, None)) if record.HasField("history"))
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in found]
