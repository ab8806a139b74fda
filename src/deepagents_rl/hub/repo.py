"""One Hub repository, with the time-outs, retries and checksums that the client leaves to its caller."""

import errno
import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, XetDownloadError
from huggingface_hub.utils._http import parse_ratelimit_headers

from deepagents_rl.errors import DarlError
from deepagents_rl.hub.client import configure_hub_client
from deepagents_rl.retrying import retry

log = logging.getLogger(__name__)
T = TypeVar("T")

PATIENCE_S = 180.0
# Uploads wrap their cause in RuntimeError. A proxy's error page surfaces as a JSON ValueError, and `{}` as a KeyError.
_CLIENT_ERRORS = (httpx2.HTTPError, OSError, RuntimeError, ValueError, KeyError, XetDownloadError)
_URL_QUERY = re.compile(r"\?[^\s'=]+=[^\s']*")
"""A storage address carries a signature that opens a private file."""
_ADVICE = {
    **dict.fromkeys(
        (401, 403), "Check that HF_TOKEN is valid and may write to this repository, and that your storage is not full."
    ),
    429: "The Hub limits requests over five minutes, and commits over an hour. Try again later.",
}


class HubRefusal(DarlError):
    """The Hub answered, and asking again would get the same answer."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class HubRepo:
    """Every method ends in bounded time, and raises `DarlError` if it could not do its job."""

    def __init__(self, repo_id: str, token: str | None, patience_s: float = PATIENCE_S) -> None:
        configure_hub_client()
        self.repo_id = repo_id
        self._api = HfApi(token=token, endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._patience_s = patience_s
        self._trees: dict[str, dict[str, RepoFile]] = {}

    def open_for_writing(self) -> None:
        """Create the repository, private, unless it exists; and make sure that the token may write to it."""
        self._call("create it", lambda: self._api.create_repo(self.repo_id, private=True, exist_ok=True))
        self._call("write to it", lambda: self._api.auth_check(self.repo_id, write=True))
        if not self._call("read it", lambda: self._api.model_info(self.repo_id)).private:
            log.warning("The Hub repository %s is public: anyone can read its tasks, logs and adapters.", self.repo_id)

    def heads(self) -> dict[str, str]:
        """The commit of each branch and tag, asked afresh. Empty if the repository does not exist."""
        try:
            refs = self._call("list its branches", lambda: self._api.list_repo_refs(self.repo_id))
        except HubRefusal as refusal:
            if refusal.status == 404:
                return {}
            raise
        return {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}

    def history(self, revision: str) -> list[str]:
        """Commits, newest first."""
        commits = self._call("read its history", lambda: self._api.list_repo_commits(self.repo_id, revision=revision))
        return [commit.commit_id for commit in commits]

    @cached_property
    def first_commit(self) -> str:
        """Where our branches start, so that they inherit nothing from `main`."""
        return self.history("main")[-1]

    def files(self, commit: str) -> dict[str, RepoFile]:
        if commit not in self._trees:
            entries = self._call(
                "list its files", lambda: list(self._api.list_repo_tree(self.repo_id, recursive=True, revision=commit))
            )
            self._trees[commit] = {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}
        return self._trees[commit]

    def branch(self, name: str) -> str:
        """The head of a branch, which is created if it is new."""
        if head := self.heads().get(name):
            return head
        start = self.first_commit
        self._call(
            f"create the branch {name}",
            lambda: self._api.create_branch(self.repo_id, branch=name, revision=start, exist_ok=True),
        )
        return start

    def commit(
        self,
        branch: str,
        files: Mapping[str, Path | bytes],
        message: str,
        *,
        replaces: Callable[[str], bool] = lambda path: path != ".gitattributes",
        parent: str | None = None,
    ) -> str:
        """Write `files` and remove the other paths that `replaces` picks, all or nothing.

        With `parent`, the commit is refused with status 412 if the branch has moved on from it.
        """

        def attempt() -> str:
            # Worked out anew each time: an attempt whose reply was lost may have landed.
            stale = [path for path in self.files(self.branch(branch)) if path not in files and replaces(path)]
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(path, content) for path, content in files.items()),
                *(CommitOperationDelete(path, is_folder=False) for path in stale),
            ]
            return self._api.create_commit(
                self.repo_id, operations, commit_message=message, revision=branch, parent_commit=parent
            ).oid

        # Without a parent, a 412 means that the Hub was busy with another commit, such as our last attempt.
        return self._call(f"push to {branch}", attempt, also_passing=None if parent else 412)

    def download(self, commit: str, paths: Iterable[str], folder: Path) -> None:
        """Fetch files of one commit. Each appears in `folder` only once its checksum is right."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as staging:
            for path in paths:
                fetched = self._fetch(commit, path, Path(staging))
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                fetched.replace(folder / path)

    def read(self, commit: str, path: str) -> bytes | None:
        if path not in self.files(commit):
            return None
        with tempfile.TemporaryDirectory() as folder:
            return self._fetch(commit, path, Path(folder)).read_bytes()

    def purge_history(self, branch: str) -> None:
        """Free the storage of the large files that only this branch's older commits hold, and drop those commits.

        The files go first: until the squash, the history still lists whatever a crash left behind.
        """
        older = [commit for commit in self.history(branch)[1:] if commit != self.first_commit]
        if not older:
            return
        doomed = self._large_files(older) - self._large_files(self.heads().values())

        def delete() -> None:
            files = [file for file in self._api.list_lfs_files(self.repo_id) if file.file_oid in doomed]
            # Rewriting history would change commit ids, and a kernel is pinned to one.
            self._api.permanently_delete_lfs_files(self.repo_id, files, rewrite_history=False)

        try:
            if doomed:
                self._call("delete old resume state", delete)
        except HubRefusal as refusal:
            log.warning("The Hub will take up to 36 hours to free the storage of old resume state. %s", refusal)
        self._call(f"squash {branch}", lambda: self._api.super_squash_history(self.repo_id, branch=branch))

    def _large_files(self, commits: Iterable[str]) -> set[str]:
        return {file.lfs.sha256 for commit in commits for file in self.files(commit).values() if file.lfs}

    def _fetch(self, commit: str, path: str, staging: Path) -> Path:
        def attempt() -> Path:
            folder = Path(tempfile.mkdtemp(dir=staging))  # an empty folder and cache hold nothing stale
            fetched = self._api.hf_hub_download(
                self.repo_id, path, revision=commit, local_dir=folder, cache_dir=folder / ".cache"
            )
            if not _is_intact(Path(fetched), self.files(commit)[path]):
                raise OSError("the download does not match its checksum")
            return Path(fetched)

        return self._call(f"download {path}", attempt)

    def _call(self, action: str, request: Callable[[], T], also_passing: int | None = None) -> T:
        failed = f"Hub repository {self.repo_id}: could not {action}"

        def may_pass(error: BaseException) -> bool:
            return _may_pass(error) or (also_passing is not None and _status(error) == also_passing)

        try:
            return retry(
                request,
                # The Hub's window of five minutes is worth waiting out. That of an hour is not.
                lambda error: may_pass(error) and _limit_ends_in(error) <= 2 * self._patience_s,
                patience_s=self._patience_s,
                first_s=0.25,
                longest_s=30,
                asked_s=_limit_ends_in,
                before_pause=lambda _, seconds: log.warning("%s. Trying again in %.0f s.", failed, seconds),
            )
        except _CLIENT_ERRORS as error:
            if _is_local(error):
                raise
            # The wrapper of a failed upload does not say why.
            cause = " ".join(_URL_QUERY.sub("", str(_answer(error) or error)).split())[:400].rstrip(".")
            status = _status(error)
            advice = _ADVICE.get(status or 0, "")
            if status is None or may_pass(error):
                advice = advice or "Check the connection and status.huggingface.co."
                raise DarlError(f"{failed}: {cause}. {advice}") from error
            raise HubRefusal(f"{failed}: {cause}. {advice}".strip(), status) from error


def _answer(error: BaseException | None) -> HfHubHTTPError | None:
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return answer.response.status_code if (answer := _answer(error)) else None


def _limit_ends_in(error: BaseException) -> float:
    """Seconds until the rate limit that refused the last try is lifted, or 0 if the Hub named none."""
    answer = _answer(error)
    if answer is None or answer.response.status_code != 429:
        return 0
    limit = parse_ratelimit_headers(answer.response.headers)
    return limit.reset_in_seconds + 1 if limit and limit.remaining == 0 else 0


def _is_local(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, _CLIENT_ERRORS) or _is_local(error) or isinstance(error, OfflineModeIsEnabled):
        return False
    if (status := _status(error)) is None:
        return not isinstance(error, ValueError) or isinstance(error, json.JSONDecodeError)
    return status in (408, 409, 429) or status >= 500


def _is_intact(path: Path, listed: RepoFile) -> bool:
    if listed.lfs:
        kind, prefix, expected = "sha256", b"", listed.lfs.sha256
    else:  # git's own hash, which is the repository's choice
        kind = "sha1" if len(listed.blob_id) == 40 else "sha256"
        prefix, expected = b"blob %d\0" % path.stat().st_size, listed.blob_id
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(kind, prefix)).hexdigest() == expected
