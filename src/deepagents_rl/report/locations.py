"""Where the runs of a report are: in a folder, or on the Hub as `hf:owner/name[:run]`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from deepagents_rl.errors import InputError

_HUB_RUN = re.compile(r"hf:(?P<repo>\w[\w.-]*/\w[\w.-]*)/?(?::(?P<run>\w[\w.-]*))?")


@dataclass
class Location:
    folder: Path
    repo_id: str | None = None
    """If set, `folder` is a temporary copy, named after the run."""
    _heads: dict[str, str] | None = None

    def fetch(self, token: str | None) -> None:
        if self.repo_id:
            from deepagents_rl.hub.repo import HubRepo
            from deepagents_rl.hub.store import fetch_run

            # A run's episodes can be hundreds of megabytes, so they come again only after a push.
            if (heads := HubRepo(self.repo_id, token).heads()) != self._heads:
                fetch_run(self.repo_id, self.folder.name, token, self.folder)
                self._heads = heads


@contextmanager
def locate_runs(specs: Sequence[str], default_run: str) -> Iterator[list[Location]]:
    """Nothing is fetched yet. Copies of Hub runs last as long as the context."""
    with TemporaryDirectory(prefix="darl-report-") as copies:
        yield [_locate(spec, default_run, Path(copies)) for spec in specs]


def _locate(spec: str, default_run: str, copies: Path) -> Location:
    if not spec.startswith("hf:"):
        return Location(Path(spec).expanduser())
    if not (found := _HUB_RUN.fullmatch(spec.strip())):
        raise InputError(f"{spec}: a run on the Hub is written hf:owner/name, or hf:owner/name:run.")
    return Location(copies / found["repo"] / (found["run"] or default_run), found["repo"])
