import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.sandbox import Sandbox


@pytest.fixture
def open_with():
    return lambda **settings: open_patch_grader(GraderConfig(**settings), Sandbox(SandboxConfig()))


@pytest.fixture
def grader(engine, open_with):
    with open_with() as grader:
        yield grader
