"""Keeping the answer out of a made task's workspace: the tests that fail, and copies of the right code."""

import ast
import re
import tarfile
import textwrap
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deepagents_rl.authoring.planted.bugs import PlantedBug
from deepagents_rl.authoring.planted.probing import ProbedTest
from deepagents_rl.authoring.planted.python_files import Edit, PythonFile, read_python
from deepagents_rl.envs.code.symbols import FunctionNode, definitions, line_span
from deepagents_rl.tasks.paths import is_test_path

_MAX_SEARCHED_BYTES = 2 * 2**20
_UNREADABLE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError)
"""What a broken or encrypted archive raises. Test suites keep such archives on purpose."""
_TELLING_CHARS = 25
"""A shorter line, such as `return None`, is found anywhere and tells nothing."""


def _squeezed(lines: Iterable[str]) -> str:
    return "".join("".join(lines).split())


def _contents(file: Path, path: str) -> Iterator[tuple[str, bytes]]:
    """A file's bytes, and if it is an archive those of the Python files in it."""
    if file.stat().st_size <= _MAX_SEARCHED_BYTES:
        yield path, file.read_bytes()
    with suppress(*_UNREADABLE):
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as zipped:
                for info in zipped.infolist():
                    if info.filename.endswith(".py") and info.file_size <= _MAX_SEARCHED_BYTES:
                        yield f"{path}/{info.filename}", zipped.read(info)
        elif ".tar" in file.suffixes or file.suffix == ".tgz":
            with tarfile.open(file) as tar:
                for member in tar:
                    wanted = member.isfile() and member.name.endswith(".py") and member.size <= _MAX_SEARCHED_BYTES
                    if wanted and (content := tar.extractfile(member)):
                        yield f"{path}/{member.name}", content.read()


class CopyFinder:
    """Finds a bug's right code elsewhere in the tree: in a test, the docs, a vendored copy, an archive or bytecode."""

    def __init__(self, tree: Path) -> None:
        self._texts: dict[str, str] = {}
        self._compiled = {file.name.partition(".")[0] for file in tree.rglob("*.py[co]")}
        for file in tree.rglob("*"):
            if file.is_file() and not file.is_symlink():
                for path, data in _contents(file, file.relative_to(tree).as_posix()):
                    if b"\0" not in data:
                        self._texts[path] = _squeezed([data.decode(errors="replace")])

    def give_away(self, bug: PlantedBug) -> bool:
        lines = bug.file.lines
        for edit in bug.edits:
            right = _squeezed(lines[edit.start : edit.stop])
            before = [line for line in lines[: edit.start] if line.strip()][-2:]
            after = [line for line in lines[edit.stop :] if line.strip()][:2]
            passages = (_squeezed(before) + right, right + _squeezed(after) if len(after) == 2 else None)
            for path, text in self._texts.items():
                if path != bug.file.path and right in text:
                    # Other modules share single lines by chance, and reading those is part of the job.
                    shows_code = is_test_path(path) or not path.endswith(".py")
                    if (shows_code and len(right) >= _TELLING_CHARS) or any(p and p in text for p in passages):
                        return True
        return Path(bug.file.path).stem in self._compiled


def quotes_bug(text: str, bug: PlantedBug) -> bool:
    """Whether some text holds a faulty line, or the line that should stand there."""
    squeezed = _squeezed([text])
    for edit in bug.edits:
        for line in (*bug.file.lines[edit.start : edit.stop], *edit.lines):
            code = _squeezed([re.sub(r"^\s*(?:return|if|elif|while)\b|:\s*$", "", line)])
            telling = len(code) >= 8 or re.search(r"\w[-+*/%<>=!&|]+\w", code)  # unlike a bare name or constant
            if telling and code in squeezed:
                return True
    return False


class HiddenTests(NamedTuple):
    """The tests that a bug breaks, as patches that keep them from the model and give them to the grader."""

    removal: str
    """The patch that takes the tests out of the workspace."""
    test_patch: str
    sources: dict[str, str]
    """The code of each test, by id."""


def hide_tests(tree: Path, tests: Iterable[ProbedTest]) -> HiddenTests | None:
    """Take these tests' functions out of their files. None if one of them is no plain function in a test file."""
    by_file: dict[str, list[ProbedTest]] = {}
    for test in tests:
        by_file.setdefault(test.defined_in, []).append(test)
    removal, restoration, sources = "", "", {}
    for path, wanted in sorted(by_file.items()):
        file = read_python(tree, path)
        if file is None:
            return None
        functions = [(function, parent) for _, function, parent in definitions(file.module)]
        chosen = {}
        for test in wanted:
            function, parent = next((pair for pair in functions if test.line in line_span(pair[0])), (None, None))
            if function is None or parent is None or function.name not in test.id:
                return None
            chosen[function] = parent
            sources[test.id] = textwrap.dedent("".join(file.lines[at] for at in line_span(function)).replace("\r", ""))
        remove, restore = file.patches(list(_removals(file, chosen)))
        removal, restoration = removal + remove, restoration + restore
    return HiddenTests(removal, restoration, sources)


def _removals(file: PythonFile, parents: dict[FunctionNode, ast.AST]) -> Iterator[Edit]:
    for function, parent in parents.items():
        span = line_span(function)
        start = span.start
        while start and (not file.lines[start - 1].strip() or file.lines[start - 1].lstrip().startswith("#")):
            start -= 1
        block = next(value for _, value in ast.iter_fields(parent) if isinstance(value, list) and function in value)
        earlier = block[: block.index(function)]
        start = max(start, earlier[-1].end_lineno if earlier else 0)  # such lines may end a long string
        left_empty = not earlier and not isinstance(parent, ast.Module) and all(node in parents for node in block)
        first = file.lines[function.lineno - 1]
        filler = first[: function.col_offset] + "pass" + first[len(first.rstrip("\r\n")) :]
        yield Edit(start, span.stop, (filler,) if left_empty else ())
