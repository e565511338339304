"""Text and token files are cut into windows."""

from functools import partial

import numpy as np
import pytest
import torch

from framework import ConfigError
from framework.data import Text, Tokens, vocabulary_size


@pytest.mark.parametrize("unit", ["character", "byte"])
def test_text_is_cut_into_windows_however_it_was_saved(tmp_path, unit):
    text = "un été\nà Paris\n" * 3
    (tmp_path / "clean.txt").write_text(text)
    (tmp_path / "parts").mkdir()
    for name, part in {"a.txt": text[:7], "b.txt": text[7:]}.items():
        (tmp_path / "parts" / name).write_bytes(b"\xef\xbb\xbf" + part.replace("\n", "\r\n").encode())
    ids = list(text.encode()) if unit == "byte" else [sorted(set(text)).index(each) for each in text]
    assert vocabulary_size("clean.txt", unit) == (256 if unit == "byte" else len(set(text)))
    for path in ("clean.txt", "parts", "parts/*.txt"):
        windows = list(Text(path, 8, unit=unit))
        labels, tokens = (torch.cat([each[key] for each in windows]).tolist() for key in ("labels", "tokens"))
        assert labels == ids[1:] + [-100] * (len(labels) - len(ids) + 1)
        assert tokens[: len(ids) - 1] == ids[:-1]
    assert Text("clean.txt", 99, "val", unit, 0.2)[0]["tokens"][0] == ids[len(ids) * 4 // 5]
    (tmp_path / "old.txt").write_bytes(text.encode("latin-1"))
    with pytest.raises(ConfigError, match=r"old\.txt is not UTF-8"):
        Text("old.txt")


def test_tokens_are_mapped_and_not_read(tmp_path):
    with open("huge.bin", "wb") as file:
        file.truncate(2**31)
        file.write(np.arange(60_000, 60_010, dtype=np.uint16).tobytes())
    np.save("small.npy", np.arange(60_000, 60_010))
    for make in (partial(Tokens, "huge.bin"), partial(Tokens, "small.npy")):
        assert make(4)[1]["labels"].tolist() == [60_005, 60_006, 60_007, 60_008]
    assert len(Tokens("huge.bin", 1024)) == 2**20
