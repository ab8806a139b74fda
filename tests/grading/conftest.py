import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.graders import connection, remote
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.sandbox import Sandbox


@pytest.fixture(scope="package")
def grader():
    sandbox = Sandbox(SandboxConfig())
    if not sandbox.can_execute:
        pytest.skip(sandbox.explanation)
    with open_patch_grader(GraderConfig(), sandbox) as grader:
        yield grader


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_AFTER_S", 0.05)
    monkeypatch.setattr(connection, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(connection, "LONGEST_PAUSE_S", 0.5)
