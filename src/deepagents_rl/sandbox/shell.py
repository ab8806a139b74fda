"""What a workspace needs of the place where its commands run, and what all such places have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from deepagents_rl.records import Record

DEFAULT_MAX_OUTPUT = 2**20
MAX_COMMAND_BYTES = 120_000
"""Linux passes no argument longer than 128 KiB."""
ENVIRONMENT = {
    "USER": "agent",
    "LOGNAME": "agent",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "TERM": "dumb",
    "PAGER": "cat",
    "GIT_CONFIG_NOSYSTEM": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONNOUSERSITE": "1",
    "PYTHONUNBUFFERED": "1",  # keeps stdout and stderr in order, and what was printed before a timeout
    "PYTHONDONTWRITEBYTECODE": "1",  # bytecode hides an edit of the same size made in the same second
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MPLBACKEND": "Agg",
}


class CommandResult(Record):
    """How one of a workspace's commands went."""

    output: str
    """stdout and stderr together. Its last line names the limit, if one stopped the command."""
    exit_code: int
    truncated: bool = False
    seconds: float = 0.0
    limit: str | None = None
    """`time`, `memory`, `processes`, `disk` or `output`."""

    @property
    def timed_out(self) -> bool:
        return self.limit == "time"


class Shell(Protocol):
    """Runs one workspace's commands, one at a time. `HostShell` and `ContainerShell` are the two kinds."""

    def inside(self, path: Path) -> str:
        """The name by which commands know a path of the workspace."""

    def run(self, command: str, timeout_s: float | None, env: Mapping[str, str], max_output: int) -> CommandResult:
        """Run a bash command at the repository's root. When it returns, the host's files show what it changed."""

    def interrupt(self) -> None:
        """From any thread, end the running command, which then raises `Fault`."""


UNUSABLE_COMMAND = CommandResult(output="The command is too long, or holds a null byte.", exit_code=126)


def is_usable(command: bytes) -> bool:
    return b"\0" not in command and len(command) <= MAX_COMMAND_BYTES


def with_limit_named(output: str, limit: str | None, timeout_s: float) -> str:
    if not limit:
        return output
    what = f"timed out after {timeout_s:g} s" if limit == "time" else f"over the limit on {limit}"
    return output + "\n" * (output[-1:] not in ("", "\n")) + f"[stopped: {what}]"


def shorten(text: str, size: int) -> str:
    """The text, or its start and end around a marker, in at most `size` characters."""
    if len(text) <= size:
        return text
    marker = "\n[... cut ...]\n"
    half = max(size - len(marker), 0) // 2
    return (text[:half] + marker + text[len(text) - half :])[:size]
