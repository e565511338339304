"""Steer a live run.

usage: python -m framework.control DIR [KEY=VALUE ...] [save] [evaluate] [stop] [status]

  For all groups, or as GROUP.KEY for one:
      lr_scale  weight_decay  betas  beta1  beta2  eps  momentum  clip_norm  dropout
  For the run:
      accumulation  batch_size  duration

Everything in one command takes effect after the same step, or not at all.
Exit status: 0 done; 1 the run is not live, or ended first; 2 refused.
"""

import math
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.core.errors import EXIT_STATUS, ConfigError, RunError, nearest, require
from framework.rundir.directory import RunDir
from framework.rundir.mailbox import ACTIONS, Mailbox
from framework.terminal.console import aligned, listing, number

_LOOK_EVERY = 0.05  # seconds
_NOTICE_AFTER = 5


def main() -> int:
    arguments = sys.argv[1:]
    if not arguments or {"-h", "--help"} & set(arguments):
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else EXIT_STATUS["refused"]
    try:
        changes, actions = parse(arguments[1:] or ["status"])
        print(confirmation(changes, actions, ask(Path(arguments[0]), changes, actions)))
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_STATUS["refused" if isinstance(error, ConfigError) else "failed"]
    return 0


def parse(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    changes: dict[str, Any] = {}
    for key, equals, text in (word.partition("=") for word in words):
        if equals:
            require(key not in changes, f"{key} is given twice.")
            changes[key] = _value(text)
        else:
            require(key in ACTIONS, f"{key} is neither KEY=VALUE nor an action. {nearest(key, ACTIONS)}")
    return changes, [action for action in ACTIONS if action in words]


def _value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
        return [_value(each) for each in text[1:-1].split(",")]
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(float(text)):  # JSON has no nan or inf, so they stay text for the run to refuse
            return float(text)
    return text


def ask(directory: Path, changes: dict[str, Any], actions: list[str]) -> dict[str, Any]:
    """Send a request, and wait for as long as the run lives."""
    require(directory.is_dir(), f"{directory} is not a directory.")
    require(not (directory / "sweep.json").exists(), f"{directory} is a sweep. Give the directory of one of its runs.")
    if not RunDir(directory).is_live():
        raise RunError(f"No run is live in {directory}. To continue one with other settings, use resume=DIR.")
    mailbox = Mailbox(directory)
    name = mailbox.send(changes, actions)
    try:
        reply = _wait(mailbox, name, directory)
    except KeyboardInterrupt:
        raise RunError(f"Interrupted. {_fate(mailbox, name)}") from None
    if reply is None:
        raise RunError(f"The run ended before it answered. {_fate(mailbox, name)}")
    require("error" not in reply, f"{reply.get('error')} Nothing was changed.")
    return reply


def _wait(mailbox: Mailbox, name: str, directory: Path) -> dict[str, Any] | None:
    notice = time.monotonic() + _NOTICE_AFTER
    while True:
        live = RunDir(directory).is_live()  # first, because a run may answer and end between the two looks
        if (reply := mailbox.take_reply(name)) or not live:
            return reply
        if time.monotonic() > notice:
            print("Waiting for the run to finish a step...", file=sys.stderr)
            notice = math.inf
        time.sleep(_LOOK_EVERY)


def _fate(mailbox: Mailbox, name: str) -> str:
    if mailbox.withdraw(name):
        return "Nothing was changed."
    return "The run had taken the request; changes.jsonl shows whether it was applied."


def confirmation(changes: dict[str, Any], actions: list[str], reply: dict[str, Any]) -> str:
    step = reply["step"]
    lines = [f"{key}={value} took effect after step {step}." for key, value in changes.items()]
    done = {"evaluate": "Evaluated", "save": "Saved", "stop": "Stopped"}
    lines += [f"{word} at step {step}." for action, word in done.items() if action in actions]
    if {"status", "evaluate"} & set(actions):
        rows = {name: number(value) for name, value in reply["metrics"].items()}
        if best := reply["best"]:
            rows["best"] = f"{listing({best['metric']: best['value']})} at step {best['step']}"
        rows["changed"] = "  ".join(f"{key}={value}" for key, value in reply["live"].items()) or "nothing"
        lines += [f"At step {step} ({reply['done']:.0%})", aligned(rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
