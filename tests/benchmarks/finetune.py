"""Seconds per step of the finetune experiment and of transformers' Trainer.

Both tune the same random Llama in full, on the same batches, with AdamW and clipping at 1. On a GPU the
model has the shape of SmolLM2-135M and computes in bf16; on a CPU it is smaller, and fp32.
"""

import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.harness import Sample, compare, isolated, python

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

    from tests.experiments.finetune.tiny import tokenizer, write_pairs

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
    overrides += [f"optimizer.lr={RATE}", "scheduler=constant"]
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


def finetune(options, steps=20):
    def timed(train):
        with tempfile.TemporaryDirectory() as out:
            loss = train(Path(folder), Path(out), options.device, steps)
            return Sample(float(Path(out, "time").read_text()), loss)

    with tempfile.TemporaryDirectory() as folder:
        isolated(partial(prepare, Path(folder), options.device, steps))
        contenders = {"framework": partial(timed, with_framework), "transformers Trainer": partial(timed, with_trainer)}
        tolerance = 1e-4 if options.device == "cpu" else 2e-2
        compare("Fine-tuning step: a Llama, batch 8", contenders, options, tolerance=tolerance, rounds=3)
