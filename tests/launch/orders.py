"""The tests' side of probe.py."""

from pathlib import Path

PROBE = "experiment=probe"


def order(what, seed=0, rank=0):
    """What a rank does at its fifth step: `hold`, `meet`, or just once `raise` or a signal."""
    path = Path("orders", f"{seed}-{rank}")
    path.write_text(what)
    return path


def held(seed=0, rank=0):
    return Path("orders", f"{seed}-{rank}.held").exists()


def starts(seed=0, rank=0):
    """How many processes have trained as this rank."""
    return Path("starts").read_text().split().count(f"{seed}-{rank}") if Path("starts").exists() else 0
