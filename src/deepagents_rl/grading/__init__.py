"""From a patch to a `Verdict`, on this machine or through the home grader."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deepagents_rl.config.grader import GraderConfig
    from deepagents_rl.grading.graders.base import Grader
    from deepagents_rl.sandbox import Sandbox


@contextmanager
def open_grader(config: GraderConfig, sandbox: Sandbox, token: str | None) -> Iterator[Grader]:
    """The home grader's client if `config.url` is set, else a grader that runs the tests here."""
    if config.url:
        from deepagents_rl.grading.graders.remote import RemoteGrader

        with RemoteGrader(config, token) as remote:
            yield remote
    else:
        from deepagents_rl.grading.graders.local import LocalGrader
        from deepagents_rl.grading.patch_grader import open_patch_grader

        with open_patch_grader(config, sandbox) as patch_grader:
            yield LocalGrader(patch_grader, config.workers)
