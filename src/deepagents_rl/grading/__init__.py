"""From a patch to a `Verdict`, on this machine or through the home grader."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepagents_rl.config.grader import GraderConfig
    from deepagents_rl.grading.graders.base import Grader
    from deepagents_rl.grading.graders.local import LocalGrader
    from deepagents_rl.sandbox import Sandbox


@contextmanager
def open_grader(config: GraderConfig, sandbox: Sandbox, token: str | None) -> Iterator[Grader]:
    """With no `config.url`, one that runs the tests here. Otherwise `config.send` says what the home grader gets."""
    if not config.url:
        with _local(config, sandbox) as here:
            yield here
        return
    from deepagents_rl.grading.graders.remote import RemoteGrader
    from deepagents_rl.grading.graders.split import SplitGrader

    with RemoteGrader(config, token) as home:
        if config.send == "all":
            yield home
        else:
            with _local(config, sandbox) as here:
                yield SplitGrader(here, home)


@contextmanager
def _local(config: GraderConfig, sandbox: Sandbox) -> Iterator[LocalGrader]:
    from deepagents_rl.grading.graders.local import LocalGrader
    from deepagents_rl.grading.patch_grader import open_patch_grader

    with open_patch_grader(config, sandbox) as patch_grader:
        yield LocalGrader(patch_grader, config.workers)
