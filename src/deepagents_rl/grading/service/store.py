"""The grader's memory, in SQLite: accepted jobs, verdicts, and what prefetching found."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from deepagents_rl.errors import DarlError, Fault, InputError
from deepagents_rl.records import Verdict

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (id TEXT NOT NULL UNIQUE, instance_id TEXT NOT NULL, timeout_s REAL NOT NULL, patch BLOB NOT NULL);
CREATE TABLE verdicts (id TEXT PRIMARY KEY, fingerprint TEXT NOT NULL, verdict TEXT NOT NULL);
CREATE TABLE readiness (task TEXT PRIMARY KEY, ready INTEGER NOT NULL, reason TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StoredJob(NamedTuple):
    """A job that was accepted and has no verdict yet."""

    job_id: str
    instance_id: str
    timeout_s: float
    patch: str


class StoredVerdict(NamedTuple):
    """A cached verdict. It lapses when the fingerprint changes."""

    fingerprint: str
    """`PatchGrader.fingerprint`, when the verdict was reached."""
    verdict: Verdict


class Store:
    """The grader's database. Each method is one transaction, safe from any thread. A failing disk is a `Fault`."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database, self._path = database, path
        self._lock = threading.Lock()

    def add(self, jobs: Sequence[StoredJob]) -> None:
        with self._transaction() as database:
            for job in jobs:
                patch = job.patch.encode(errors="surrogatepass")
                database.execute("DELETE FROM verdicts WHERE id = ?", [job.job_id])
                database.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?)", [*job[:3], patch])

    def unfinished(self) -> list[str]:
        """Oldest first."""
        with self._transaction() as database:
            return [job_id for (job_id,) in database.execute("SELECT id FROM jobs ORDER BY rowid")]

    def job(self, job_id: str) -> StoredJob:
        instance_id, timeout_s, patch = self._row("SELECT instance_id, timeout_s, patch FROM jobs WHERE id = ?", job_id)
        return StoredJob(job_id, instance_id, timeout_s, patch.decode(errors="surrogatepass"))

    def finish(self, job_id: str, result: StoredVerdict | None) -> None:
        """Forget the job and its patch, and keep `result` if there is one."""
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", [job_id])
            if result:
                row = [job_id, result.fingerprint, result.verdict.to_json()]
                database.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", row)

    def verdict(self, job_id: str) -> StoredVerdict | None:
        row = self._row("SELECT fingerprint, verdict FROM verdicts WHERE id = ?", job_id)
        return StoredVerdict(row[0], Verdict.model_validate(json.loads(row[1]))) if row else None

    def readiness(self, task_fingerprint: str) -> tuple[bool, str] | None:
        row = self._row("SELECT ready, reason FROM readiness WHERE task = ?", task_fingerprint)
        return (bool(row[0]), json.loads(row[1])) if row else None

    def set_readiness(self, task_fingerprint: str, ready: bool, reason: str) -> None:
        with self._transaction() as database:
            row = [task_fingerprint, ready, json.dumps(reason)]  # test output may hold undecodable bytes
            database.execute("INSERT OR REPLACE INTO readiness VALUES (?, ?, ?)", row)

    def _row(self, query: str, key: str) -> Any:
        with self._transaction() as database:
            return database.execute(query, [key]).fetchone()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise Fault(f"The grader cannot use {self._path} ({error}). Check that its disk has room.") from error

    def close(self) -> None:
        with self._lock:
            self._database.close()


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """The store in a state folder, which one server at a time may use."""
    path = folder / "grader.sqlite"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{folder}: cannot be the state folder ({error.strerror}). Choose another --state.") from error
    try:
        lock = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise DarlError(f"Another grader is using {folder}. Stop it, or give this one its own --state.") from None
    with lock, closing(Store(_connect(path), path)) as store:
        yield store


def _connect(path: Path) -> sqlite3.Connection:
    try:
        database = sqlite3.connect(path, check_same_thread=False)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            database.close()
            raise DarlError(
                f"{path} was written by a newer deepagents-rl (format {version}). Upgrade, or choose another --state."
            )
        database.execute("PRAGMA journal_mode = WAL")
        if version == 0:
            database.executescript(_SCHEMA)
    except sqlite3.Error as error:
        raise DarlError(
            f"{path} cannot be opened ({error}). Check that its disk has room. If the file is damaged, delete it: "
            "clients send their jobs again."
        ) from error
    return database
