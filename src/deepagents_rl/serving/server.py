"""Getting the tasks ready, and running the server until it is told to stop."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def listen(host: str, port: int) -> Iterator[socket.socket]:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from error
    with listener:
        yield listener


def made_ready(arena: EnvSetup) -> EnvSetup:
    """The arena with the tasks that can be graded, fetched and built, so that no reset waits for a download."""
    tasks = gradable(arena.env, arena.grader, arena.tasks, "--tasks")
    split, *others = set(map(split_of, tasks))
    if split != "train" and not others and any(split_of(task) != split for task in arena.tasks):
        # As the only split left, it would go to resets that name none.
        raise InputError(f"--tasks: only the split {split} can be graded. To serve it, give --tasks PATH:{split}.")
    log.info("Preparing %d tasks.", len(tasks))
    prepare(arena.env, tasks)
    return arena._replace(tasks=tasks)
