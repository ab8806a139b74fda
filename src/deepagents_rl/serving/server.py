"""Getting the tasks ready, and running the server until it is told to stop."""

import logging
import socket
from types import FrameType

import uvicorn

from deepagents_rl.agent.task_sets import gradable, prepare
from deepagents_rl.envs.setup import EnvSetup
from deepagents_rl.errors import InputError
from deepagents_rl.serving.app import create_app
from deepagents_rl.serving.episodes import Episodes, split_of
from deepagents_rl.serving.protocol import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)


class Server(uvicorn.Server):
    """The web server of `darl serve`."""

    def __init__(self, episodes: Episodes, token: str) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(episodes, token),
                log_level="warning",
                ws_max_size=MAX_MESSAGE_BYTES,
                ws_ping_timeout=None,  # a trainer may not answer while it computes; idle episodes end by themselves
                timeout_graceful_shutdown=10,
            )
        )
        self.episodes = episodes

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again, which would skip the clean-up of workspaces."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.episodes.stop()  # first, or open requests would wait for their commands
        await super().shutdown(sockets)


def made_ready(setup: EnvSetup) -> EnvSetup:
    """The set-up with the tasks that can be graded, fetched and built, so that no reset waits for a download."""
    tasks = gradable(setup.env, setup.grader, setup.tasks, "--tasks")
    split, *others = set(map(split_of, tasks))
    if split != "train" and not others and any(split_of(task) != split for task in setup.tasks):
        # As the only split left, it would go to resets that name none.
        raise InputError(f"--tasks: only the split {split} can be graded. To serve it, give --tasks PATH:{split}.")
    log.info("Preparing %d tasks.", len(tasks))
    prepare(setup.env, tasks)
    return setup._replace(tasks=tasks)
