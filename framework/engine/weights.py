"""Which weights go into a run, and which come out."""

import logging
from pathlib import Path
from typing import Any, Literal

import torch

from framework.checkpoint import manifest
from framework.checkpoint.keys import map_keys, select
from framework.checkpoint.reader import Checkpoint
from framework.checkpoint.store import newest_intact, open_checkpoint, path_of
from framework.checkpoint.weights import ModelState, export, locate, read_weights
from framework.core.errors import ConfigError, DamagedFileError, require, require_choice
from framework.core.files import new_directory
from framework.distributed.world import World
from framework.engine.run import Run

log = logging.getLogger(__name__)


def choose(directory: Path, use: str, world: World) -> tuple[Checkpoint, str]:
    """A run's best or last checkpoint, and words that say which it is."""
    last = newest_intact(directory / "checkpoints", world)
    require(last, f"{directory} has no checkpoint yet.")
    assert last is not None
    best = last.shared()["best"] if use == "best" else None
    if best is None:
        return last, f"the last checkpoint (step {last.step:,})"
    step = int(best["step"])
    try:
        chosen = last if step == last.step else open_checkpoint(path_of(directory / "checkpoints", step), world)
    except DamagedFileError as error:
        log.warning("The best checkpoint cannot be used, so the last one is. %s", error)
        return last, f"the last checkpoint (step {last.step:,}), because the best is damaged"
    return chosen, f"the best checkpoint (step {step:,})"


def load_weights(directory: str | Path, use: Literal["best", "last"] = "best") -> dict[str, Any]:
    """For `load_state_dict`: the weights at a run's best or last checkpoint, or at the checkpoint with this path.

    In a process group, every rank must call it.
    """
    require_choice("use", use, ["best", "last"])
    path, world = Path(directory).expanduser(), World(torch.device("cpu"))
    saved = open_checkpoint(path, world) if (path / manifest.NAME).exists() else choose(path, use, world)[0]
    return {name: tensor[()].clone() for name, tensor in saved.weights(averaged=True).items()} | saved.shared()["extra"]


def load_source(run: Run) -> None:
    """Load each source in turn. `load.keys` and `load.missing` are about the first; later ones may be partial."""
    settings, model = run.settings, ModelState(run.model)
    sources = [settings.source] if isinstance(settings.source, str | Path) else settings.source or []
    require(
        sources or not (any(settings.load_keys.values()) or settings.load_missing),
        "load.keys and load.missing have no effect without a source.",
    )
    names = [*model.tensors, *model.aliases]
    try:
        excused = select(names, settings.load_missing)
    except ConfigError as error:
        raise ConfigError(f"load.missing: {error}") from error
    for number, source in enumerate(map(str, sources)):
        tensors, shared = _open(source, run)
        omitted, extra = shared.get("omitted", []), shared.get("extra")
        if number:
            model.load(tensors, source, names, extra)
            continue
        require(
            not (omitted and shared["had_source"]),
            f"{source} saved only its trainable parameters. Give its own source first: source=[BASE,DIR].",
        )
        if omitted and (seed := shared["identity"]["seed"]) != settings.seed:
            log.warning("%s did not save its frozen parameters. If they began as random, set seed=%s.", source, seed)
        if not excused:  # or the embedding may be a new one
            run.characters = shared.get("characters")
        model.load(map_keys(tensors, settings.load_keys), source, {*excused, *omitted}, extra)


def _open(source: str, run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """A source's tensors, and the shared state of its checkpoint if it has one. Notes in the run which it was."""
    run.world.broadcast_from_rank0(lambda: locate(source))  # so that there is one download
    path, run.loaded = locate(source), source
    require(path.resolve() != run.directory.resolve(), "A run cannot be its own source. Did you mean resume=DIR?")
    require(not (path / "sweep.json").exists(), f"{path} is a sweep. Give the directory of one of its runs.")
    if (path / manifest.NAME).exists():
        saved = open_checkpoint(path, run.world)
    elif (path / "checkpoints").is_dir():
        saved, which = choose(path, run.settings.checkpoint_use, run.world)
        run.loaded = f"{which} of {source}"
    else:
        return read_weights(path / "weights" if (path / "weights").is_dir() else path), {}
    return saved.weights(averaged=True), saved.shared()


def load_evaluated(run: Run, saved: Checkpoint) -> None:
    """Give the model the weights that it was evaluated with at a checkpoint."""
    shared = saved.shared()
    ModelState(run.model).load(saved.weights(averaged=True), str(saved.path), shared["omitted"], shared["extra"])


def export_weights(run: Run, saved: Checkpoint) -> None:
    """On the leader. Reading the final checkpoint needs no other rank, and one tensor's worth of memory."""
    order = {name: place for place, name in enumerate(ModelState(run.model).tensors)}
    tensors = dict(sorted(saved.weights(averaged=True).items(), key=lambda item: order.get(item[0], len(order))))
    with new_directory(run.directory / "weights") as draft:
        export(tensors, draft, run.settings.export_shard_gb * 1e9)
        if run.settings.export_hook:
            run.settings.export_hook(run.model, draft)
