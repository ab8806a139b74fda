"""Serving a report on loopback, rebuilt whenever its runs change."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from deepagents_rl.errors import DarlError
from deepagents_rl.report.page import render
from deepagents_rl.runs.layout import RunLayout

log = logging.getLogger(__name__)

POLL_S = 2.0
FETCH_EVERY_S = 60.0
STUCK_AFTER_S = 300.0


class LiveReport:
    """The newest page that could be built. `fetch` brings any remote runs' files into their folders."""

    def __init__(self, folders: Sequence[Path], fetch: Callable[[], None]) -> None:
        self._folders, self._fetch = folders, fetch
        self._fetched_at = self._refreshed_at = time.time()  # a monotonic clock stands still while a laptop sleeps
        self._fetch_error: str | None = None
        self._build_error: str | None = None
        version = self._version()
        self.current = (version, render(folders, version).encode())
        """The version and its page, replaced together."""

    def refresh(self) -> None:
        """An outage or an unreadable file leaves the last page up, and is tried again."""
        if time.time() - self._fetched_at >= FETCH_EVERY_S:
            self._fetched_at = time.time()
            self._fetch_error = _attempt(self._fetch, self._fetch_error)
        self._build_error = _attempt(self._build, self._build_error)
        self._refreshed_at = time.time()

    def status(self) -> dict[str, str | bool | None]:
        """What an open page asks for: the newest version, whether the files are ahead of it, and any trouble."""
        version, problem = self.current[0], self._fetch_error or self._build_error
        if not problem and time.time() - self._refreshed_at > STUCK_AFTER_S:
            problem = "The run has not been read for several minutes."
        return {"version": version, "behind": not problem and version != self._version(), "problem": problem}

    def follow(self) -> None:
        """Refresh until interrupted. A large run rests longer, since training may share the machine."""
        while True:
            started = time.process_time()
            self.refresh()
            time.sleep(max(POLL_S, 4 * (time.process_time() - started)))

    def _build(self) -> None:
        if (version := self._version()) != self.current[0]:
            self.current = (version, render(self._folders, version).encode())

    def _version(self) -> str:
        stamps = []
        for layout in map(RunLayout, self._folders):
            for path in (layout.manifest, layout.config, layout.events, layout.episodes):
                with suppress(OSError):
                    stat = path.stat()
                    stamps.append((path.name, stat.st_size, stat.st_mtime_ns))
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]


def _attempt(action: Callable[[], None], last_error: str | None) -> str | None:
    """Gives the action's error, if it has one. An error that lasts is logged once."""
    try:
        action()
    except (DarlError, OSError) as error:
        if str(error) != last_error:
            log.warning("The report is not up to date: %s", error)
        return str(error)
    return None


@contextmanager
def serving(report: LiveReport, port: int = 0) -> Iterator[str]:
    """Gives the page's address. Nothing else in the run folder is served."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            routes = {
                "/": ("text/html", report.current[1]),
                "/status": ("application/json", json.dumps(report.status()).encode()),
            }
            # A web page can point a name of its own at 127.0.0.1, and would then be allowed to read the answer.
            if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
                self.send_error(HTTPStatus.FORBIDDEN, "Open this page at 127.0.0.1 or localhost")
            elif route := routes.get(self.path.partition("?")[0]):
                self._send(*route)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def _send(self, kind: str, body: bytes) -> None:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            with suppress(ConnectionError):  # the tab was closed
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            log.debug(format, *arguments)

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise DarlError(f"Port {port} cannot be used ({error.strerror}). Choose another --port, or none.") from error
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="report", daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
