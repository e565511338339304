"""Seconds per step of the finetune experiment and of transformers' Trainer: `python -m tests.benchmarks.finetune`.

Both tune the same random Llama in full, on the same batches, with AdamW and clipping at 1. On a GPU the
model has the shape of SmolLM2-135M and computes in bf16; on a CPU it is smaller, and fp32. They take turns,
each in a fresh process, and the figure is the median over those rounds.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
BATCH, RATE, WARM_UP = 8, 1e-4, 3
SHAPES = {
    "cpu": {"vocab_size": 4096, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4},
    "cuda": {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
}


class Clock:
    """Times the steps after the warm-up, from the beginning of one to the beginning of the last."""

    def __init__(self, steps, path):
        self.first, self.last, self.path = WARM_UP + 1, steps, Path(path)

    def begin(self, step):
        if step in (self.first, self.last) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if step == self.first:
            self.began = time.perf_counter()
        elif step == self.last:
            self.path.write_text(str((time.perf_counter() - self.began) / (self.last - self.first)))

    def on_batch_ready(self, event):
        self.begin(event.step)


def prepare(folder, device, steps):
    from transformers import LlamaConfig, LlamaForCausalLM, logging

    from tests.finetune.tiny import tokenizer, write_pairs

    logging.disable_progress_bar()
    torch.manual_seed(0)
    heads = SHAPES[device]["hidden_size"] // 64
    config = LlamaConfig(
        **SHAPES[device], num_attention_heads=heads, num_key_value_heads=heads // 3, tie_word_embeddings=True
    )
    LlamaForCausalLM(config).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")
    draw, longest = random.Random(0), 30 if device == "cpu" else 150
    counts = [draw.randint(3, longest) for _ in range(steps * BATCH)]
    pairs = [{"prompt": f"Count to {n}.", "response": " ".join(map(str, range(1, n + 1)))} for n in counts]
    write_pairs(folder / "pairs.jsonl", pairs)


def with_framework(folder, out, device, steps):
    overrides = [f"model.name='{folder}/base'", f"data.path='{folder}/pairs.jsonl'", f"hydra.run.dir='{out}/run'"]
    overrides += [
        f"data.batch_size={BATCH}",
        "data.shuffle=false",
        "data.val_fraction=0",
        "objective.metric=train/loss",
    ]
    overrides += [f"duration={steps}", f"log.every={steps - 1}", "evaluate.every=null", "tracker=none"]
    overrides += [f"device={device}", f"precision={'fp32' if device == 'cpu' else 'bf16'}"]
    overrides += [f"threads={torch.get_num_threads()}", f"optimizer.lr={RATE}", "scheduler=constant"]
    overrides += [f"+callbacks.clock={{_target_: tests.benchmarks.finetune.Clock, steps: {steps}, path: '{out}/time'}}"]
    python("-m", "framework.run", "experiment=finetune", *overrides)
    return json.loads((out / "run" / "result.json").read_text())["metrics"]["train/loss"]


def with_trainer(folder, out, device, steps):
    call = f"train_with_trainer({str(folder)!r}, {str(out)!r}, {device!r}, {steps})"
    python("-c", f"from tests.benchmarks.finetune import train_with_trainer; {call}")
    return float((out / "loss").read_text())


def train_with_trainer(folder, out, device, steps):
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from framework import Pad
    from framework.experiments.finetune.examples import load_split

    clock, fields = Clock(steps, f"{out}/time"), {"prompt": "prompt", "response": "response"}

    class Tick(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            clock.begin(state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            control.should_log |= state.global_step == steps  # the last step's loss alone, as finetune logs it

    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=BATCH,
        max_steps=steps,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        use_cpu=device == "cpu",
        bf16=device != "cpu",
        logging_steps=steps - 1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    examples = load_split("train", f"{folder}/base", f"{folder}/pairs.jsonl", None, 0, fields, 1024, "refuse")
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/base", dtype=torch.float32)
    trainer = Trainer(model, arguments, Pad(), examples, callbacks=[Tick()])
    trainer.train()
    Path(out, "loss").write_text(str([row["loss"] for row in trainer.state.log_history if "loss" in row][-1]))


def python(*arguments):
    subprocess.run([sys.executable, *arguments], cwd=ROOT, check=True, stdout=sys.stderr)


def run(device: str = "cpu", steps: int = 20, rounds: int = 3) -> list[dict]:
    trainers = {"finetune": with_framework, "transformers Trainer": with_trainer}
    seconds, losses = {name: [] for name in trainers}, {}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), device, steps)
        for _ in range(rounds):
            for name, train in trainers.items():
                with tempfile.TemporaryDirectory() as out:
                    losses[name] = train(Path(folder), Path(out), device, steps)
                    seconds[name].append(float(Path(out, "time").read_text()))
    if max(losses.values()) > min(losses.values()) * (1 + (1e-4 if device == "cpu" else 2e-2)):
        raise RuntimeError(f"The two did not do the same work. The losses of their last steps are {losses}.")
    return [
        {
            "trainer": name,
            "seconds_per_step": round(statistics.median(each), 5),
            "rounds": [round(value, 5) for value in each],
            "last_loss": losses[name],
        }
        for name, each in seconds.items()
    ]


if __name__ == "__main__":
    print(*map(json.dumps, run(*sys.argv[1:2])), sep="\n")
