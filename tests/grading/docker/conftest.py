import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.runner import open_runner
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import python_env
from tests.standins.docker_engine import DockerEngine
from tests.tasks.factory import make_task


@pytest.fixture(scope="session")
def python_with_pytest(tmp_path_factory):
    return python_env(make_task(tmp_path_factory.mktemp("env"))).bin


@pytest.fixture
def engine(tmp_path, monkeypatch, python_with_pytest):
    with DockerEngine(tmp_path, python_with_pytest) as engine:
        monkeypatch.setenv("DOCKER_HOST", engine.host)
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.setenv("DARL_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("DOCKER_TLS_VERIFY", raising=False)
        yield engine


@pytest.fixture
def open_with():
    return lambda **settings: open_runner(GraderConfig(**settings), Sandbox(SandboxConfig()))


@pytest.fixture
def runner(engine, open_with):
    with open_with() as runner:
        yield runner
