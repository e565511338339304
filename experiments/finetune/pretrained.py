"""The pretrained model and its tokenizer: loading them, and leaving them where `from_pretrained` can."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from framework.checkpoint.weights import read_weights
from framework.core.errors import ConfigError, nearest, require
from framework.optim.precision import DTYPES


def load_model(name: str, dtype: Literal["fp32", "bf16"], lora: Mapping[str, Any] | None = None) -> nn.Module:
    # In their stored dtype the weights stay mapped from their files. Casting them afterwards, one at a time,
    # lets a sharded run set each aside, so that no rank holds the whole model.
    model, report = _load("AutoModelForCausalLM", name, dtype="auto", use_safetensors=True, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    require(not missing, f"model.name={name} lacks {', '.join(missing[:3])}. Is it a causal language model?")
    for parameter in model.parameters():
        if parameter.dtype != DTYPES[dtype]:  # .to() would first fill ordinary memory, which the allocator keeps
            parameter.data = torch.empty_like(parameter, dtype=DTYPES[dtype]).copy_(parameter.detach())
    return model if lora is None else _adapt(model, lora).train()


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name)


def complete_export(model: Any, directory: Path, tokenizer: str) -> None:
    """Add what `from_pretrained` needs. The values come from the files, because the model may be sharded."""
    stored = read_weights(directory)
    if hasattr(model, "peft_config"):
        tensors = {name: tensor[()] for name, tensor in stored.items()}
        model.save_pretrained(directory, state_dict=tensors, save_embedding_layers=False)
        (directory / "README.md").unlink(missing_ok=True)  # an empty model card
    else:
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        config.save_pretrained(directory)
        model.generation_config.save_pretrained(directory)
    load_tokenizer(tokenizer).save_pretrained(directory)


def _adapt(model: nn.Module, settings: Mapping[str, Any]) -> nn.Module:
    peft = _library("peft")
    known = inspect.signature(peft.LoraConfig).parameters
    for key in settings:
        require(key in known, f"model.lora.{key} is not a setting of LoraConfig. {nearest(key, known)}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself, and says so
            return peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", **settings}))
    except ValueError as error:
        raise ConfigError(f"model.lora: {error}") from error


def _load(kind: str, name: str, **options: Any) -> Any:
    transformers = _library("transformers")
    transformers.logging.disable_progress_bar()
    folder = Path(name).expanduser()
    place = str(folder.resolve()) if folder.is_dir() else name  # an adapter records it, to find its base again
    try:
        return getattr(transformers, kind).from_pretrained(place, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"model.name={name} could not be loaded, from a folder or the hub: {cause}") from error


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"experiment=finetune needs {error.name}. In the framework's folder, run: pip install '.[finetune]'"
        ) from error
