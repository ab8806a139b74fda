"""Grading in Docker, as SWE-bench and its relatives do. Only `recipes` works without the `grader` extra."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.errors import require_extra

if TYPE_CHECKING:
    from deepagents_rl.grading.executors.docker.backend import DockerExecutor


@contextmanager
def open_docker(config: GraderConfig) -> Iterator[DockerExecutor]:
    """Connect to the engine. On leaving, every container of ours is removed."""
    require_extra("grader", "docker", "swebench")
    from deepagents_rl.sandbox.container.engine import Engine

    with closing(Engine()) as engine:
        from deepagents_rl.grading.executors.docker.backend import DockerExecutor  # swebench takes seconds to import

        yield DockerExecutor(engine, config)
