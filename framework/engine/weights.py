"""Which weights go into a run, and which come out of it."""

import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from framework.checkpoint import manifest
from framework.checkpoint.keys import map_keys, select
from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import after_roll_back, newest_intact, open_checkpoint
from framework.checkpoint.weights import ModelState, export, locate, read_weights
from framework.core.errors import ConfigError, DamagedFileError, require, require_choice
from framework.core.files import new_directory
from framework.distributed.world import World
from framework.engine.settings import Settings
from framework.rundir.directory import RunDir, SweepDir

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedSource:
    """What the `source` setting turned out to be."""

    description: str | None = None
    characters: str | None = None  # what its token numbers stand for, if it was trained on text


def load_weights(directory: str | Path, use: Literal["best", "last"] = "best") -> dict[str, Any]:
    """Read a run's weights as a state dict for the plain model. In a process group, every rank must call this.

    Example:
        model.load_state_dict(load_weights("outputs/first"))

    Args:
        directory: A run's directory, or the folder of one checkpoint.
        use: For a run, whether to take its best checkpoint or its last.
    """
    require_choice("use", use, ["best", "last"])
    path = Path(directory).expanduser()
    with closing(World(torch.device("cpu"))) as world:  # It has only a gloo group, so closing waits for no rank.
        if (path / manifest.NAME).exists():
            checkpoint = open_checkpoint(path, world)
        else:
            checkpoint, _ = choose_checkpoint(RunDir(path), use, world)
    tensors = {name: stored[()].clone() for name, stored in checkpoint.weights(averaged=True).items()}
    return tensors | checkpoint.shared()["extra"]


def choose_checkpoint(run_dir: RunDir, use: str, world: World) -> tuple[Checkpoint, str]:
    """A run's best or last checkpoint, and words that say which it is. This is collective."""
    last = newest_intact(run_dir, world)
    if last is None:
        raise ConfigError(f"{run_dir.path} has no checkpoint yet.")
    description = f"the last checkpoint (step {last.step:,})"
    if use == "best" and (best := last.shared()["best"]):
        step = int(best["step"])
        try:
            chosen = last if step == last.step else open_checkpoint(run_dir.checkpoint(step), world)
            return chosen, f"the best checkpoint (step {step:,})"
        except DamagedFileError as error:
            log.warning("The best checkpoint cannot be used, so the last one is. %s", error)
            description += ", because the best is damaged"
    return after_roll_back(last, run_dir, world), description


def load_source(model: nn.Module, settings: Settings, world: World, run_dir: RunDir) -> LoadedSource:
    """Load each source in turn. `load.keys` and `load.missing` apply to the first; later ones may be partial."""
    given = [settings.source] if isinstance(settings.source, str | Path) else settings.source or []
    sources = [str(source) for source in given]
    if not sources:
        unused = any(settings.load_keys.values()) or settings.load_missing
        require(not unused, "load.keys and load.missing have no effect without a source.")
        return LoadedSource()
    state = ModelState(model)
    names = [*state.tensors, *state.aliases]
    try:
        may_be_missing = select(names, settings.load_missing)
    except ConfigError as error:
        raise ConfigError(f"load.missing: {error}") from error

    base, *later = sources
    tensors, shared, description = _open_source(base, settings.checkpoint_use, world, run_dir)
    if omitted := shared.get("omitted", []):
        require(
            not shared["had_source"],
            f"{base} saved only its trainable parameters. Give its own source first: source=[BASE,DIR].",
        )
        if (seed := shared["identity"]["seed"]) != settings.seed:
            log.warning("%s did not save its frozen parameters. If they began as random, set seed=%s.", base, seed)
    state.load(map_keys(tensors, settings.load_keys), base, {*may_be_missing, *omitted}, shared.get("extra"))
    # If some tensors may be missing, the embedding may be a new one, for other characters.
    characters = None if may_be_missing else shared.get("characters")

    for source in later:
        tensors, shared, description = _open_source(source, settings.checkpoint_use, world, run_dir)
        state.load(tensors, source, names, shared.get("extra"))
    return LoadedSource(description, characters)


def _open_source(source: str, use: str, world: World, run_dir: RunDir) -> tuple[dict[str, Any], dict[str, Any], str]:
    """A source's tensors, the shared state of its checkpoint if it has one, and words that say what it is."""
    world.broadcast_from_rank0(lambda: locate(source))  # Rank 0 goes first, so that there is one download.
    path = locate(source)
    require(path.resolve() != run_dir.path.resolve(), "A run cannot be its own source. Did you mean resume=DIR?")
    require(not SweepDir(path).exists(), f"{path} is a sweep. Give the directory of one of its runs.")
    other_run = RunDir(path)
    if (path / manifest.NAME).exists():
        checkpoint = open_checkpoint(path, world)
        return checkpoint.weights(averaged=True), checkpoint.shared(), source
    if other_run.checkpoints.is_dir():
        checkpoint, which = choose_checkpoint(other_run, use, world)
        return checkpoint.weights(averaged=True), checkpoint.shared(), f"{which} of {source}"
    return read_weights(other_run.weights if other_run.weights.is_dir() else path), {}, source


def load_scored_weights(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Give the model the weights that evaluation used at a checkpoint, which may be a callback's average."""
    shared = checkpoint.shared()
    tensors = checkpoint.weights(averaged=True)
    ModelState(model).load(tensors, str(checkpoint.path), shared["omitted"], shared["extra"])


def export_weights(model: nn.Module, checkpoint: Checkpoint, directory: Path, settings: Settings) -> None:
    """Write a checkpoint's weights in the model's order. That needs no other rank, and one tensor's worth of memory."""
    stored = checkpoint.weights(averaged=True)
    in_order = {name: stored[name] for name in ModelState(model).tensors if name in stored} | stored
    with new_directory(directory) as draft:
        export(in_order, draft, settings.export_shard_gb * 1e9)
        if settings.export_hook:
            settings.export_hook(model, draft)
