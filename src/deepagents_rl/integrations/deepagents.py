"""A workspace as a backend for LangChain's `deepagents`."""

import base64
import uuid
from collections.abc import Callable
from functools import wraps
from itertools import islice
from typing import Concatenate, ParamSpec, TypeVar

from deepagents.backends import CompositeBackend, StateBackend
from deepagents.backends.protocol import (
    BackendProtocol,
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    SandboxBackendProtocol,
    WriteResult,
)
from deepagents.backends.utils import slice_read_response

from deepagents_rl.sandbox import Workspace
from deepagents_rl.tools import editing
from deepagents_rl.tools import toolbox as tools
from deepagents_rl.tools.paths import Mistake, files_under, locate, matching

T = TypeVar("T")
P = ParamSpec("P")
_Method = Callable[Concatenate["_Files", P], T]

_ARTIFACTS = "/.deepagents/"
_MAX_OUTPUT = 100_000
_MAX_MATCHES = 1000


def sandbox_backend(workspace: Workspace) -> CompositeBackend:
    """A backend for `create_deep_agent`. It offers `execute` only where a sandbox works.

    What deepagents saves for itself, such as long results, stays in the agent's state and out of the patch.
    """
    files = _Shell(workspace) if workspace.can_execute else _Files(workspace)
    return CompositeBackend(files, routes={_ARTIFACTS: StateBackend()}, artifacts_root=_ARTIFACTS)


def _refusing(refusal: Callable[..., T]) -> Callable[[_Method[P, T]], _Method[P, T]]:
    """Has a method answer the model's mistake with `refusal(error=...)`."""

    def decorate(method: _Method[P, T]) -> _Method[P, T]:
        @wraps(method)  # deepagents reads the signature
        def guarded(self: "_Files", /, *args: P.args, **kwargs: P.kwargs) -> T:
            try:
                with tools.blaming_the_model(self.workspace):
                    return method(self, *args, **kwargs)
            except Mistake as mistake:
                return refusal(error=str(mistake))

        return guarded

    return decorate


class _Files(BackendProtocol):
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @_refusing(LsResult)
    def ls(self, path: str) -> LsResult:
        names = tools.list_folder(self.workspace, self._place(path))
        return LsResult(entries=[{"path": f"/{name}", "is_dir": name.endswith("/")} for name in names])

    @_refusing(ReadResult)
    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        data = tools.read_bytes(self.workspace, self._place(file_path))
        if editing.is_binary(data):
            return ReadResult(file_data={"content": base64.b64encode(data).decode(), "encoding": "base64"})
        return slice_read_response({"content": editing.decode(data)[0], "encoding": "utf-8"}, offset, limit)

    @_refusing(GlobResult)
    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        found = matching(self.workspace, pattern, self._place(path))
        matches = [{"path": f"/{file}", "is_dir": False} for file in found[:_MAX_MATCHES]]
        return GlobResult(matches=matches, truncated=len(found) > _MAX_MATCHES)

    @_refusing(GrepResult)
    def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        place, most = self._place(path), max_count or _MAX_MATCHES
        files = matching(self.workspace, glob, place) if glob else files_under(self.workspace, place)
        found = list(islice(tools.search(self.workspace, pattern, files), most + 1))
        matches = [{"path": f"/{file}", "line": number, "text": line} for file, number, line in found[:most]]
        return GrepResult(matches=matches, truncated=len(found) > most)

    @_refusing(WriteResult)
    def write(self, file_path: str, content: str) -> WriteResult:
        path = locate(self.workspace, file_path, must_exist=False).path
        self.workspace.write(path, editing.rewrite(tools.read_replaceable(self.workspace, path), content))
        return WriteResult(path=f"/{path}")

    @_refusing(EditResult)
    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        path = self._place(file_path)
        data, count = editing.replace(tools.read_text_file(self.workspace, path), old_string, new_string, replace_all)
        self.workspace.write(path, data)
        return EditResult(path=f"/{path}", occurrences=count)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, data) or FileUploadResponse(path, "invalid_path") for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) or FileDownloadResponse(path, error="invalid_path") for path in paths]

    @_refusing(lambda error: None)
    def _upload(self, path: str, data: bytes) -> FileUploadResponse | None:
        place = locate(self.workspace, path, must_exist=False).path
        tools.read_replaceable(self.workspace, place)
        self.workspace.write(place, data)
        return FileUploadResponse(path)

    @_refusing(lambda error: None)
    def _download(self, path: str) -> FileDownloadResponse | None:
        place = locate(self.workspace, path, must_exist=False).path
        if not (file := self.workspace.root / place).exists() or file.is_dir():
            return FileDownloadResponse(path, error="is_directory" if file.exists() else "file_not_found")
        return FileDownloadResponse(path, tools.read_bytes(self.workspace, place))

    def _place(self, path: str | None) -> str:
        return locate(self.workspace, path or "/").path


class _Shell(_Files, SandboxBackendProtocol):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._id = f"darl-{uuid.uuid4().hex[:12]}"

    @property
    def id(self) -> str:
        return self._id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        env = self.workspace.import_path()
        result = self.workspace.run(command, timeout_s=timeout, env=env, max_output=_MAX_OUTPUT)
        return ExecuteResponse(result.output, result.exit_code, result.truncated)
