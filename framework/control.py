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

from framework.core.errors import EXIT_STATUS, ConfigError, RunError, require, suggest
from framework.rundir.directory import RunDir, SweepDir
from framework.rundir.mailbox import ACTIONS, Mailbox
from framework.terminal.console import aligned, listing, number

_POLL_SECONDS = 0.05
_NOTICE_SECONDS = 5  # how long to wait in silence


def main() -> int:
    """Send the command line's request to the run, print the reply, and return the exit status."""
    arguments = sys.argv[1:]
    if not arguments:
        print(__doc__, end="", file=sys.stderr)
        return EXIT_STATUS["refused"]
    if "-h" in arguments or "--help" in arguments:
        print(__doc__, end="")
        return 0
    directory, *words = arguments
    try:
        changes, actions = _parse(words or ["status"])
        reply = _request(RunDir(Path(directory)), changes, actions)
    except RunError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_STATUS["refused" if isinstance(error, ConfigError) else "failed"]
    print(_confirmation(changes, actions, reply))
    return 0


def _parse(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Divide the words into changes of settings and actions."""
    changes: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if equals:
            require(key not in changes, f"{key} is given twice.")
            changes[key] = _parse_value(text)
        else:
            require(key in ACTIONS, f"{key} is neither KEY=VALUE nor an action. {suggest(key, ACTIONS)}")
    return changes, [action for action in ACTIONS if action in words]


def _parse_value(text: str) -> Any:
    if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
        return [_parse_value(item) for item in text[1:-1].split(",")]
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        if math.isfinite(float(text)):  # JSON has no nan or inf, so they stay text for the run to refuse.
            return float(text)
    return text


def _request(run: RunDir, changes: dict[str, Any], actions: list[str]) -> dict[str, Any]:
    """Send a request, and wait for the reply for as long as the run lives."""
    require(run.path.is_dir(), f"{run.path} is not a directory.")
    require(not SweepDir(run.path).exists(), f"{run.path} is a sweep. Give the directory of one of its runs.")
    if not run.is_live():
        raise RunError(f"No run is live in {run.path}. To continue one with other settings, use resume=DIR.")
    mailbox = Mailbox(run.path)
    name = mailbox.send(changes, actions)
    try:
        reply = _wait_for_reply(run, mailbox, name)
        problem = "The run ended before it answered."
    except KeyboardInterrupt:
        reply = None
        problem = "Interrupted."
    if reply is None:
        if mailbox.withdraw(name):
            raise RunError(f"{problem} Nothing was changed.")
        raise RunError(f"{problem} The run had taken the request; {run.changes.name} shows whether it was applied.")
    require("error" not in reply, f"{reply.get('error')} Nothing was changed.")
    return reply


def _wait_for_reply(run: RunDir, mailbox: Mailbox, name: str) -> dict[str, Any] | None:
    notice_at = time.monotonic() + _NOTICE_SECONDS
    while True:
        live = run.is_live()  # This comes first, because a run may answer and end between the two checks.
        reply = mailbox.take_reply(name)
        if reply or not live:
            return reply
        if time.monotonic() > notice_at:
            print("Waiting for the run to finish a step...", file=sys.stderr)
            notice_at = math.inf
        time.sleep(_POLL_SECONDS)


def _confirmation(changes: dict[str, Any], actions: list[str], reply: dict[str, Any]) -> str:
    step = reply["step"]
    lines = [f"{key}={value} took effect after step {step}." for key, value in changes.items()]
    past_tense = {"evaluate": "Evaluated", "save": "Saved", "stop": "Stopped"}
    lines += [f"{word} at step {step}." for action, word in past_tense.items() if action in actions]
    if "status" in actions or "evaluate" in actions:
        rows = {name: number(value) for name, value in reply["metrics"].items()}
        if best := reply["best"]:
            rows["best"] = f"{listing({best['metric']: best['value']})} at step {best['step']}"
        rows["changed"] = "  ".join(f"{key}={value}" for key, value in reply["live"].items()) or "nothing"
        lines += [f"At step {step} ({reply['done']:.0%})", aligned(rows)]
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(main())
