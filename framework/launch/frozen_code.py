"""Copying the project's code when a sweep is submitted, and making its jobs import the copies."""

import filecmp
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config import PACKAGE
from framework.core.errors import require
from framework.core.files import new_directory
from framework.core.git import git, submitted_git_state
from framework.core.secrets import is_secret_file
from framework.rundir.directory import RunDir, SweepDir

_LARGEST_FILE = 2**20  # bytes
_MOST_FILES = 20_000
_SKIPPED_FOLDERS = ("outputs", "node_modules", "site-packages", "build", "__pycache__")


def copy_code(root: Path, copies: Path) -> None:
    """Fill the folder `copies` with the Python files under `root`."""
    with new_directory(copies) as draft:
        for count, path in enumerate(_source_files(root)):
            require(
                count < _MOST_FILES, f"{root} has over {_MOST_FILES:,} Python files. Sweep from the project's folder."
            )
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, draft / path)


def edited_files(root: Path, copies: Path) -> list[str]:
    """List the files that have been changed or deleted since they were copied."""
    paths = [str(copy.relative_to(copies)) for copy in copies.rglob("*.py")]
    _, changed, deleted = filecmp.cmpfiles(root, copies, paths, shallow=False)
    return sorted(changed + deleted)


def _source_files(root: Path) -> Iterator[Path]:
    """Find the project's Python files, without those that git ignores or whose names suggest a secret."""
    listed = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") or ""
    ignored = {root / name for name in listed.split("\0") if name}
    for folder, subfolders, files in os.walk(root):
        here = Path(folder)
        subfolders[:] = [name for name in subfolders if here / name not in ignored and _may_hold_code(here / name)]
        for path in (here / name for name in files if name.endswith(".py") and not is_secret_file(name)):
            if path not in ignored and path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                yield path.relative_to(root)


def _may_hold_code(folder: Path) -> bool:
    """Whether the folder could be imported, and is neither the framework, a virtual environment nor a run's output."""
    if not folder.name.isidentifier() or folder.name in _SKIPPED_FOLDERS or is_secret_file(folder.name):
        return False
    signs = (folder / "pyvenv.cfg", folder / "conda-meta", SweepDir(folder).sweep_file, RunDir(folder).environment)
    return folder.resolve() != PACKAGE and not any(sign.exists() for sign in signs)


class _CopyLoader(SourceFileLoader):
    """Loads a module from its copy, but gives it the original's `__file__`, so that it finds the data beside that."""

    def __init__(self, name: str, copy: Path, original: Path):
        super().__init__(name, str(copy))
        self._original = original

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(self._original)
        super().exec_module(module)

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        """Leave no bytecode among the copies."""


@dataclass
class FrozenCode:
    """An import finder that reads the modules under `root` from the folder `copies`."""

    root: Path
    copies: Path
    git: dict[str, Any] | None  # the repository's state when the copies were made

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module's copy, as `importlib` asks of the entries of `sys.meta_path`."""
        for entry in path or sys.path:
            folder = Path(entry).absolute()
            if folder.is_relative_to(self.root) and (spec := self._find_copy(name, folder)):
                return spec
            found = PathFinder.find_spec(name, [str(folder)])
            if found and found.loader:
                return None  # A module that has no copy comes earlier on the path.
        return None

    def _find_copy(self, name: str, folder: Path) -> ModuleSpec | None:
        leaf = name.rpartition(".")[2]
        for original in (folder / leaf / "__init__.py", folder / f"{leaf}.py"):
            copy = self.copies / original.relative_to(self.root)
            if copy.is_file():
                spec = ModuleSpec(name, _CopyLoader(name, copy, original), origin=str(original))
                if original.name == "__init__.py":
                    spec.submodule_search_locations = [str(original.parent)]
                return spec
        return None


def in_use() -> FrozenCode | None:
    """The frozen code that this process imports, to be handed to the processes that it starts."""
    return next((finder for finder in sys.meta_path if isinstance(finder, FrozenCode)), None)


def use(code: FrozenCode | None) -> None:
    """Import from the copies for the rest of this process's life, and have its runs record their git state."""
    if code and not in_use():
        submitted_git_state[code.root] = code.git
        sys.meta_path.insert(sys.meta_path.index(PathFinder), code)
