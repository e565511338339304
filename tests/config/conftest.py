import sys
from pathlib import Path

import pytest

from tests.config.helpers import SMALL_CODE, SMALL_CONFIG


@pytest.fixture
def small(in_own_directory, monkeypatch):
    """The experiment that `job` composes, importable in this process, beside some modules that are not."""
    folder = Path("experiments/small")
    folder.mkdir(parents=True)
    files = {
        "config.yaml": SMALL_CONFIG,
        "code.py": SMALL_CODE,
        "broken.py": "\nnn.Linear",
        "sibling.py": "import helper",
        "helper.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "experiments"]:
        del sys.modules[name]
