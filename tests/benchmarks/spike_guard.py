"""What corrupted batches do to the shakespeare experiment, with and without callbacks=[spike_guard].

python -m tests.benchmarks.spike_guard CORPUS
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEEDS = (0, 1, 2)
BURSTS = (250, 460)  # first steps, in a run of 500
BURST_LENGTH = 12


class Corrupt:
    """In each burst, every label is the same rare character, as from a file overwritten with filler."""

    def on_batch_ready(self, event):
        if any(first <= event.step < first + BURST_LENGTH for first in BURSTS):
            event.batch["labels"].fill_(3)


def train(corpus: Path, seed: int, corrupted: bool, guarded: bool) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"data.path='{corpus.absolute()}'", f"seed={seed}", f"hydra.run.dir='{folder}'"]
        overrides += ["experiment=shakespeare", "threads=1", "device=cpu", "tracker=none", "evaluate.every=null"]
        overrides += ["callbacks=[spike_guard]"] * guarded
        overrides += ["+callbacks.corrupt._target_=tests.benchmarks.spike_guard.Corrupt"] * corrupted
        subprocess.run([sys.executable, "-m", "framework.run", *overrides], cwd=ROOT, check=True, stdout=sys.stderr)
        return json.loads(Path(folder, "result.json").read_text())


def run(corpus: Path) -> list[dict]:
    """A row for each run. `excess` is its validation loss over that of the clean, unguarded run, in percent."""
    rows = []
    for seed in SEEDS:
        results = {(bad, guard): train(corpus, seed, bad, guard) for bad in (False, True) for guard in (False, True)}
        clean = results[False, False]["metrics"]["val/loss"]
        for (corrupted, guarded), result in results.items():
            loss = result["metrics"]["val/loss"]
            figures = {"val/loss": round(loss, 4), "excess": round(100 * (loss / clean - 1), 2)}
            rows.append(
                {"seed": seed, "corrupted": corrupted, "guarded": guarded, "skipped": result["skipped"]} | figures
            )
    return rows


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for row in run(Path(sys.argv[1])):
        print(json.dumps(row))
