"""The code of a sweep, frozen at submission."""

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

from framework.core.errors import require
from framework.core.files import new_directory
from framework.core.git import git, submitted_git_state
from framework.core.paths import PACKAGE
from framework.core.secrets import is_secret_file

_LARGEST_FILE = 2**20
_MOST_FILES = 20_000
_SKIPPED = ("outputs", "node_modules", "site-packages", "build", "__pycache__")
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "sweep.json", "environment.json")  # a folder with one of these


def _is_code(folder: Path) -> bool:
    hidden = folder.name.startswith(".") or folder.name in _SKIPPED or is_secret_file(folder.name)
    return not (hidden or folder.resolve() == PACKAGE or any((folder / name).exists() for name in _NOT_CODE))


def source_files(root: Path) -> Iterator[Path]:
    """The project's Python files, without those that git ignores or whose names suggest a secret."""
    listed = git(root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory") or ""
    ignored = {root / name for name in listed.split("\0") if name}
    for folder, folders, files in os.walk(root):
        here = Path(folder)
        # Only a folder whose name could be imported can hold the experiment's code.
        folders[:] = [
            name for name in folders if name.isidentifier() and here / name not in ignored and _is_code(here / name)
        ]
        for path in (here / name for name in files if name.endswith(".py") and not is_secret_file(name)):
            if path not in ignored and path.is_file() and path.stat().st_size <= _LARGEST_FILE:
                yield path.relative_to(root)


def take(root: Path, folder: Path) -> None:
    with new_directory(folder) as draft:
        for count, path in enumerate(source_files(root)):
            require(
                count < _MOST_FILES, f"{root} has over {_MOST_FILES:,} Python files. Sweep from the project's folder."
            )
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(root / path, draft / path)


def edited_since(root: Path, folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*.py"))
    return sorted(
        str(p) for p in paths if not ((root / p).is_file() and filecmp.cmp(root / p, folder / p, shallow=False))
    )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, original: str):
        super().__init__(name, path)
        self.original = original

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self.original  # so that code still finds the data that lies beside it
        super().exec_module(module)

    def set_data(self, *args: Any, **kwargs: Any) -> None:
        """No bytecode is left in the snapshot."""


@dataclass
class Frozen:
    """An import finder that reads modules under `root` from their copies in `folder`."""

    root: Path
    folder: Path
    git: dict[str, Any] | None  # the state that the copies were taken in

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        leaf = name.rpartition(".")[2]
        for place in (Path(each).absolute() for each in path or sys.path):
            copies = self.folder / place.relative_to(self.root) if place.is_relative_to(self.root) else None
            for file in (Path(leaf, "__init__.py"), Path(f"{leaf}.py")) if copies else ():
                if copies and (copies / file).is_file():
                    spec = ModuleSpec(
                        name, _Loader(name, str(copies / file), str(place / file)), origin=str(place / file)
                    )
                    spec.submodule_search_locations = [str(place / leaf)] if file.name == "__init__.py" else None
                    return spec
            found = PathFinder.find_spec(name, [str(place)])
            if found and found.loader:
                return None  # it comes from somewhere earlier on the path
        return None


def in_use() -> Frozen | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Frozen)), None)


def use(code: Frozen | None) -> None:
    if code and not in_use():
        submitted_git_state[code.root] = code.git
        sys.meta_path.insert(sys.meta_path.index(PathFinder), code)
