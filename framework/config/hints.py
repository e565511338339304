"""Hints for error messages: what someone probably meant by a name that does not exist, or text that does not parse."""

import re
import sys
import traceback
from collections.abc import Collection, Iterable
from pathlib import Path

import yaml

from framework.config.tree import Key, dotted
from framework.core.errors import suggest

# What other trainers call our keys.
_OTHER_NAMES = {
    "duration": "epochs max_epochs num_epochs num_train_epochs steps max_steps num_steps",
    "optimizer.lr": "learning_rate",
    "ranks": "devices gpus num_gpus world_size",
    "defaults": "default",
    "task": "loss loss_fn criterion",
    "data.train": "dataset",
    "data.collate": "collate_fn",
    "hydra.run.dir": "output_dir out_dir",
    "resume": "ckpt_path resume_from_checkpoint",
}
_OUR_KEY = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()}
_SPACE_AFTER_COLON = "Write key: value, with a space after the colon."
# Advice by a pattern in a line that does not parse, and by a pattern in a key that is unknown.
_LINE_ADVICE = {
    r"\t": "YAML takes spaces, not tabs.",
    r"\xa0": "The line has a non-breaking space. Type a plain one.",
    r"[{\[].*[\s\[]\$\{": 'Inside braces or brackets, an interpolation needs quotes: "${key}".',
    r'"[^"]*\\': "A backslash is an escape inside double quotes. Use single quotes.",
}
_KEY_ADVICE = {
    r"\xa0": "It is indented with non-breaking spaces, as text copied from a web page can be. Type plain ones.",
    r"[:=]": _SPACE_AFTER_COLON,
    r"\w\.\w": "In YAML, keys are nested, not dotted: optimizer: {lr: 0.1}.",
}


def _first_match(advice: dict[str, str], text: str) -> str:
    return next((sentence for pattern, sentence in advice.items() if re.search(pattern, text)), "")


def for_yaml(text: str, error: yaml.MarkedYAMLError) -> str:
    """Say where and why a file does not parse. This continues the sentence "FILE is not valid YAML"."""
    if error.problem_mark is None:
        return f": {error.problem}"
    index = error.problem_mark.line
    problem = error.problem
    if error.context_mark and error.context_mark.line != index:
        problem = f"{problem}, {error.context} from line {error.context_mark.line + 1}"
    advice = _first_match(_LINE_ADVICE, text.split("\n")[index])
    return f", at line {index + 1}: {problem}. {advice}".rstrip()


def for_value(value: object) -> str:
    """A sentence to append about text that stands where a mapping, a number or null belongs. It may be empty."""
    if value == "None":
        return " For nothing, write null."
    if isinstance(value, str) and re.fullmatch(r"\w+[:=].*", value):
        return f" {_SPACE_AFTER_COLON}"
    return ""


def for_key(key: Key, allowed: Collection[str], other_keys: Iterable[str]) -> str:
    """Guess what an unknown key means, from the names `allowed` in its place and the config's other dotted keys."""
    name = str(key[-1])
    if advice := _first_match(_KEY_ADVICE, name):
        return advice
    meant = _OUR_KEY.get(name)
    if len(key) == 1:
        nested = [other for other in other_keys if other.endswith(f".{name}")]  # such as optimizer.lr for lr
        if nested:
            meant = min(nested, key=lambda other: other.count("."))
    elif meant not in [dotted((*key[:-1], sibling)) for sibling in allowed]:
        meant = None
    return f"Did you mean {meant}?" if meant else suggest(name, allowed)


def for_target(path: str, cause: BaseException) -> str:
    """Say why the dotted `path` of a `_target_` could not be imported."""
    missing = cause.name if isinstance(cause, ModuleNotFoundError) else None
    if missing and f"{path}.".startswith(f"{missing}."):
        return _for_wrong_path(path, missing)
    # The module exists, but importing it failed.
    first_line = next(iter(str(cause).splitlines()), "")
    hint = f"{type(cause).__name__}: {first_line}"
    frames = traceback.extract_tb(cause.__traceback__)
    own = [frame for frame in frames if "site-packages" not in frame.filename and "importlib" not in frame.filename]
    if own:
        hint += f" ({own[-1].filename}, line {own[-1].lineno})"
    if missing and (file := next(Path("experiments").glob(f"*/{missing}.py"), None)):
        hint += f". Import it as experiments.{file.parent.name}.{missing}."
    return hint


def _for_wrong_path(path: str, missing: str) -> str:
    """Guess what `path` should be. `missing` is its beginning, up to the first name that does not exist."""
    parent, _, name = missing.rpartition(".")
    files = sorted(Path("experiments").glob("*/*.py"))
    if name != path.rpartition(".")[2]:  # A module is missing, and not the class or function at the end.
        for file in files:
            if file.stem == name:
                return f"Did you mean experiments.{file.parent.name}.{name}{path.removeprefix(missing)}?"
    modules_in_parent = [file.stem for file in files if f"experiments.{file.parent.name}" == parent]
    if parent and not modules_in_parent:
        module = sys.modules.get(parent)
        names = {each for each in getattr(module, "__all__", dir(module)) if not each.startswith("_")}
        if parent == "experiments":
            names |= {file.parent.name for file in files}
        return f"{parent} has no {name}. {suggest(name, names)}"
    example = f"{parent}.{modules_in_parent[0]}" if modules_in_parent else "experiments.FOLDER.FILE"
    return (
        f"There is no module {missing}. Write the whole dotted path, such as torch.nn.Linear or {example}.NAME, "
        "and install any package it needs."
    )
