import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework.checkpoint.weights import locate, read_weights
from tests.experiments.finetune.tiny import PAIRS, library_loss, write_pairs
from tests.jobs import result, rows
from tests.processes import cli

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
def test_the_default_model_starts_at_the_librarys_loss_and_improves():
    try:
        snapshot_download(NAME, allow_patterns=["config.json", "model.safetensors", "tokenizer*"])
    except Exception as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    train, val = PAIRS[3:4], PAIRS[4:5]
    data = [f"data.path={write_pairs(pairs=train)}", f"data.val_path={write_pairs('val.jsonl', val)}"]
    short = ["duration=2", "evaluate.every=null", "log.every=1", "tracker=none", "device=cpu"]
    cli("experiment=finetune", "tuning=lora", *data, *short, "hydra.run.dir=run")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
        AutoTokenizer.from_pretrained(NAME),
    )
    with torch.no_grad():
        assert rows()[0]["train/loss"] == pytest.approx(library_loss(model, tokenizer, train).item(), rel=1e-5)
        assert result()["metrics"]["val/loss"] < 0.95 * library_loss(model, tokenizer, val).item()
    name = "model.layers.7.mlp.up_proj.weight"  # the same name serves as a source
    assert read_weights(locate(NAME))[name][()].float().equal(model.get_parameter(name))
