"""The shipped language-model experiment, on a text of the test's own."""

from pathlib import Path

import pytest

from tests.jobs import result
from tests.processes import cli


def test_shakespeare_trains_on_a_text_and_checks_a_download(monkeypatch):
    import hashlib

    from framework import ConfigError
    from framework.experiments.shakespeare.corpus import download

    text = Path("my text.txt")
    text.write_text("to be or not to be, that is the question\n" * 60)
    cli(
        "experiment=shakespeare",
        f"data.path={text}",
        "duration=30",
        "model.layers=1",
        "data.context=16",
        "hydra.run.dir=run",
    )
    assert result()["metrics"]["val/loss"] < 1
    assert "2 valid jobs" in cli(
        "-m", "experiment=shakespeare", f"data.path={text}", "optimizer=adamw,sgd", "dry_run=true"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    url, digest = text.absolute().as_uri(), hashlib.sha256(text.read_bytes()).hexdigest()
    with pytest.raises(ConfigError, match="SHA-256"):
        download(url)
    cached = download(url, digest)
    text.unlink()
    assert download(url, digest) == cached
