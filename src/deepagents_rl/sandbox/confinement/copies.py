"""Finding other copies of a project among the files that a command could read. Such a copy may hold the fix.

pip's wheel, which comes with every Python, holds idna, requests and urllib3. Cloud tools under /usr hold dozens more.
"""

import os
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_IMPORT_ROOTS = ("", "src", "lib")
_ARCHIVES = (".whl", ".egg", ".pyz", ".zip")
_NOT_THE_PROJECT = frozenset({"setup", "conftest", "tests", "docs", *sys.stdlib_module_names})
_LEAST_SHARED_LINES = 3

Module = Path | zipfile.Path
"""A package's folder or a single file, on disk or in an archive."""


def copies_of(source: Path, places: Iterable[Path], hidden: frozenset[Path]) -> list[Path]:
    """The folders, files and archives under `places` that hold one of the source's top-level modules."""
    ours = list(_top_level(source))
    found = []
    for place in places:
        index = _modules_under(place, frozenset(path for path in hidden if path.is_relative_to(place)))
        for module in ours:
            for path, member in index.get(module.name, ()):
                with suppress(OSError, zipfile.BadZipFile):  # what we cannot read, a command cannot
                    if _is_copy(module, zipfile.Path(path, member) if member else Path(path)):
                        found += [Path(path), *Path(path).parent.glob(f"__pycache__/{Path(path).stem}.*")]
    return found


def _top_level(source: Path) -> Iterator[Path]:
    for root in _IMPORT_ROOTS:
        packages = (file.parent for file in (source / root).glob("*/__init__.py"))
        yield from (path for path in (*packages, *(source / root).glob("*.py")) if path.stem not in _NOT_THE_PROJECT)


@lru_cache(maxsize=256)
def _modules_under(place: Path, hidden: frozenset[Path]) -> dict[str, list[tuple[str, str]]]:
    """Each package and Python file by its name: its path, or its archive's path and its name in that."""
    index = defaultdict(list)
    skipped = set(map(str, hidden))
    for folder, folders, files in os.walk(place):
        folders[:] = [name for name in folders if name != "__pycache__" and f"{folder}/{name}" not in skipped]
        for file in files:
            if file.endswith(".py"):
                module = folder if file == "__init__.py" else f"{folder}/{file}"
                index[module.rpartition("/")[2]].append((module, ""))
            elif file.endswith(_ARCHIVES):
                with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(f"{folder}/{file}") as archive:
                    for member in (
                        name.removesuffix("__init__.py") for name in archive.namelist() if name.endswith(".py")
                    ):
                        index[member.rstrip("/").rpartition("/")[2]].append((f"{folder}/{file}", member))
    return index


def _is_copy(ours: Path, theirs: Module) -> bool:
    """Whether they share a third of one file's lines, as another version does and a namesake does not."""
    pairs = [(file, theirs / file.name) for file in ours.glob("*.py")] if ours.is_dir() else [(ours, theirs)]
    for own, other in pairs:
        if own.is_file() and other.exists() and other.is_file():
            lines = _telling_lines(own)
            if len(lines & _telling_lines(other)) >= max(_LEAST_SHARED_LINES, len(lines) / 3):
                return True
    return False


def _telling_lines(file: Module) -> set[bytes]:
    lines = (line.strip() for line in file.read_bytes().splitlines())
    return {line for line in lines if len(line) >= 12 and not line.startswith((b"#", b"import ", b"from "))}
