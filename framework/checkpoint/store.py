"""A run's checkpoints: written in the background, committed by a rename, and pruned."""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from framework.checkpoint import manifest
from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.staging import Snapshot, State
from framework.core.errors import DamagedFileError, RunError
from framework.core.files import commit_directory, sync, writing
from framework.core.tensor_files import write_tensors
from framework.distributed.world import World

log = logging.getLogger(__name__)
_NAME = re.compile(r"step-(\d+)")


def steps_in(directory: Path) -> list[int]:
    return sorted(int(found[1]) for path in directory.glob("step-*") if (found := _NAME.fullmatch(path.name)))


def path_of(directory: Path, step: int) -> Path:
    return directory / f"step-{step:06d}"


def recover(directory: Path) -> None:
    """Put back a checkpoint that a kill caught while it was being replaced."""
    for replaced in directory.glob(".step-*.replaced"):
        original = replaced.with_name(replaced.name[1:].removesuffix(".replaced"))
        if not original.exists():
            replaced.rename(original)


def open_checkpoint(path: Path, world: World) -> Checkpoint:
    world.run_on_all_ranks(lambda: manifest.verify(path, world.rank, world.size))
    return Checkpoint(path, world.device)


def newest_intact(directory: Path, world: World) -> Checkpoint | None:
    steps = world.broadcast_from_rank0(lambda: steps_in(directory))
    for step in reversed(steps):
        try:
            return open_checkpoint(path_of(directory, step), world)
        except DamagedFileError as error:
            if step == steps[0]:
                raise DamagedFileError(
                    f"{directory} has no intact checkpoint, and was left as it is. {error}"
                ) from error
            log.warning("%s Trying the checkpoint before it.", error)
    return None


class CheckpointStore:
    def __init__(self, directory: Path, world: World, writes: Callable[[str, Tensor], bool], keep: int | None):
        self.directory, self.world, self.keep = directory, world, keep
        self._peers = world.new_group()
        self._snapshot = Snapshot(world.rank, writes)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def clear_after(self, step: int) -> None:
        """The run goes on from `step`. Leftovers are removed; later checkpoints are only set aside."""
        for leftover in self.directory.glob(".*step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for later in (path_of(self.directory, each) for each in steps_in(self.directory) if each > step):
            commit_directory(later, later.with_name(f"abandoned-{later.name}"))

    def save(
        self, step: int, state: State, protected: Collection[int], weights: Collection[str], logs: list[Path]
    ) -> None:
        """Copy the state, and write it while training goes on.

        `protected` steps outlive the retention. The `weights` must be finite. The `logs` reach the disk first.
        """
        self.wait()
        self._snapshot.take(state)
        pins = sorted(state.shared["kept"].values())
        self._saving = self._thread.submit(self._write, step, set(protected), pins, weights, logs)

    @property
    def failed(self) -> bool:
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._thread.shutdown(wait=self.world.size == 1)  # after a failure, the other ranks may never answer

    def _write(
        self, step: int, protected: set[int], pins: list[int], weights: Collection[str], logs: list[Path]
    ) -> None:
        final = path_of(self.directory, step)
        draft = final.with_name(f".{final.name}.partial")
        try:
            written = self._peers.run_on_all_ranks(lambda: self._write_part(draft, step, weights))
            files = {name: facts for part in written for name, facts in part.items()}
            content = {"format": manifest.FORMAT, "step": step, "ranks": self.world.size, "files": files, "pins": pins}
            self._peers.broadcast_from_rank0(lambda: self._commit(draft, final, manifest.render(content), logs))
        except RunError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        self._peers.broadcast_from_rank0(lambda: self._prune(protected))

    def _write_part(self, draft: Path, step: int, weights: Collection[str]) -> dict[str, dict[str, int]]:
        described, tensors, stem = self._snapshot.ready(), self._snapshot.tensors, f"rank-{self.world.rank}"
        for name in weights:
            if not _is_finite(tensors.get(f"model/{name}")):
                raise RunError(f"{name} is no longer finite at step {step}, so it was not saved. Is the rate too high?")
        with writing(draft):
            draft.mkdir(parents=True, exist_ok=True)
        _write_bytes(draft / f"{stem}.json", described)
        return {
            f"{stem}.json": {"bytes": len(described), "crc32": zlib.crc32(described)},
            f"{stem}.safetensors": write_tensors(draft / f"{stem}.safetensors", tensors),
        }

    def _commit(self, draft: Path, final: Path, text: str, logs: list[Path]) -> None:
        _write_bytes(draft / manifest.NAME, text.encode())
        with writing(final):
            for path in logs:
                sync(path)
            commit_directory(draft, final)

    def _prune(self, protected: set[int]) -> None:
        if not self.keep:
            return
        steps = steps_in(self.directory)
        staying = {*steps[-self.keep :], *protected}
        for step in list(staying):
            with suppress(RunError):  # a run that falls back to this one may roll back to what it had pinned
                staying.update(manifest.read_manifest(path_of(self.directory, step))["pins"])
        for step in steps:
            if step not in staying:
                path = path_of(self.directory, step)
                with writing(path):  # renamed first, so that a kill leaves no half of a checkpoint
                    shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")))


def _write_bytes(path: Path, data: bytes) -> None:
    with writing(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return True
    # By numpy where it can, because torch would start a second pool of threads beside training's.
    values = tensor if tensor.dtype == torch.bfloat16 else tensor.numpy()
    return float("-inf") < float(values.min()) and float(values.max()) < float("inf")
