"""The virtual environment that a task's tests run in, built once with uv."""

import json
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from packaging.version import Version
from uv import find_uv_bin

from deepagents_rl.cache import build_once, cache_dir, digest, locked
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import fields
from deepagents_rl.tasks.index import Indexes, pip_indexes, uv_indexes
from deepagents_rl.tasks.metadata import project_name
from deepagents_rl.tasks.sources import source_tree

log = logging.getLogger(__name__)

_BUILD_TIMEOUT_S = 3600
_UNWANTED_VARIABLE = re.compile(
    r"VIRTUAL_ENV|PYTHON\w+|(?!UV_)\w*(?:TOKEN|SECRET|PASSWORD|_KEY)\w*"
    # Those that are about the user's own project. Notebook images set several of them.
    r"|UV_(?:SYSTEM_PYTHON|PYTHON|(?:BUILD_)?CONSTRAINT|OVERRIDE|EXCLUDE|REQUIRE_HASHES|VENV_SEED|COMPILE_BYTECODE)"
)
_PREFIXES_FILE = "base-prefixes.json"
_PRINT_PREFIXES = "import json, sys; print(json.dumps([sys.base_prefix, sys.base_exec_prefix]))"
# The Pythons that uv downloads come without bytecode, and the sandbox can write none, so every test run would
# compile what it imports. zipapp is rarely imported, and its turn comes near the end.
_COMPILE_STANDARD_LIBRARY = """
import compileall, importlib.util, os, re
home = os.path.dirname(os.__file__)
if os.access(home, os.W_OK) and not os.path.exists(importlib.util.find_spec("zipapp").cached):
    unused = re.compile(re.escape(home) + "/(test|idlelib|lib2to3|tkinter|turtledemo|(site|dist)-packages)/")
    compileall.compile_dir(home, rx=unused, quiet=2)
"""


@dataclass(frozen=True)
class PythonEnv:
    root: Path
    readable: tuple[Path, ...]
    """The environment and its base interpreter: what a sandbox must expose, read-only."""

    @property
    def bin(self) -> Path:
        return self.root / "bin"


_ready: dict[tuple[object, ...], PythonEnv] = {}
_name_of = cache(project_name)


def python_env(task: Task) -> PythonEnv | None:
    """The cached environment with the task's `requirements`, or None if it has no `test_cmd`.

    The project itself is never installed, even where a requirement depends on it: that copy would hold the fix.
    """
    if not task.test_cmd:
        return None
    key = (cache_dir(), task.python, task.requirements, task.sdist, task.repo, task.base_commit)
    if key not in _ready or not _ready[key].root.is_dir():
        _ready[key] = _open(task)
    return _ready[key]


def _open(task: Task) -> PythonEnv:
    try:
        version = fields.python_version(task.python) if task.python else None
        requirements = sorted(set(map(fields.requirement, task.requirements)))
        project = fields.release(task.sdist)[0] if task.sdist else None
    except ValueError as error:
        raise InputError(f"Task {task.instance_id}: {error}") from error
    if task.repo and not project:
        project = _name_of(source_tree(task))
    own = platform.python_version()
    python = os.path.realpath(sys.executable) if not version or f"{own}.".startswith(f"{version}.") else version
    root = cache_dir() / "environments-v1" / digest(python, platform.machine(), requirements, project)
    with locked(root):
        if root.is_dir() and not (root / "bin" / "python").exists():  # its base interpreter was removed
            shutil.rmtree(root)
    build_once(root, lambda draft: _build(draft, python, requirements, project, task.instance_id))
    prefixes = [Path(prefix) for prefix in json.loads((root / _PREFIXES_FILE).read_text())]
    linked = root.joinpath("bin", os.readlink(root / "bin" / "python")).parent.parent
    # uv links to its own interpreters through a folder that is itself a link, so both names are needed.
    prefixes += [linked] if linked.resolve() == prefixes[0].resolve() else []
    return PythonEnv(root, tuple(dict.fromkeys([root, *prefixes, *(prefix.resolve() for prefix in prefixes)])))


def _build(draft: Path, python: str, requirements: list[str], project: str | None, instance_id: str) -> None:
    log.info("Building a test environment with %s", ", ".join(requirements) or "no packages")
    uv, interpreter = find_uv_bin(), draft / "bin" / "python"
    variables, flags = _uv_settings()

    def run(goal: str, advice: str, *command: str | Path) -> str:
        try:
            result = subprocess.run(
                command,
                cwd=draft.parent,
                env=variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_BUILD_TIMEOUT_S,
                umask=0o022,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Fault(f"Task {instance_id}: could not {goal} ({error}). {advice}") from error
        if result.returncode:
            cause = fields.without_password(result.stderr.strip())[-1500:]
            raise Fault(f"Task {instance_id}: could not {goal}. {advice} uv said:\n{cause}")
        return result.stdout

    advice = "Install that version, let uv reach GitHub to download it, or change the task's python."
    found = _from_pyenv(python) or python
    run(f"get Python {python}", advice, uv, "venv", "-q", "--no-project", "--relocatable", "--python", found, draft)
    (draft / _PREFIXES_FILE).write_text(run(f"run Python {python}", advice, interpreter, "-Ic", _PRINT_PREFIXES))
    run(f"run Python {python}", advice, interpreter, "-Ic", _COMPILE_STANDARD_LIBRARY)
    if not requirements:
        return
    excludes = draft / "excludes.txt"
    excludes.write_text(project or "")
    flags += ["--excludes", excludes.as_uri()] if project else []
    # uv cannot compile for Python 3.6.
    flags.append("--no-compile-bytecode" if (draft / "lib" / "python3.6").is_dir() else "--compile-bytecode")
    install = ["pip", "install", "-q", "--python", str(interpreter), "--link-mode=copy", *flags, "--", *requirements]
    run("install its requirements", "Check them, the network and your index settings.", uv, *install)
    excludes.unlink()


def _from_pyenv(version: str) -> Path | None:
    """The latest plain release, not one like 3.13.0t. uv sees only the pyenv versions that are switched on."""
    versions = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"), "versions")
    wanted = re.compile(rf"{re.escape(version)}(\.\d+)*")
    found = [path for path in versions.glob("*/bin/python") if wanted.fullmatch(path.parts[-3])]
    return max(found, key=lambda path: Version(path.parts[-3]), default=None)


def _uv_settings() -> tuple[dict[str, str], list[str]]:
    """uv's environment and flags. It reads its own settings but not pip's; addresses may hold passwords."""
    # A requirement with no wheel runs its build script, which has no business with our tokens.
    variables = {k: v for k, v in os.environ.items() if not _UNWANTED_VARIABLE.fullmatch(k)} | {"NO_COLOR": "1"}
    if uv_indexes() != Indexes():
        return variables, []
    pip = pip_indexes()
    translated = {
        "UV_DEFAULT_INDEX": pip.default,
        "UV_INDEX": " ".join(pip.extra),
        "UV_FIND_LINKS": ",".join(pip.find_links),
        "UV_INDEX_STRATEGY": "unsafe-best-match" if pip.extra else None,  # what pip does
        "SSL_CERT_FILE": pip.cert,
    }
    return {k: v for k, v in translated.items() if v} | variables, ["--no-index"] * pip.no_index
