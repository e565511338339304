"""The shakespeare experiment: its time to a loss, and what corrupted batches do to it."""

import itertools
import json
import math
import sys
import tempfile
from pathlib import Path

import torch

from tests.benchmarks import models
from tests.benchmarks.harness import Sample, command, compare, python

SEEDS, TARGET = (0, 1, 2), 1.88
BURSTS, BURST_LENGTH = (0.5, 0.92), 12  # where in the run each begins, and its steps


def _corpus(options):
    from framework.experiments.shakespeare.corpus import download

    return (options.corpus or download()).absolute()


def _train(options, seed, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        place = (f"data.path='{_corpus(options)}'", f"hydra.run.dir={folder}", f"device={options.device}")
        seconds = command("experiment=shakespeare", f"seed={seed}", *place, *overrides)
        return seconds, json.loads(Path(folder, "result.json").read_text())


def recipe(corpus, seed, device, output):
    """The settings of nanoGPT's CPU recipe, in a plain loop that evaluates only at its end."""
    text = Path(corpus).read_text()
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    train, val = torch.tensor([codes[character] for character in text], device=device).tensor_split(
        [len(text) * 9 // 10]
    )
    torch.manual_seed(int(seed))
    model = models.GPT(len(codes)).to(device)
    matrices, vectors = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 0.55 + 0.45 * math.cos(math.pi * max(0, step - 100) / 1900))
    )
    for _ in range(2000):
        windows = train.unfold(0, 65, 1)[torch.randint(len(train) - 64, (12,))]
        models.mean_loss(model, (windows[:, :-1], windows[:, 1:])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        windows = val.unfold(0, 65, 64)
        total = sum(len(part) * models.mean_loss(model, (part[:, :-1], part[:, 1:])) for part in windows.split(64))
    Path(output).write_text(str(float(total) / len(windows)))


def to_loss(options):
    """A round for each seed."""
    losses = {"ours": [], "theirs": []}

    def sample(seconds, loss, kind):
        losses[kind].append(loss)
        return Sample(seconds, note="val/loss " + ", ".join(f"{each:.3f}" for each in losses[kind]))

    def ours():
        seconds, result = _train(options, len(losses["ours"]))
        return sample(seconds, result["metrics"]["val/loss"], "ours")

    def theirs():
        with tempfile.NamedTemporaryFile("r") as output:
            arguments = (_corpus(options), len(losses["theirs"]), options.device, output.name)
            return sample(python("-m", __name__, *arguments), float(output.read()), "theirs")

    contenders = {"experiment=shakespeare": ours, "nanoGPT's CPU recipe": theirs}
    compare("Tiny Shakespeare, whole command", contenders, options, "s", rounds=len(SEEDS))
    if max(losses["ours"]) > TARGET:
        raise RuntimeError(f"The experiment did not reach a loss of {TARGET} on every seed.")


class Corrupt:
    """In each burst, every label is the same rare character, as from a file overwritten with filler."""

    def on_batch_ready(self, event):
        if any(0 <= event.step - int(share * event.run.progress.stage_length) < BURST_LENGTH for share in BURSTS):
            event.batch["labels"].fill_(3)


def spike_guard(options):
    print("\nFinal val/loss of the shakespeare experiment, and its excess over the clean, unguarded run")
    for seed in SEEDS:
        clean = None
        for corrupted, guarded in itertools.product((False, True), repeat=2):
            overrides = ["callbacks=[spike_guard]"] * guarded
            overrides += [f"+callbacks.corrupt._target_={__name__}.Corrupt"] * corrupted
            _, result = _train(options, seed, *overrides)
            loss = result["metrics"]["val/loss"]
            clean = clean or loss
            case = f"{'corrupted' if corrupted else 'clean'}, {'guarded' if guarded else 'unguarded'}"
            print(
                f"  seed {seed}  {case:<22}{loss:.4f}  {loss / clean - 1:+7.2%}  {result['skipped']} skipped",
                flush=True,
            )


if __name__ == "__main__":
    recipe(*sys.argv[1:])
