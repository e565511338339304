import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from framework.experiments.finetune.pretrained import load_tokenizer
from tests.experiments.finetune.tiny import PAIRS, library_loss, llama, tokenizer, write_pairs
from tests.jobs import assert_weights, result, rows, weights
from tests.processes import cli

TUNINGS = pytest.mark.parametrize("tuning", ["full", "lora"])
USUAL = ["tracker=none", "device=cpu", "log.every=1", "evaluate.every=2", "duration=4", "optimizer.lr=0.01"]


def finetune(model, directory, *overrides, status=0):
    data = [f"data.path={write_pairs()}", f"data.val_path={write_pairs('val.jsonl', PAIRS[3:6])}", "data.shuffle=false"]
    job = ["experiment=finetune", f"model.name={model}", f"hydra.run.dir={directory}"]
    return cli(*job, *data, *USUAL, *overrides, status=status)


def assert_scores_as_its_run(model, directory="run"):
    loss = library_loss(model, AutoTokenizer.from_pretrained(f"{directory}/weights"), PAIRS[3:6])
    assert loss.item() == pytest.approx(result(directory)["metrics"]["val/loss"], rel=1e-5)


def test_tuning_in_full_matches_a_plain_loop_on_the_librarys_own_loss(base):
    finetune(base, "run", "scheduler=constant", "optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0.1")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for pairs in [PAIRS[:8], PAIRS[8:]] * 2:
        loss = library_loss(model, tokenizer(), pairs)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert [row["train/loss"] for row in rows(having="train/loss")] == pytest.approx(losses, rel=1e-5)
    assert_weights("run", model, 1e-6)


def test_exported_shards_load_in_transformers(base):
    finetune(base, "run", "export.shard_gb=1e-5")
    assert len(list(Path("run/weights").glob("model-*.safetensors"))) > 1
    model, report = AutoModelForCausalLM.from_pretrained("run/weights", output_loading_info=True)
    assert not any(report.values())
    assert model.dtype == torch.float32 and model.lm_head.weight is model.model.embed_tokens.weight
    assert_scores_as_its_run(model)


def test_shards_that_transformers_wrote_are_a_source(base):
    other = llama(seed=1)
    other.save_pretrained("other", max_shard_size="10KB")
    finetune(base, "run", "source=other", "mode=evaluate")
    assert result()["metrics"]["val/loss"] == pytest.approx(library_loss(other, tokenizer(), PAIRS[3:6]).item())


@pytest.mark.parametrize("more", [[], ["+model.lora.modules_to_save=[norm]"]])
def test_an_adapter_is_all_that_is_saved_and_loads_in_peft_and_transformers(base, more):
    finetune(base, "run", "tuning=lora", "model.lora.r=2", *more)
    assert all(".lora_" in name or "modules_to_save" in name for name in weights())
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    assert result()["metrics"]["val/loss"] < library_loss(plain, tokenizer(), PAIRS[3:6]).item() - 0.1
    assert_scores_as_its_run(PeftModel.from_pretrained(plain, "run/weights"))
    assert_scores_as_its_run(AutoModelForCausalLM.from_pretrained("run/weights", dtype=torch.float32))


@TUNINGS
def test_a_run_resumes_exactly_and_is_scored_from_its_directory(base, tuning):
    settings = [f"tuning={tuning}"]
    if tuning == "lora":
        settings.append("model.lora.lora_dropout=0.2")
    output = finetune(base, "whole", *settings, "data.workers=2")
    assert not any(noise in output.lower() for noise in ("warn", "it/s", "%|", "transformers", "peft.", "fork"))
    finetune(base, "run", *settings, "+callbacks.stop={_target_: tests.jobs.InterruptAt, _args_: [3]}", status=75)
    cli("resume=run")
    assert_weights("run", "whole")
    cli("mode=evaluate", "source=run", "checkpoint.use=last", "hydra.run.dir=scored")
    assert result("scored")["metrics"]["val/loss"] == result()["metrics"]["val/loss"]


@TUNINGS
def test_two_ranks_give_the_model_of_one(base, tuning):
    settings = [f"tuning={tuning}", "optimizer=sgd", "optimizer.lr=0.1"]
    finetune(base, "one", *settings)
    for parallel in ("ddp", "fsdp"):
        finetune(base, parallel, *settings, "ranks=2", f"parallel={parallel}", "data.balance=true")
        assert_weights(parallel, "one", 1e-5)
        model = AutoModelForCausalLM.from_pretrained(f"{parallel}/weights", dtype=torch.float32)
        assert_scores_as_its_run(model, parallel)


def test_wrong_settings_are_refused_in_a_line(base):
    Path("empty").mkdir()
    assert "could not be loaded" in finetune("empty", "run", status=2)
    assert "Did you mean lora_alpha?" in finetune(base, "run", "tuning=lora", "+model.lora.alpha=8", status=2)
    assert "model.lora" in finetune(base, "run", "tuning=lora", "model.lora.target_modules=[query]", status=2)
    assert "data.path" in cli("experiment=finetune", status=2)


def test_a_model_without_a_head_is_not_given_a_random_one():
    llama(tied=False).model.save_pretrained("headless")
    assert "lacks lm_head.weight" in finetune("headless", "run", status=2)


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_a_missing_extra_is_named(base, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    output = finetune(base, "run", "tuning=lora", status=2)
    assert f"needs {library}" in output and "'.[finetune]'" in output


def test_loading_leaves_the_librarys_progress_bars_on(base):
    logging.enable_progress_bar()
    load_tokenizer(str(base))
    assert logging.is_progress_bar_enabled()
