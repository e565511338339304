import sys

import pytest

from framework.report.__main__ import main


@pytest.fixture
def report(monkeypatch, capsys):
    """Run `python -m framework.report` in this process, and give its output."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["framework.report", *map(str, arguments)])
        found, output = main(), "".join(capsys.readouterr())
        assert found == status, output
        return output

    return run
