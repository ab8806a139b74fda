"""The user's Kaggle account, through the official client. Every refusal becomes an error."""

import io
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import requests

from deepagents_rl.background import in_background
from deepagents_rl.errors import DarlError
from deepagents_rl.secrets import FILE_NAME

T = TypeVar("T")

POLL_S = 3.0
REQUEST_S = 180.0
_DATASET_WAIT_S = 600.0
_SIGN_IN = (
    "Run `kaggle auth login`, or save an API token from https://www.kaggle.com/settings as ~/.kaggle/access_token."
)


class KaggleUnreachable(DarlError):
    """Kaggle did not answer, and may later."""


class _SignedOut(DarlError):
    """Kaggle refused the credentials."""


class _Absent(DarlError):
    """Kaggle answers alike for what does not exist and for what is someone else's."""


class KernelStatus(NamedTuple):
    """Kaggle's word for a kernel's state, in lower case, and its message if the kernel failed."""

    state: str
    message: str

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running", "cancel_requested")


class KaggleAccount:
    """The signed-in user's kernels and datasets. Making one signs in."""

    def __init__(self) -> None:
        with redirect_stdout(io.StringIO()):  # the client prints a page of advice when it has no credentials
            self._api = _call("sign in", _sign_in)
        self.username: str = self._api.config_values["username"]

    def _call(self, action: str, request: Callable[[], T], *, timed: bool = True) -> T:
        """The token from `kaggle auth login` lasts 12 hours, and the client does not renew it when it is refused."""
        try:
            return _call(action, request, timed=timed)
        except _SignedOut:
            if not _call("sign in again", lambda: _renew_token(self._api)):
                raise
        return _call(action, request, timed=timed)

    def push_kernel(self, folder: Path) -> str:
        """Start the kernel, and give its address."""
        reply = self._call("push the kernel", lambda: self._api.kernels_push(str(folder)))
        if reply.error:
            raise DarlError(f"Kaggle refused the kernel: {reply.error.rstrip('.')}. Deal with that, and push again.")
        for kind in ("dataset", "model", "kernel", "competition"):
            if invalid := getattr(reply, f"invalid_{kind}_sources"):
                raise DarlError(
                    f"Kaggle started the kernel without the {kind}s {', '.join(invalid)}. "
                    f"Cancel it at {reply.url}, check their names in kernel-metadata.json, and push again."
                )
        return reply.url

    def status(self, kernel: str) -> KernelStatus | None:
        """None if the kernel has never been pushed."""
        try:
            reply = self._call(f"read the status of {kernel}", lambda: self._api.kernels_status(kernel))
        except _Absent:
            return None
        return KernelStatus(reply.status.name.lower(), reply.failure_message or "")

    def log(self, kernel: str) -> str:
        """What a finished kernel printed."""
        text = self._call(f"read the log of {kernel}", lambda: self._api.kernels_logs(kernel))
        try:
            return "".join(entry["data"] for entry in json.loads(text))
        except (ValueError, TypeError, KeyError):
            return text

    def download_output(self, kernel: str, folder: Path) -> None:
        self._call(
            f"download the output of {kernel}",
            lambda: self._api.kernels_output(kernel, str(folder), force=True),
            timed=False,  # it may be gigabytes, and the client times each file's download by itself
        )

    def store_secrets(self, dataset: str, values: Mapping[str, str]) -> None:
        """Make `values` the only version of a private dataset, and wait until a kernel would get it."""
        before = self._describe(dataset)
        if before and not before.is_private:
            raise DarlError(
                f"The Kaggle dataset {dataset} is public, so no secret was put in it. Delete it, and replace any "
                "token that it held."
            )
        with tempfile.TemporaryDirectory() as folder:
            metadata = {"id": dataset, "title": dataset.partition("/")[2], "licenses": [{"name": "other"}]}
            Path(folder, "dataset-metadata.json").write_text(json.dumps(metadata))
            Path(folder, FILE_NAME).write_text(json.dumps(dict(values)))

            def upload() -> Any:
                if before:
                    return self._api.dataset_create_version(folder, "Update", quiet=True, delete_old_versions=True)
                return self._api.dataset_create_new(folder, public=False, quiet=True)

            if error := self._call(f"update the dataset {dataset}", upload).error:
                raise DarlError(f"Kaggle refused the dataset {dataset}: {error.rstrip('.')}. No kernel was started.")
        self._await_version(dataset, before.current_version_number if before else 0)

    def _await_version(self, dataset: str, old_version: int) -> None:
        deadline = time.monotonic() + _DATASET_WAIT_S
        state = "not there"
        while state != "failed" and time.monotonic() < deadline:
            with suppress(_Absent, KaggleUnreachable):  # a new dataset takes a moment to appear
                now = self._describe(dataset)
                state = self._call(f"read the status of {dataset}", lambda: self._api.dataset_status(dataset))
                if now and now.current_version_number > old_version and state == "ready":
                    return
            time.sleep(POLL_S)
        raise DarlError(f"Kaggle has not taken the new secrets into {dataset} (its state: {state}). Push again.")

    def _describe(self, dataset: str) -> Any:
        from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest

        def ask() -> Any:
            request = ApiGetDatasetRequest()
            request.owner_slug, request.dataset_slug = dataset.split("/")
            with self._api.build_kaggle_client() as client:
                return client.datasets.dataset_api_client.get_dataset(request)

        try:
            return self._call(f"read the dataset {dataset}", ask)
        except _Absent:
            return None


def _sign_in() -> Any:
    from kaggle.api.kaggle_api_extended import KaggleApi  # importing it already talks to Kaggle

    api = KaggleApi()
    try:
        api.authenticate()
    except SystemExit:
        raise DarlError(f"Kaggle: you are not signed in. {_SIGN_IN}") from None
    return api


def _renew_token(api: Any) -> bool:
    from kagglesdk.kaggle_creds import KaggleCredentials

    if "oauth" not in api.config_values.get("auth_method", "").lower():
        return False
    with api.build_kaggle_client() as client:
        if (credentials := KaggleCredentials.load(client)) is None:
            return False
        credentials.refresh_access_token()
    api.config_values["token"] = credentials.get_access_token()
    return True


def _call(action: str, request: Callable[[], T], *, timed: bool = True) -> T:
    """The client has no time-outs, so the request runs in a thread that can be left behind."""
    try:
        return in_background(request, "Kaggle request").result(REQUEST_S if timed else None)
    except (requests.RequestException, TimeoutError, ValueError, KeyError) as error:
        raise _explained(f"Kaggle: could not {action}", error) from error


def _explained(failed: str, error: Exception) -> DarlError:
    status, said = _refusal(error)
    if status == 401:
        return _SignedOut(f"{failed}: your credentials were refused. {_SIGN_IN}")
    if status in (403, 404):
        return _Absent(f"{failed} ({said}). Check kaggle.kernel, and that the account has a verified phone number.")
    if isinstance(error, KeyError):
        return DarlError(f"{failed}: its client does not know the answer {error}. Run: pip install --upgrade kaggle")
    passing = status in (408, 429) or status >= 500 if status else isinstance(error, OSError | json.JSONDecodeError)
    if passing:  # a page that is not JSON comes from a proxy or a network's sign-in page
        return KaggleUnreachable(f"{failed}: {said or 'no answer'}. Check the connection, and try again.")
    return DarlError(f"{failed}: {said}.")


def _refusal(error: Exception) -> tuple[int | None, str]:
    """The status and Kaggle's own words. The body may hold both, even under a 200."""
    cause = error if isinstance(error, requests.HTTPError) else error.__context__  # some become ValueError
    if not isinstance(cause, requests.HTTPError) or cause.response is None:
        return None, str(error).rstrip(".")
    status, said = cause.response.status_code, cause.response.reason
    with suppress(ValueError, AttributeError):
        body = cause.response.json()
        body = body["error"] if isinstance(body.get("error"), dict) else body
        status, said = int(body.get("code") or status), body.get("message") or said
    return status, f"{status}: {said}".rstrip(".")
