"""Built-in datasets for language models: windows over text files, or over a file of tokens."""

import glob
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from framework.core.errors import ConfigError, require, require_choice, require_count
from framework.core.files import read_text
from framework.core.tasks import IGNORED
from framework.data.spec import Data

Paths = str | Path | Sequence[str | Path]
Split = Literal["train", "val", "all"]


class Windows:
    """Examples of `tokens`, and as `labels` the tokens that follow. The last window is padded with -100."""

    batched = True

    def __init__(self, ids: np.ndarray, context: int, split: Split, val_share: float, stride: int | None):
        require_count("data.context", context)
        require_count("data.stride", stride or context)
        require_choice("split", split, ["train", "val", "all"])
        require(0 <= val_share < 1, f"data.val_share must be at least 0 and below 1, not {val_share}.")
        cut = math.floor(len(ids) * (1 - Fraction(str(val_share))))
        self.ids = {"train": ids[:cut], "val": ids[cut:], "all": ids}[split]
        require(len(self.ids) > 1, f"The {split} split has {len(self.ids)} tokens, of {len(ids)} in all.")
        self.context, self.stride = context, stride or context

    def __len__(self) -> int:
        windows = 1 + math.ceil(max(0, len(self.ids) - 1 - self.context) / self.stride)
        return min(windows, math.ceil((len(self.ids) - 1) / self.stride))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        batch = self.get_batch(np.array([range(len(self))[index]]))
        return {name: rows[0] for name, rows in batch.items()}

    def get_batch(self, indices: np.ndarray) -> dict[str, Tensor]:
        places = indices[:, None] * self.stride + np.arange(self.context + 1)
        ids = self.ids.take(places, mode="clip").astype(np.int64)
        labels = np.where(places[:, 1:] < len(self.ids), ids[:, 1:], IGNORED)
        return {"tokens": torch.from_numpy(ids[:, :-1].copy()), "labels": torch.from_numpy(labels)}


class Text(Windows):
    """UTF-8 text, by character or by byte. `path` is a file, a folder of .txt files, a pattern or a list.

    Characters are numbered by their order among those of the files `vocabulary`, by default `path`.
    """

    def __init__(
        self,
        path: Paths,
        context: int = 64,
        split: Split = "all",
        unit: Literal["character", "byte"] = "character",
        val_share: float = 0.1,
        stride: int | None = None,
        vocabulary: Paths | None = None,
    ):
        ids, found = _encode(_files(path), unit)
        self.vocabulary = (
            _encode(_files(vocabulary, "data.vocabulary"), unit)[1] if vocabulary and unit != "byte" else found
        )
        if found != self.vocabulary:
            unknown = "".join(sorted(set(found) - set(self.vocabulary)))
            require(not unknown, f"{path} has characters that data.vocabulary ({vocabulary}) lacks: {unknown[:40]!r}.")
            numbers = {character: number for number, character in enumerate(self.vocabulary)}
            ids = np.array([numbers[character] for character in found], np.min_scalar_type(len(numbers)))[ids]
        super().__init__(ids, context, split, val_share, stride)


def characters(datas: Iterable[Data]) -> str | None:
    """What the token numbers of a run's `Text` datasets stand for. A model can have only one meaning for them."""
    datasets = [each for data in datas for split in ("train", "val", "test") for each in data.named(split).values()]
    found = {"".join(each.vocabulary) for each in datasets if isinstance(each, Text)}
    require(len(found) < 2, "The run's texts number their characters differently. Give all one data.vocabulary.")
    return found.pop() if found else None


def vocabulary_size(path: Paths, unit: Literal["character", "byte"] = "character") -> int:
    """The number of distinct tokens that `Text` gives for these files."""
    return len(_encode(_files(path), unit)[1])


class Tokens(Windows):
    """A memory-mapped file of token ids: a .npy array, or raw numbers of `dtype`."""

    def __init__(
        self,
        path: str | Path,
        context: int = 1024,
        split: Split = "all",
        dtype: str = "uint16",
        val_share: float = 0.1,
        stride: int | None = None,
    ):
        file = Path(path).expanduser()
        try:
            ids = np.load(file, mmap_mode="r") if file.suffix == ".npy" else np.memmap(file, dtype, mode="r")
        except (OSError, ValueError, TypeError, EOFError) as error:
            raise ConfigError(f"{file} cannot be read as tokens: {error}") from error
        require(ids.ndim == 1 and ids.dtype.kind in "iu", f"{file} must hold one row of whole numbers.")
        super().__init__(np.asarray(ids), context, split, val_share, stride)


def _files(paths: Paths, key: str = "data.path") -> tuple[tuple[Path, int], ...]:
    """The files, with their times of change, so that the cache below never serves an old text."""
    files = []
    for each in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(each).expanduser()
        found = [path] if path.is_file() else path.rglob("*.txt") if path.is_dir() else map(Path, glob.glob(str(path)))
        listed = sorted(found)
        require(listed, f"There is no text file at {path} ({key}).")
        files += listed
    return tuple((file, file.stat().st_mtime_ns) for file in files)


@lru_cache(maxsize=2)
def _encode(files: tuple[tuple[Path, int], ...], unit: str) -> tuple[np.ndarray, list[str]]:
    require_choice("data.unit", unit, ["character", "byte"])
    text = "".join(read_text(file) for file, _ in files)
    if unit == "byte":
        return np.frombuffer(text.encode(), np.uint8), [chr(code) for code in range(256)]
    vocabulary = sorted(set(text))
    table = np.zeros(ord(max(vocabulary, default="a")) + 1, np.min_scalar_type(len(vocabulary)))
    table[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    return table[np.frombuffer(text.encode("utf-32-le"), np.uint32)], vocabulary
