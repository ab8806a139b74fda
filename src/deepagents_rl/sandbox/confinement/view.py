"""Which of the host's files a command may read. Whatever is not listed here does not exist for it."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from deepagents_rl.cache import cache_dir
from deepagents_rl.sandbox.confinement.copies import copies_of
from deepagents_rl.tasks import PythonEnv

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SYSTEM_FILES = (
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/mime.types",
    "/etc/os-release",
    "/etc/ssl/certs",
    "/etc/fonts",
)
_INTERPRETER_FOLDERS = ("bin", "lib", "lib64", "include", "Python", "Resources")
"""A prefix such as ~/.local or a conda folder holds much else."""
_PACKAGE_FOLDERS = ("lib*/python*/site-packages", "lib*/python*/dist-packages", "share/python-wheels", "src", "etc")


@dataclass(frozen=True)
class View:
    """The host's files that one task's commands may read. Each tier enforces it in its own way."""

    system: tuple[Path, ...]
    python: tuple[Path, ...]
    """The task's environment, its interpreter, and the interpreter that the supervisor needs."""
    hidden: tuple[Path, ...]
    """Places under those that stay out of sight."""
    path: tuple[Path, ...]
    """The front of $PATH."""
    aliases: tuple[tuple[str, Path], ...]
    """Names that stand for the host's paths in output, so that it is the same on every machine."""

    @property
    def readable(self) -> tuple[Path, ...]:
        return self.system + self.python

    def pieces(self, place: Path) -> Iterator[Path]:
        """Files and whole folders that make up `place` without what is hidden, for tiers that can only allow."""
        if place in self.hidden:
            return
        if not any(hidden.is_relative_to(place) for hidden in self.hidden):
            yield place
        elif os.access(place, os.R_OK | os.X_OK):
            for child in sorted(place.iterdir()):
                if not child.is_symlink():
                    yield from self.pieces(child)


def own_interpreter() -> Path:
    """The Python under our virtual environment, if we are in one."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def make_view(env: PythonEnv | None, protected: tuple[Path, ...], source: Path | None = None) -> View:
    """What a command may read in an environment. No other copy of the project in `source` is among it."""
    return _view(env, protected, source, cache_dir())


@lru_cache(maxsize=256)
def _view(env: PythonEnv | None, protected: tuple[Path, ...], source: Path | None, cache: Path) -> View:
    own = Path(sys.base_prefix).resolve()
    venv, readable = (env.root, env.readable) if env else (None, ())
    bases = [path for path in readable if path != venv and (venv is None or path != venv.resolve())]
    prefixes = list(dict.fromkeys([*bases, *(base.resolve() for base in bases), own]))
    system = [Path(name) for name in (*SYSTEM_FOLDERS, *_SYSTEM_FILES) if os.path.exists(name)]
    python = [prefix / name for prefix in prefixes for name in _INTERPRETER_FOLDERS if (prefix / name).exists()]
    python = [place for place in python if not any(place.is_relative_to(name) for name in SYSTEM_FOLDERS)]
    aliases = [("/python", base) for base in (bases or [own])[:1] if not base.is_relative_to("/usr")]
    if venv:
        python.append(venv)
        aliases.append(("/venv", venv))

    hidden = [Path(__file__).parents[2], cache, Path.cwd(), Path.home(), *protected]
    if sys.prefix != sys.base_prefix:
        hidden.append(Path(sys.prefix))
    for prefix in (*prefixes, Path("/usr"), Path("/usr/local")):
        hidden += [place for pattern in _PACKAGE_FOLDERS for place in prefix.glob(pattern)]
    shown = [place.resolve() for place in (*system, *python)]
    needed = [*shown, *prefixes, own_interpreter()]
    beneath = {
        place
        for place in map(Path.resolve, hidden)
        if any(place.is_relative_to(top) for top in shown)
        and place.exists()
        and (place == cache.resolve() or not any(path.is_relative_to(place) for path in needed))
    }
    if source:
        tops = {place for place in shown if set(shown).isdisjoint(place.parents)}
        beneath.update(copies_of(source, tops, frozenset(beneath)))
    outermost = sorted(place for place in beneath if beneath.isdisjoint(place.parents))
    front = env.bin if env else own_interpreter().parent
    return View(tuple(system), tuple(python), tuple(outermost), (front,), tuple(aliases))
