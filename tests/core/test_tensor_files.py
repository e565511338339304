import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file

from framework.checkpoint import store


def test_a_file_larger_than_the_writers_cache_is_whole():
    tensors = {"large": torch.arange(17_000_001, dtype=torch.int32), "after": torch.ones(3, dtype=torch.int8)}
    facts = store.write_tensors(Path("file"), tensors)
    torch.testing.assert_close(load_file("file"), tensors)
    assert facts == {"bytes": Path("file").stat().st_size, "crc32": zlib.crc32(Path("file").read_bytes())}
