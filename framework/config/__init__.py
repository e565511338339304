"""Finding, composing, validating and instantiating configs."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
# The built-in configs and experiments lie inside an installed package, or beside it in a checkout.
_ROOT = PACKAGE if (PACKAGE / "conf").is_dir() else PACKAGE.parent
CONF = _ROOT / "conf"
SHIPPED = _ROOT / "experiments"
