import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.patch_grader import open_runner
from deepagents_rl.sandbox import Sandbox


@pytest.fixture(scope="package")
def runner():
    sandbox = Sandbox(SandboxConfig())
    if not sandbox.can_execute:
        pytest.skip(sandbox.explanation)
    with open_runner(GraderConfig(), sandbox) as runner:
        yield runner
