"""What someone probably meant, by a name that does not exist or by text that does not parse."""

import re
import sys
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from framework.config.tree import Key, dotted
from framework.core.errors import nearest

# What other trainers call our keys.
_ELSEWHERE = {
    theirs: ours
    for ours, names in {
        "duration": "epochs max_epochs num_epochs num_train_epochs steps max_steps num_steps",
        "optimizer.lr": "learning_rate",
        "ranks": "devices gpus num_gpus world_size",
        "defaults": "default",
        "task": "loss loss_fn criterion",
        "data.train": "dataset",
        "data.collate": "collate_fn",
        "hydra.run.dir": "output_dir out_dir",
        "resume": "ckpt_path resume_from_checkpoint",
    }.items()
    for theirs in names.split()
}
_IN_A_LINE = {
    r"\t": "YAML takes spaces, not tabs.",
    r"\xa0": "The line has a non-breaking space. Type a plain one.",
    r"[{\[].*[\s\[]\$\{": 'Inside braces or brackets, an interpolation needs quotes: "${key}".',
    r'"[^"]*\\': "A backslash is an escape inside double quotes. Use single quotes.",
}
_IN_A_KEY = {
    r"\xa0": "It is indented with non-breaking spaces, as text copied from a web page can be. Type plain ones.",
    r"[:=]": "Write key: value, with a space after the colon.",
    r"\w\.\w": "In YAML, keys are nested, not dotted: optimizer: {lr: 0.1}.",
}


def _first(advice: dict[str, str], text: str) -> str:
    return next((each for pattern, each in advice.items() if re.search(pattern, text)), "")


def for_yaml(text: str, error: yaml.MarkedYAMLError) -> str:
    if error.problem_mark is None:
        return f": {error.problem}"
    line = text.split("\n")[error.problem_mark.line]
    began = error.context_mark and error.context_mark.line != error.problem_mark.line
    context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark and began else ""
    return f", at line {error.problem_mark.line + 1}: {error.problem}{context}. {_first(_IN_A_LINE, line)}".rstrip()


def for_value(value: Any) -> str:
    """About text that stands where a mapping, a list or null belongs."""
    if value == "None":
        return " For nothing, write null."
    return f" {_IN_A_KEY['[:=]']}" * bool(isinstance(value, str) and re.fullmatch(r"\w+[:=].*", value))


def for_key(key: Key, siblings: Collection[Any], everywhere: Iterable[str]) -> str:
    """`siblings` are the names that may stand in the key's place, and `everywhere` the config's dotted keys."""
    name = str(key[-1])
    if advice := _first(_IN_A_KEY, name):
        return advice
    if len(key) == 1:
        deeper = sorted((each for each in everywhere if each.endswith(f".{name}")), key=lambda each: each.count("."))
        if meant := next(iter(deeper), _ELSEWHERE.get(name)):
            return f"Did you mean {meant}?"
    elif _ELSEWHERE.get(name) in [dotted((*key[:-1], each)) for each in siblings]:
        return f"Did you mean {_ELSEWHERE[name]}?"
    return nearest(name, siblings)


def for_target(path: str, cause: BaseException) -> str:
    """Why `path` could not be imported."""
    missing = cause.name if isinstance(cause, ModuleNotFoundError) else None
    if missing and f"{path}.".startswith(f"{missing}."):
        parent, _, name = missing.rpartition(".")
        files = [".".join(file.with_suffix("").parts) for file in sorted(Path("experiments").glob("*/*.py"))]
        if meant := [file for file in files if file.endswith(f".{name}") and name != path.rpartition(".")[2]]:
            return f"Did you mean {meant[0]}{path.removeprefix(missing)}?"
        inside = [file.rpartition(".")[2] for file in files if file.rpartition(".")[0] == parent]
        if parent and not inside:
            module = sys.modules.get(parent)
            names = [each for each in getattr(module, "__all__", dir(module)) if not each.startswith("_")]
            names += [file.split(".")[1] for file in files if parent == "experiments"]
            return f"{parent} has no {name}. {nearest(name, set(names))}"
        example = f"{parent}.{inside[0]}" if inside else "experiments.FOLDER.FILE"
        return (
            f"There is no module {missing}. Write the whole dotted path, such as torch.nn.Linear or {example}.NAME, "
            "and install any package it needs."
        )
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(cause.__traceback__)]
    own = [
        f" ({file}, line {line})" for file, line in places if "site-packages" not in file and "importlib" not in file
    ]
    sibling = missing and next(Path("experiments").glob(f"*/{missing}.py"), None)
    advice = f". Import it as experiments.{sibling.parent.name}.{missing}." if sibling else ""
    return f"{type(cause).__name__}: {next(iter(str(cause).splitlines()), '')}{''.join(own[-1:])}{advice}"
