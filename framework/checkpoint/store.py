"""A run's checkpoints: copied to host memory, written in the background, committed by a rename, and pruned."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint import manifest
from framework.checkpoint.codec import encode
from framework.checkpoint.reader import Checkpoint
from framework.core.errors import DamagedFileError, RunError
from framework.core.files import commit_directory, fsync, writing
from framework.core.tensor_files import write_tensors
from framework.core.tensors import is_sharded, local_region, local_tensor
from framework.distributed.world import World
from framework.rundir.directory import RunDir

log = logging.getLogger(__name__)


@dataclass
class State:
    """A run's state, in the three sections of a checkpoint's files."""

    named: dict[str, dict[str, Any]]  # By part, then by parameter name. It may be sharded, and loads into any layout.
    shared: dict[str, Any]  # the same on all ranks
    own: dict[str, Any]  # this rank's


class _StagedState:
    """A copy in host memory of what this rank will write. Making it is all that training has to wait for.

    The buffers are kept for the next save, because fresh memory fills far more slowly.
    """

    def __init__(self, rank: int, owns: Callable[[str, Tensor], bool]):
        self.tensors: dict[str, Tensor] = {}  # by their keys in the safetensors file
        self._rank = rank
        self._owns = owns
        self._description: dict[str, Any] = {}
        self._copied: torch.Event | None = None

    def copy_from(self, state: State) -> None:
        """Describe the state as JSON values, and start copying the tensors that this rank writes."""
        sources: dict[str, Tensor] = {}
        description: dict[str, Any] = {"own": encode(state.own, f"rank-{self._rank}", sources), "named": {}}
        if self._rank == 0:
            description["shared"] = encode(state.shared, "shared", sources)
        for part, by_parameter in state.named.items():
            encoded = description["named"][part] = {}
            for name, value in by_parameter.items():
                found: dict[str, Tensor] = {}
                encoded[name] = encode(value, f"{part}/{name}", found)
                sources |= {key: tensor for key, tensor in found.items() if self._owns(name, tensor)}
        description["shards"] = {
            key: [list(tensor.shape), [each.start for each in local_region(tensor)]]
            for key, tensor in sources.items()
            if is_sharded(tensor)
        }
        self._description = description
        self._copy({key: local_tensor(tensor) for key, tensor in sources.items()})

    def _copy(self, sources: dict[str, Tensor]) -> None:
        reusable, self.tensors = self.tensors, {}
        for key, source in sources.items():
            buffer = reusable.pop(key, None)
            if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
                buffer = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
            self.tensors[key] = buffer.copy_(source, non_blocking=True)
        if any(source.is_cuda for source in sources.values()):
            self._copied = torch.cuda.current_stream().record_event()

    def wait_for_json(self) -> bytes:
        """Wait for the copies to arrive from the device, and return the JSON that describes the state."""
        if self._copied:
            self._copied.synchronize()
        return json.dumps(self._description, separators=(",", ":")).encode()


def recover_replaced(run_dir: RunDir) -> None:
    """Put back a checkpoint that a kill caught while another of the same step was taking its place."""
    for replaced in run_dir.checkpoints.glob(".step-*.replaced"):
        original = replaced.with_name(replaced.name.removeprefix(".").removesuffix(".replaced"))
        if not original.exists():
            replaced.rename(original)


def open_checkpoint(path: Path, world: World) -> Checkpoint:
    """Verify a checkpoint's checksums, each rank a share of them, and open it. This is collective."""
    world.run_on_all_ranks(lambda: manifest.verify(path, world.rank, world.size))
    return Checkpoint(path, world.device)


def newest_intact(run_dir: RunDir, world: World) -> Checkpoint | None:
    """The newest checkpoint that is not damaged, or None if the run has saved none. This is collective."""
    steps = world.broadcast_from_rank0(run_dir.checkpoint_steps)
    for step in reversed(steps):
        try:
            return open_checkpoint(run_dir.checkpoint(step), world)
        except DamagedFileError as error:
            if step == steps[0]:
                message = f"{run_dir.checkpoints} has no intact checkpoint, and was left as it is. {error}"
                raise DamagedFileError(message) from error
            log.warning("%s Trying the checkpoint before it.", error)
    return None


def after_roll_back(checkpoint: Checkpoint, run_dir: RunDir, world: World) -> Checkpoint:
    """The checkpoint whose weights the run went on with: this one, unless it rolled back right after saving it."""
    step = checkpoint.shared().get("roll_back")
    return checkpoint if step is None else open_checkpoint(run_dir.checkpoint(step), world)


class CheckpointStore:
    """Writes one checkpoint at a time, on a thread, and then removes those that are no longer needed.

    `owns` says whether this rank is the one to write its part of a tensor that belongs to a parameter's name. The
    newest `keep` checkpoints stay, or with None all.
    """

    def __init__(self, run_dir: RunDir, world: World, owns: Callable[[str, Tensor], bool], keep: int | None):
        self.world = world
        self._run_dir = run_dir
        self._keep = keep
        self._thread_world = world.new_group()  # The thread's collectives must not mix with training's.
        self._staged = _StagedState(world.rank, owns)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, once any save is complete. This is collective."""
        self.wait()  # A save adds one checkpoint and prunes another, and all ranks must see the same ones.
        return self.world.broadcast_from_rank0(self._run_dir.checkpoint_steps)

    def latest_weights_step(self) -> int:
        """The step of the intact checkpoint whose weights the run last went on with. This is collective."""
        newest = newest_intact(self._run_dir, self.world)
        assert newest is not None
        return after_roll_back(newest, self._run_dir, self.world).step

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints after the one that the run goes on from, and remove drafts. This is collective."""

        def set_aside() -> None:
            for leftover in self._run_dir.checkpoints.glob(".*step-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            for later in self._run_dir.checkpoint_steps():
                if later > step:
                    path = self._run_dir.checkpoint(later)
                    commit_directory(path, path.with_name(f"abandoned-{path.name}"))

        self.world.broadcast_from_rank0(set_aside)

    def save(
        self, step: int, state: State, *, pins: list[int], best_step: int | None, must_be_finite: Collection[str]
    ) -> None:
        """Copy the state, and write the copy while training goes on. This is collective.

        The checkpoints of `pins` stay for as long as this one does, and that of `best_step` stays for now. The save
        fails if a parameter that `must_be_finite` names is not.
        """
        self.wait()
        self._staged.copy_from(state)
        self._saving = self._thread.submit(self._write, step, pins, best_step, must_be_finite)

    @property
    def failed(self) -> bool:
        """Whether the save in the background has raised. `wait` raises its error."""
        return self._saving is not None and self._saving.done() and self._saving.exception() is not None

    def wait(self) -> None:
        """Wait until the save in the background, if any, is on the disk."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """End the thread. On several ranks this does not wait, because after a failure the others may never answer."""
        self._thread.shutdown(wait=self.world.size == 1)

    def _write(self, step: int, pins: list[int], best_step: int | None, must_be_finite: Collection[str]) -> None:
        world = self._thread_world
        final = self._run_dir.checkpoint(step)
        draft = final.with_name(f".{final.name}.partial")
        try:
            by_rank = world.run_on_all_ranks(lambda: self._write_own_files(draft, step, must_be_finite))
            files = {name: facts for written in by_rank for name, facts in written.items()}
            content = {"format": manifest.FORMAT, "step": step, "ranks": world.size, "files": files, "pins": pins}
            world.broadcast_from_rank0(lambda: self._commit(draft, final, manifest.render(content)))
        except RunError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        world.broadcast_from_rank0(lambda: self._prune(pins if best_step is None else [*pins, best_step]))

    def _write_own_files(self, draft: Path, step: int, must_be_finite: Collection[str]) -> dict[str, dict[str, int]]:
        """Write this rank's two files, and return each one's size and checksum by its name."""
        description = self._staged.wait_for_json()
        tensors = self._staged.tensors
        for name in must_be_finite:
            if not _is_finite(tensors.get(f"model/{name}")):
                raise RunError(f"{name} is no longer finite at step {step}, so it was not saved. Is the rate too high?")
        with writing(draft):
            draft.mkdir(parents=True, exist_ok=True)
        stem = f"rank-{self.world.rank}"
        _write_bytes(draft / f"{stem}.json", description)
        return {
            f"{stem}.json": {"bytes": len(description), "crc32": zlib.crc32(description)},
            f"{stem}.safetensors": write_tensors(draft / f"{stem}.safetensors", tensors),
        }

    def _commit(self, draft: Path, final: Path, manifest_text: str) -> None:
        _write_bytes(draft / manifest.NAME, manifest_text.encode())
        with writing(final):
            fsync(self._run_dir.metrics.path)  # The checkpoint says how many rows it has, so they reach the disk first.
            commit_directory(draft, final)

    def _prune(self, protected: list[int]) -> None:
        if not self._keep:
            return
        steps = self._run_dir.checkpoint_steps()
        staying = {*steps[-self._keep :], *protected}
        for step in list(staying):  # A run that falls back to one of these may roll back to what that had pinned.
            with suppress(RunError):
                staying.update(manifest.read_manifest(self._run_dir.checkpoint(step))["pins"])
        for step in steps:
            if step not in staying:
                path = self._run_dir.checkpoint(step)
                with writing(path):  # It is renamed first, so that a kill leaves no half of a checkpoint.
                    shutil.rmtree(path.rename(path.with_name(f".{path.name}.pruned")))


def _write_bytes(path: Path, data: bytes) -> None:
    with writing(path), path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return True
    # numpy does this where it can, because torch would start a second pool of threads beside training's.
    values = tensor if tensor.dtype == torch.bfloat16 else tensor.numpy()
    return float("-inf") < float(values.min()) and float(values.max()) < float("inf")
