"""Real processes for tests. They are forked, which takes a tenth of the time of starting Python."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

FORK = multiprocessing.get_context("fork")


def on_ranks(count, function, timeout=90):
    """Call `function()` on each rank of a gloo group, and list the results. The first failure is raised."""
    with tempfile.TemporaryDirectory() as folder:

        def main(rank):
            gc.freeze()
            try:
                if count > 1:
                    limit = timedelta(seconds=timeout)
                    dist.init_process_group("gloo", f"file://{folder}/store", limit, count, rank)
                outcome, status = function(), 0
                if count > 1:
                    dist.barrier()
            except BaseException as error:
                error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
                outcome, status = (time.monotonic(), error), 1
            Path(folder, f"{rank}.draft").write_bytes(pickle.dumps(outcome))
            Path(folder, f"{rank}.draft").rename(Path(folder, f"{rank}.{'error' if status else 'result'}"))
            sys.stdout.flush()
            os._exit(status)

        processes = [FORK.Process(target=main, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
        deadline, running = time.monotonic() + timeout, list(processes)
        while running and time.monotonic() < deadline:
            wait([process.sentinel for process in running], 0.2)
            running = [process for process in running if process.is_alive()]
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + 0.5)
        for process in running:
            process.kill()
            process.join()
        errors = [pickle.loads(path.read_bytes()) for path in Path(folder).glob("*.error")]
        if errors:
            raise min(errors, key=lambda each: (type(each[1]).__name__ == "PeerError", each[0]))[1]
        assert not any(process.exitcode for process in processes), "a rank hung or died"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(count)]


def process_groups():
    """The process groups that exist in this process."""
    return set(dist.distributed_c10d._world.pg_map)


class Command:
    """`python -m MODULE ARGUMENTS`, in a session of its own, with its output in a file."""

    def __init__(self, *arguments, module="framework.run", env=None):
        descriptor, self._output = tempfile.mkstemp()

        def main():
            os.setsid()
            gc.freeze()
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
            sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
            sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
            os.environ.update(env or {})
            sys.argv = [module, *map(str, arguments)]
            sys.path.insert(0, os.getcwd())
            sys.path_importer_cache.clear()
            for name in [name for name in sys.modules if name.split(".")[0] == "experiments"]:
                del sys.modules[name]
            sys.exit(__import__(module, fromlist=["main"]).main())

        self._process = FORK.Process(target=main)
        self._process.start()
        self.pid = self._process.pid
        os.close(descriptor)

    @property
    def output(self):
        return Path(self._output).read_text()

    @property
    def status(self):
        return self._process.exitcode

    def family(self):
        """The live processes of this command, as {pid: parent}."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, parent, _, session = path.read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.pid and state != "Z":
                    found[int(path.parent.name)] = int(parent)
        return found

    def until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.status is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.01)
        return self

    def wait(self, status=None, timeout=120):
        """Fails if the command hangs, leaves a process behind, or ends with another status than `status`."""
        try:
            self.until(lambda: self.status is not None, timeout)
            deadline = time.monotonic() + 10
            while self.family():
                assert time.monotonic() < deadline, f"left behind: {self.family()}"
                time.sleep(0.02)
        finally:
            for pid in self.family():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        assert status is None or self.status == status, f"status {self.status}:\n{self.output}"
        return self


def cli(*arguments, status=0, **options):
    """Run a command to its end, and give its output."""
    return Command(*arguments, **options).wait(status).output
