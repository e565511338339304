"""Bad versions of a good file, and a process with little time and memory to read them in."""

import copy
import json
import os
import resource
import signal
import sys
import traceback
import zlib
from collections import Counter
from functools import reduce
from operator import getitem
from pathlib import Path

from framework import RunError
from framework.checkpoint import manifest
from tests.processes import FORK

_SECONDS = 10  # of processor time for one input
_BYTES = 2**28  # of memory, on top of what the process has
_VALUES = [
    *(None, True, -1, 0, 3, 10**12, 10**400, 0.5, float("nan"), float("inf"), "", "../x", "/", "x" * 300, "\0"),
    *([], [None], [[10**12, 10**12], [0, 0]], [[-2, -2], [0, 0]], {}, {"a": 1}),
    *({"tensor": 1}, {"dict": []}, {"fraction": [1, 0]}, {"numpy": ["O", [1], "AAAAAAAAAAA=", 0]}),
]


def _places(value, path=()):
    """The path of keys and indices to each part of a JSON value."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*path, key)
        yield from _places(value[key], (*path, key))


def mutations(value, draw, count):
    """Copies of a JSON value in which one part, at any depth, is gone or is something else."""
    places = list(_places(value))
    for *above, key in draw.choices(places, k=count):
        changed = copy.deepcopy(value)
        how = draw.random()
        parent = reduce(getitem, above, changed)
        if how < 0.15:
            del parent[key]
        else:
            parent[key] = reduce(getitem, draw.choice(places), value) if how < 0.3 else draw.choice(_VALUES)
        yield changed


def spoil(path, draw, count):
    """Turns a JSON file into one bad thing after another, and yields after each."""
    good = path.read_bytes()
    contents = [json.dumps(each).encode() for each in mutations(json.loads(good), draw, count)]
    contents += [good[: draw.randrange(len(good))] + draw.randbytes(draw.randrange(3)) for _ in range(count // 10)]
    contents += [b"", b"null", b"[]", b"9" * 5000, b"[" * 60000, b'{"a":' * 900 + b"0" + b"}" * 900]
    for content in contents:
        path.write_bytes(content + b"\n")
        yield content
    os.truncate(path, 2**40)  # a hole, which takes no room
    yield "a terabyte of zeros"
    for name, make, remove in [("a pipe", os.mkfifo, os.unlink), ("a folder", os.mkdir, os.rmdir)]:
        path.unlink(missing_ok=True)
        make(path)
        yield name
        remove(path)
    path.symlink_to("/dev/zero")
    yield "a link to an endless file"
    path.unlink()


def resign(checkpoint, **changes):
    """Give a changed checkpoint fitting checksums, as a stranger could. `changes` go into its manifest."""
    path = checkpoint / manifest.NAME
    content = json.loads(path.read_text())
    del content["crc32"]
    for name in content["files"]:
        data = (checkpoint / name).read_bytes()
        content["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    path.write_text(manifest.render(content | changes))


def read_all(inputs, read, named):
    """Call `read` after each of the `inputs`. It must return, or raise a RunError that has one of the `named`."""

    def main():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + _BYTES, used + _BYTES))
        outcomes = Counter()
        for each in inputs:
            Path("input").write_text(repr(each)[:5000])
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            try:
                try:
                    read()
                    outcomes["read"] += 1
                except RunError as error:
                    assert any(word in str(error) for word in named) and len(str(error)) < 2000
                    outcomes["refused"] += 1
            except Exception:
                traceback.print_exc()
                sys.exit(1)
        Path("outcomes").write_text(json.dumps(outcomes))

    process = FORK.Process(target=main)
    process.start()
    process.join(120)
    process.kill()
    process.join()
    assert process.exitcode == 0, f"status {process.exitcode} on {Path('input').read_text()}"
    return Counter(json.loads(Path("outcomes").read_text()))
