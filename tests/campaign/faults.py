"""What is done to a command and its files."""

import ctypes
import os
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

_CLONE_NEWNS, _MS_REC, _MS_PRIVATE, _MNT_DETACH = 0x20000, 0x4000, 0x40000, 2
_PAGE = resource.getpagesize()
DISK = Path("disk")
_BALLAST = DISK / "ballast"


@contextmanager
def small_disk():
    """A tmpfs that only this process and its children see. Gives False, and a plain folder, without the right to it."""
    DISK.mkdir()
    libc, path = ctypes.CDLL(None), bytes(DISK.absolute())
    mounted = (
        libc.unshare(_CLONE_NEWNS) == 0
        and libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None) == 0
        and libc.mount(b"tmpfs", path, b"tmpfs", ctypes.c_ulong(0), b"size=32m") == 0
    )
    try:
        yield mounted
    finally:
        if mounted:
            libc.umount2(path, _MNT_DETACH)


def fill_disk(draw):
    """Leave a few pages at most, so that writes fail with ENOSPC, some of them part of the way."""
    assert os.path.ismount(DISK)
    with _BALLAST.open("wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(2**20))
        file.truncate(file.tell() - _PAGE * draw.choice([0, 0, 1, 3]))


def free_disk():
    _BALLAST.unlink(missing_ok=True)


def limit_sizes(command, draw):
    """Writes past a few kilobytes fail with EFBIG, as under a quota."""
    size = draw.randrange(100, 4000)
    for pid in command.family():
        with suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, size))


def send(command, name, target, levels, draw):
    """Signal a live process of that kind, or else of the nearest kind above. Gives the kind, or None."""
    family = command.family()

    def depth(pid):
        return 1 + depth(family[pid]) if family[pid] in family else 0

    with suppress(ProcessLookupError):
        if target == "group" and family:
            os.killpg(command.pid, signal.Signals[name])
            return target
        ours = [pid for pid in sorted(family) if _runs_python(pid)]
        for level in reversed(range(levels.index(target) + 1) if family else ()):
            if found := [pid for pid in ours if depth(pid) == level]:
                os.kill(draw.choice(found), signal.Signals[name])
                return levels[level]
    return None


def _runs_python(pid):
    """False for git, and for a process that has just ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return os.readlink(f"/proc/{pid}/exe") == os.readlink("/proc/self/exe")
    return False


def damage(checkpoint, draw):
    path = draw.choice(sorted(checkpoint.iterdir()))
    data = bytearray(path.read_bytes())
    place, how = draw.randrange(len(data)), draw.choice(["flip", "flip", "truncate", "zero", "delete"])
    if how == "flip":
        data[place] ^= 1 << draw.randrange(8)
    if how == "delete":
        path.unlink()
    else:
        path.write_bytes({"flip": data, "truncate": data[:place], "zero": bytes(len(data))}[how])
