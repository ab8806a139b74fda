"""The rows of a dataset on the Hugging Face Hub, all from one commit."""

import io
import logging
import os
import re
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, hf_hub_url
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    HTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.hf_api import DatasetInfo
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from deepagents_rl.cache import build_once, cache_dir, digest
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.hub.client import configure_hub_client
from deepagents_rl.secrets import load_secrets
from deepagents_rl.tasks.formats import read_rows, stream_rows
from deepagents_rl.tasks.hub_layout import split_files
from deepagents_rl.textfiles import Rows

log = logging.getLogger(__name__)

T = TypeVar("T")

STREAM_OVER_BYTES = 64 * 2**20
"""A smaller file is downloaded once and cached."""
_BLOCK_BYTES = 8 * 2**20
_TIMEOUT_S = 60
_RETRY_WAIT = wait_exponential(max=16)
_SPEC = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/([\w.-]+))?/?(?:@([^:\s]+))?(?::\s*([\w.-]+))?")


def hub_rows(spec: str) -> Rows:
    """The rows of `hf:owner/name[/config][@revision][:split]`. Only as much is fetched as is read."""
    parts = _SPEC.fullmatch(spec)
    if not parts:
        raise InputError(f"{spec}: a Hub dataset is written hf:owner/name:split.")
    name, config, revision, split = parts.groups()
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    configure_hub_client()
    token = load_secrets().get("HF_TOKEN")
    info = _dataset_info(api.endpoint, name, revision, token)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    try:
        splits = split_files(list(sizes), info.card_data.to_dict() if info.card_data else {}, config)
    except ValueError as error:
        raise InputError(f"{spec}: {error}") from error
    if not splits:
        raise InputError(f"{spec}: the dataset has no Parquet or JSON files. Convert it, and give the file.")
    split = split or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        raise InputError(f"{spec}: name one of its splits, as hf:{name}:SPLIT. It has: {', '.join(splits)}.")
    for file in splits[split]:
        url = hf_hub_url(name, file, repo_type="dataset", revision=info.sha, endpoint=api.endpoint)
        yield from _file_rows(_RemoteFile(url, sizes[file], name, token), f"hf:{name}/{file}")


@cache
def _dataset_info(endpoint: str, name: str, revision: str | None, token: str | None) -> DatasetInfo:
    """Asked once in a process, so that all the splits of a run come from the same commit."""
    api = HfApi(endpoint=endpoint, token=token)
    info = _ask(name, lambda: api.dataset_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_S))
    log.info("Reading the dataset %s at commit %s", name, info.sha)
    return info


def _file_rows(remote: "_RemoteFile", name: str) -> Rows:
    def download(draft: Path) -> None:
        with (draft / "rows").open("wb") as copy:
            shutil.copyfileobj(remote, copy, _BLOCK_BYTES)

    if remote.size > STREAM_OVER_BYTES:
        return stream_rows(io.BufferedReader(remote, _BLOCK_BYTES), name)
    return read_rows(build_once(cache_dir() / "datasets-v1" / digest(remote.url), download) / "rows", name)


class _RemoteFile(io.RawIOBase):
    """A file read by ranges, each retried alone, so that a dropped connection costs one block."""

    def __init__(self, url: str, size: int, dataset: str, token: str | None) -> None:
        self.url, self.size, self._dataset, self._token = url, size, dataset, token
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self._at)
        if count <= 0:
            return 0
        buffer[:count] = _ask(self._dataset, lambda: self._fetch(count))
        self._at += count
        return count

    def _fetch(self, count: int) -> bytes:
        wanted = {"Range": f"bytes={self._at}-{self._at + count - 1}", "Accept-Encoding": "identity"}
        reply = get_session().get(self.url, headers=build_hf_headers(token=self._token) | wanted, timeout=_TIMEOUT_S)
        hf_raise_for_status(reply)
        whole = reply.status_code == 200 and len(reply.content) == self.size  # a mirror that ignores ranges
        block = reply.content[self._at : self._at + count] if whole else reply.content
        if len(block) != count:
            raise ValueError(f"got {len(block)} bytes of {count}")
        return block


def _passing(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return isinstance(error, HTTPError | ValueError) and not isinstance(error, HFValidationError)


def _ask(name: str, request: Callable[[], T]) -> T:
    retrying = Retrying(retry=retry_if_exception(_passing), stop=stop_after_attempt(6), wait=_RETRY_WAIT, reraise=True)
    try:
        return retrying(request)
    except RevisionNotFoundError as error:
        raise InputError(f"The dataset {name} has no such revision. Check what follows the @.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"The dataset {name} is not on the Hub, or is private or gated. Check the name, and set HF_TOKEN to a "
            "token that may read it."
        ) from error
    except (HTTPError, OfflineModeIsEnabled, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise Fault(
            f"Could not read the dataset {name} from the Hub ({cause}). Check the network and HF_TOKEN."
        ) from error
