"""Our own files that a kernel needs, from a checkout or from an installed wheel."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

from deepagents_rl.errors import DarlError
from deepagents_rl.textfiles import read_text

PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = PACKAGE.parents[1]
_WHEEL_DATA = PACKAGE / "publishing" / "data"
_SUFFIXES = (".py", ".typed", ".toml", ".jsonl", ".jinja", ".js", ".css", ".md", ".txt")


def package_files() -> dict[str, bytes]:
    """The package by allow-list: its own kinds of file, none hidden and none reached through a link."""
    return {f"{PACKAGE.name}/{name}": content for name, content in source_files(PACKAGE).items()}


def source_files(folder: Path) -> dict[str, bytes]:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.suffix in _SUFFIXES
        and path.is_file()
        and path.resolve() == folder.resolve() / path.relative_to(folder)
        and not path.is_relative_to(_WHEEL_DATA)
        and not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
    }


def kernel_template() -> str:
    return _read("kaggle/train_grpo.py")


def lock() -> str:
    return _read("requirements.lock")


def train_requirements() -> list[str]:
    """What `pip install ".[train]"` asks for."""
    if not _WHEEL_DATA.is_dir():
        project = tomllib.loads(_read("pyproject.toml"))["project"]
        return [*project["dependencies"], *project["optional-dependencies"]["train"]]
    wanted = (
        re.sub(r"""(; | and )extra == ['"]train['"]""", "", line) for line in metadata.requires("deepagents-rl") or ()
    )
    return [line for line in wanted if "extra ==" not in line]


def _read(name: str) -> str:
    path = _WHEEL_DATA / Path(name).name if _WHEEL_DATA.is_dir() else _CHECKOUT / name
    if not path.is_file():
        raise DarlError(f"{path} is missing. Restore it with git, or install deepagents-rl again.")
    return read_text(path)
