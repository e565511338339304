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
from framework.core.tasks import IGNORE_INDEX
from framework.data.spec import Data

Paths = str | Path | Sequence[str | Path]
Split = Literal["train", "val", "all"]
Unit = Literal["character", "byte"]


class Windows:
    """Windows of `tokens`, with the tokens that follow them as `labels`. The last labels are padded with -100."""

    batched = True  # This tells the loader to call `get_batch`.

    def __init__(self, ids: np.ndarray, context: int, split: Split, val_share: float, stride: int | None):
        self.context = context
        self.stride = stride or context
        require_count("data.context", self.context)
        require_count("data.stride", self.stride)
        require_choice("split", split, ["train", "val", "all"])
        require(0 <= val_share < 1, f"data.val_share must be at least 0 and below 1, not {val_share}.")
        cut = math.floor(len(ids) * (1 - Fraction(str(val_share))))
        self.ids = {"train": ids[:cut], "val": ids[cut:], "all": ids}[split]
        require(len(self.ids) > 1, f"The {split} split has {len(self.ids)} tokens, of {len(ids)} in all.")

    def __len__(self) -> int:
        labels = len(self.ids) - 1
        to_reach_the_end = 1 + math.ceil(max(0, labels - self.context) / self.stride)
        return min(to_reach_the_end, math.ceil(labels / self.stride))  # Each window needs at least one label.

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]  # This resolves a negative index, and raises IndexError past the end.
        return {name: rows[0] for name, rows in self.get_batch(np.array([index])).items()}

    def get_batch(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Return the windows at these indices as one batch."""
        places = indices[:, None] * self.stride + np.arange(self.context + 1)
        ids = self.ids.take(places, mode="clip").astype(np.int64)
        labels = np.where(places[:, 1:] < len(self.ids), ids[:, 1:], IGNORE_INDEX)
        return {"tokens": torch.from_numpy(ids[:, :-1].copy()), "labels": torch.from_numpy(labels)}


class Text(Windows):
    """UTF-8 text as windows of `tokens` and next-token `labels`, for the task `NextToken`.

    Args:
        path: A file, a folder of .txt files, a pattern, or a list of those.
        context: The tokens in a window.
        split: "val" takes the last `val_share` of the text, "train" the rest, and "all" everything.
        unit: Whether a token is a character or a byte.
        val_share: The share of the text that is for validation.
        stride: The tokens from the start of one window to the next. By default `context`, so that none overlap.
        vocabulary: The files whose sorted characters give the token ids. By default `path`.
    """

    def __init__(
        self,
        path: Paths,
        context: int = 64,
        split: Split = "all",
        unit: Unit = "character",
        val_share: float = 0.1,
        stride: int | None = None,
        vocabulary: Paths | None = None,
    ):
        ids, present = _encode(_find_files(path), unit)
        self.vocabulary = present
        if vocabulary and unit != "byte":
            _, self.vocabulary = _encode(_find_files(vocabulary, "data.vocabulary"), unit)
        if present != self.vocabulary:
            unknown = "".join(sorted(set(present) - set(self.vocabulary)))
            require(not unknown, f"{path} has characters that data.vocabulary ({vocabulary}) lacks: {unknown[:40]!r}.")
            id_of = {character: number for number, character in enumerate(self.vocabulary)}
            ids = np.array([id_of[character] for character in present], np.min_scalar_type(len(id_of)))[ids]
        super().__init__(ids, context, split, val_share, stride)


class Tokens(Windows):
    """A memory-mapped file of token ids as windows of `tokens` and next-token `labels`, for the task `NextToken`.

    Args:
        path: A .npy file with one row of integers, or a file of raw numbers.
        context: The tokens in a window.
        split: "val" takes the last `val_share` of the tokens, "train" the rest, and "all" everything.
        dtype: The numpy type of raw numbers.
        val_share: The share of the tokens that is for validation.
        stride: The tokens from the start of one window to the next. By default `context`, so that none overlap.
    """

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


def vocabulary_size(path: Paths, unit: Unit = "character") -> int:
    """Return the number of distinct tokens that `Text` gives for these files.

    Args:
        path: A file, a folder of .txt files, a pattern, or a list of those.
        unit: Whether a token is a character or a byte.
    """
    _, vocabulary = _encode(_find_files(path), unit)
    return len(vocabulary)


def characters(datas: Iterable[Data]) -> str | None:
    """Return the characters that the token ids of a run's `Text` datasets stand for, or None if it has none."""
    datasets = [each for data in datas for split in ("train", "val", "test") for each in data.named(split).values()]
    found = {"".join(dataset.vocabulary) for dataset in datasets if isinstance(dataset, Text)}
    require(len(found) < 2, "The run's texts number their characters differently. Give all one data.vocabulary.")
    return found.pop() if found else None


def _find_files(paths: Paths, key: str = "data.path") -> tuple[tuple[Path, int], ...]:
    """Return each file with the time of its last change, so that the cache of `_encode` never serves an old text."""
    files = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given).expanduser()
        if path.is_file():
            found = [path]
        elif path.is_dir():
            found = sorted(path.rglob("*.txt"))
        else:
            found = sorted(map(Path, glob.glob(str(path))))
        require(found, f"There is no text file at {path} ({key}).")
        files += found
    return tuple((file, file.stat().st_mtime_ns) for file in files)


@lru_cache(maxsize=2)
def _encode(files: tuple[tuple[Path, int], ...], unit: Unit) -> tuple[np.ndarray, list[str]]:
    """Return the token ids of the files, and the character that each id stands for."""
    require_choice("data.unit", unit, ["character", "byte"])
    text = "".join(read_text(file) for file, _ in files)
    if unit == "byte":
        return np.frombuffer(text.encode(), np.uint8), [chr(code) for code in range(256)]
    vocabulary = sorted(set(text))
    id_by_code_point = np.zeros(ord(max(vocabulary, default="a")) + 1, np.min_scalar_type(len(vocabulary)))
    id_by_code_point[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    return id_by_code_point[np.frombuffer(text.encode("utf-32-le"), np.uint32)], vocabulary
