"""Loading a pretrained model and its tokenizer, and exporting them so that `from_pretrained` loads them again."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import torch
from torch import nn

from framework.checkpoint.weights import read_weights
from framework.core.errors import ConfigError, require, suggest
from framework.optim.precision import DTYPES


def load_model(name: str, dtype: Literal["fp32", "bf16"], lora: Mapping[str, Any] | None = None) -> nn.Module:
    """Load a Hugging Face causal language model.

    Args:
        name: Its name on the hub, or its folder.
        dtype: The dtype to keep its weights in.
        lora: Arguments for peft's `LoraConfig`, to train only an adapter. With None, all of the model trains.
    """
    # In their stored dtype the weights stay mapped from their files. Casting them afterwards, one at a time,
    # lets a sharded run set each aside, so that no rank holds the whole model.
    model, report = _load("AutoModelForCausalLM", name, dtype="auto", use_safetensors=True, output_loading_info=True)
    missing = sorted(report["missing_keys"])
    require(not missing, f"model.name={name} lacks {', '.join(missing[:3])}. Is it a causal language model?")
    for parameter in model.parameters():
        if parameter.dtype != DTYPES[dtype]:  # .to() would first fill ordinary memory, which the allocator keeps.
            parameter.data = torch.empty_like(parameter, dtype=DTYPES[dtype]).copy_(parameter.detach())
    return model if lora is None else _add_adapter(model, lora).train()


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of the model with this name on the hub, or in this folder."""
    return _load("AutoTokenizer", name)


def complete_export(model: Any, directory: Path, tokenizer: str) -> None:
    """An `export.hook` that adds what `from_pretrained` needs to the exported weights.

    Args:
        model: The trained model.
        directory: The folder that holds its weights.
        tokenizer: The name on the hub, or the folder, of the model whose tokenizer to add.
    """
    if hasattr(model, "peft_config"):
        # The values come from the files, because the model may be sharded.
        tensors = {name: tensor[()] for name, tensor in read_weights(directory).items()}
        model.save_pretrained(directory, state_dict=tensors, save_embedding_layers=False)
        (directory / "README.md").unlink(missing_ok=True)  # peft leaves an empty model card.
    else:
        config = copy.deepcopy(model.config)
        config.dtype = model.dtype
        config.save_pretrained(directory)
        model.generation_config.save_pretrained(directory)
    load_tokenizer(tokenizer).save_pretrained(directory)


def _add_adapter(model: nn.Module, settings: Mapping[str, Any]) -> nn.Module:
    peft = _library("peft")
    known = inspect.signature(peft.LoraConfig).parameters
    for key in settings:
        require(key in known, f"model.lora.{key} is not a setting of LoraConfig. {suggest(key, known)}")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it by itself, and says so.
            return peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "CAUSAL_LM", **settings}))
    except ValueError as error:
        raise ConfigError(f"model.lora: {error}") from error


def _load(auto_class: str, name: str, **options: object) -> Any:
    """Call `from_pretrained` on one of transformers' Auto classes, without progress bars."""
    transformers = _library("transformers")
    folder = Path(name).expanduser()
    source = str(folder.resolve()) if folder.is_dir() else name  # An adapter records it, to find its base again.
    bars_were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()  # This is a switch for the whole process.
    try:
        return getattr(transformers, auto_class).from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"model.name={name} could not be loaded, from a folder or the hub: {cause}") from error
    finally:
        if bars_were_shown:
            transformers.logging.enable_progress_bar()


def _library(name: str) -> ModuleType:
    """Import one of the libraries that only this experiment needs."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"experiment=finetune needs {error.name}. In the framework's folder, run: pip install '.[finetune]'"
        ) from error
