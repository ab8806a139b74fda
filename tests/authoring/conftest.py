import pytest

from deepagents_rl.config import Config
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.sandbox import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(Config().sandbox)
    if not sandbox.can_execute:
        pytest.skip(sandbox.explanation)
    return sandbox


@pytest.fixture(scope="module")
def grader(sandbox):
    with open_patch_grader(Config().grader, sandbox) as grader:
        yield grader
