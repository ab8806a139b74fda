"""Workspaces, and their confined commands."""

from deepagents_rl.sandbox.host.diffing import OVERSIZE_PATCH
from deepagents_rl.sandbox.sandbox import Sandbox, protected_files
from deepagents_rl.sandbox.shell import CommandResult
from deepagents_rl.sandbox.workspace import Workspace

__all__ = [
    "OVERSIZE_PATCH",
    "CommandResult",
    "Sandbox",
    "Workspace",
    "protected_files",
]
