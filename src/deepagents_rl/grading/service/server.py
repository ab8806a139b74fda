"""Starting and stopping the home grader."""

import asyncio
import logging
import socket
import threading
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from secrets import token_urlsafe
from types import FrameType

import uvicorn
from fastapi import FastAPI
from rich.console import Console

from deepagents_rl.cache import cache_dir
from deepagents_rl.config import Config
from deepagents_rl.errors import InputError
from deepagents_rl.grading.graders.ray import grader_on
from deepagents_rl.grading.service.app import create_app
from deepagents_rl.grading.service.catalog import Catalog
from deepagents_rl.grading.service.jobs import JobQueue
from deepagents_rl.grading.service.protocol import clean_token
from deepagents_rl.grading.service.store import open_store
from deepagents_rl.grading.service.terminal import ConsoleHandler, StatusView
from deepagents_rl.grading.service.web import listen
from deepagents_rl.logs import log_to
from deepagents_rl.records import Task
from deepagents_rl.sandbox import Sandbox, protected_files
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.sources.fetching import frozen_sources
from deepagents_rl.textfiles import read_text, write_atomically

logger = logging.getLogger(__name__)

_MAX_CONNECTIONS = 200
"""Under macOS's default limit of 256 open files."""
_SHORT_TOKEN = 16
_REFERENCE_SHARE = 1 / 3
"""Of the time limit. Where a reference fix needs more, honest patches would time out when the machine is busy."""


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `grader/server.py` that are not config keys."""

    specs: tuple[str, ...]
    host: str
    port: int
    state: Path | None
    tunnel: bool
    prefetch: bool
    ray: str | None = None


class HttpServer(uvicorn.Server):
    """The home grader's web server. A signal stops it: that sets `stopping` at once, and is not raised again."""

    def __init__(self, app: FastAPI, stopping: threading.Event) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_config=None,
                log_level=logging.ERROR,
                access_log=False,
                lifespan="off",
                ws="none",
                server_header=False,
                limit_concurrency=_MAX_CONNECTIONS,
                timeout_graceful_shutdown=5,
            )
        )
        self._stopping = stopping

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._stopping.set()
        self.should_exit = True


def run_server(options: ServerOptions, config: Config, secrets: Secrets) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    state = (options.state or cache_dir() / "grader" / f"port-{options.port}").expanduser().absolute()
    tasks = [task for spec in options.specs for task in load_tasks(spec)]
    _check_apart(state, tasks)
    console = Console(stderr=True, highlight=False)
    with ExitStack() as stack:
        stack.enter_context(frozen_sources())  # or an edit here would stop a run that is under way
        store = stack.enter_context(open_store(state))
        given = secrets.get("SWE_GRADER_TOKEN")
        token = clean_token(given) if given else _own_token(state / "token")
        redacting = replace(secrets, values={**secrets.values, "SWE_GRADER_TOKEN": token})
        handler = ConsoleHandler(console)
        log_to(handler, redacting, config.run.log_level, timestamps=True)
        stack.callback(logging.getLogger("deepagents_rl").removeHandler, handler)
        if len(token) < _SHORT_TOKEN:
            logger.warning("SWE_GRADER_TOKEN is short enough to guess. Unset it to have a strong one made.")

        sandbox = Sandbox(config.sandbox, [*protected_files(config, secrets, *options.specs), *state.iterdir()])
        grader = stack.enter_context(grader_on(options.ray, config.grader, sandbox, redacting))
        catalog = Catalog(tasks, grader, store, prefetching=options.prefetch)
        listener = stack.enter_context(listen(options.host, options.port))
        limit_s = config.grader.timeout_s
        queue = stack.enter_context(JobQueue(catalog.tasks, grader, store, workers=grader.workers, timeout_s=limit_s))
        if options.prefetch:
            arguments = (limit_s * _REFERENCE_SHARE, lambda line: logger.info("%s", line), queue.stopping)
            threading.Thread(target=catalog.prepare, args=arguments, name="prefetch", daemon=True).start()

        async def serve() -> None:
            async with AsyncExitStack() as tunnels:
                address = _address(listener)
                url = f"http://{address}"
                if options.tunnel:
                    from deepagents_rl.grading.service.tunnel import ngrok_tunnel

                    url = await tunnels.enter_async_context(ngrok_tunnel(secrets.get("NGROK_AUTHTOKEN") or "", address))
                shown = "SWE_GRADER_TOKEN is the one that you set." if given else f"SWE_GRADER_TOKEN={token}"
                # One write, so that no other thread's output parts the two lines that the user copies.
                print(f"SWE_GRADER_URL={url}\n{shown}\n", end="", flush=True)
                with StatusView(console, catalog, queue, grader.nodes).shown():
                    await HttpServer(create_app(catalog, queue, token), queue.stopping).serve([listener])

        asyncio.run(serve())
        logger.info("Stopped. Unfinished jobs run when the grader next starts with the state in %s.", state)


def _check_apart(state: Path, tasks: list[Task]) -> None:
    """A source folder is copied into workspaces as it is, which would hand the token to the code under test."""
    inside = state.resolve()
    if inside.is_relative_to(cache_dir().resolve()):  # no copy takes the cache along
        return
    for repo in {task.repo for task in tasks if task.repo and not task.base_commit and not task.sdist}:
        if Path(repo).is_absolute() and inside.is_relative_to(Path(repo).resolve()):
            raise InputError(f"{state} is inside the tasks' source folder {repo}. Choose a --state outside it.")


def _own_token(path: Path) -> str:
    """Kept with the state, so that a restart does not lock out a run that is under way."""
    if not path.is_file() or not read_text(path).strip():
        write_atomically(path, token_urlsafe(32) + "\n")
        path.chmod(0o600)
    return clean_token(read_text(path))


def _address(listener: socket.socket) -> str:
    """Where this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
