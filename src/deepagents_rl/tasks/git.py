"""Running git so that the user's own settings cannot change the result."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from deepagents_rl.errors import Fault


def git(
    *arguments: str | Path,
    cwd: Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    check: bool = True,
    timeout_s: float = 600,
) -> subprocess.CompletedProcess[bytes]:
    """Run git in `cwd`, which is never taken for part of a repository above it."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_SSL")}
    fixed = {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_CEILING_DIRECTORIES": str(cwd.resolve().parent),
        "LC_ALL": "C",
    }
    try:
        result = subprocess.run(
            ["git", *arguments],
            cwd=cwd,
            input=stdin,
            env=inherited | fixed | dict(env or {}),
            capture_output=True,
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Fault(f"git could not run in {cwd}: {error}. Check that git is installed.") from error
    if check and result.returncode:
        command = " ".join(map(str, arguments))
        raise Fault(f"git {command} failed in {cwd}: {result.stderr.decode(errors='replace').strip()}")
    return result
