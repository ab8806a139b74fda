"""Reading, repairing and applying unified diffs.

A patch is text decoded as UTF-8 with `surrogateescape`, and only `\\n` ends a line, so any bytes survive.
"""

import codecs
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from deepagents_rl.errors import DarlError, Fault
from deepagents_rl.tasks.git import git

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_FIRST_HEADER = re.compile(r"^(?:diff --git |--- ).*", re.MULTILINE)
_DISK_TROUBLE = re.compile(r": (No space left on device|Disk quota exceeded|Input/output error)$", re.MULTILINE)
TEST_FOLDERS = frozenset({"test", "tests", "testing", "unit_tests", "unittests", "__tests__"})
_TEST_FILE = re.compile(r"test_.*\.py|unittest_.*\.py|.*_tests?\.py|tests\.py|conftest\.py", re.DOTALL)


class PatchError(DarlError):
    """A patch is malformed, or does not fit the files."""


@dataclass(frozen=True)
class Hunk:
    lines: tuple[str, ...]
    """Each begins with a space, `+` or `-`, and has no final `\\n`."""


@dataclass(frozen=True)
class FilePatch:
    old_path: str | None
    """None for a new file."""
    new_path: str | None
    """None for a deleted file."""
    text: str
    binary: bool = False
    hunks: tuple[Hunk, ...] = ()

    @property
    def path(self) -> str:
        return self.new_path or self.old_path or ""

    @property
    def added(self) -> list[str]:
        return [line[1:] for hunk in self.hunks for line in hunk.lines if line[0] == "+"]

    @property
    def removed(self) -> list[str]:
        return [line[1:] for hunk in self.hunks for line in hunk.lines if line[0] == "-"]


def patch_bytes(text: str) -> bytes:
    """The bytes that a patch stands for."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # JSON can carry half of a surrogate pair, which stands for no byte
        return text.encode(errors="surrogatepass")


def normalize_patch(text: str) -> str:
    """Undo what editors and `strip()` do to a patch: a byte-order mark, CRLF line ends, a lost end.

    Carriage returns stay if the headers have none: they then belong to the patched file.
    """
    text = text.lstrip("\ufeff")
    if not text.strip():
        return ""
    header = _FIRST_HEADER.search(text)
    if header and header[0].endswith("\r"):
        text = text.replace("\r\n", "\n").removesuffix("\r")
    if not text.endswith("\n"):
        text += "\n"
    last = text.rfind("\n@@ -")
    if last >= 0:
        lines = text[last + 1 : -1].split("\n")
        if found := _HUNK.match(lines[0]):
            _, end, missing = _read_hunk(found, lines, 1)
            if end == len(lines) and missing[0] == missing[1] and 0 < missing[0] <= 3:
                text += " \n" * missing[0]  # blank lines of context
    if text.rfind("\nGIT binary patch\n") > max(last, text.rfind("\ndiff --git ")) and not text.endswith("\n\n"):
        text += "\n"  # a blank line closes binary data
    return text


def parse_patch(text: str) -> list[FilePatch]:
    """The files of a git or plain unified diff, in order. Text that is no diff gives none."""
    lines = normalize_patch(text).split("\n")[:-1]
    files, position = [], 0
    while position < len(lines):
        if _file_starts(lines, position):
            file, position = _read_file(lines, position)
            if file.path:
                files.append(file)
        else:
            position += 1
    return files


def apply_patch(folder: Path, text: str, *, fuzz: bool = False) -> None:
    """Apply all of a patch to the files under `folder`, or none of it. A `.git` there is not consulted.

    With `fuzz`, a hunk whose context does not match may be placed by its changed lines alone.
    """
    data = patch_bytes(normalize_patch(text))
    if not data:
        return
    # Untrusted code may have written the folder's .git, and git runs the filters that a config names.
    outside = {"GIT_DIR": os.devnull}
    options = ["-C0", "--unidiff-zero"] if fuzz else []
    result = git("apply", "--whitespace=nowarn", *options, "-", cwd=folder, stdin=data, env=outside, check=False)
    if result.returncode == 0:
        return
    if -result.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        raise Fault(f"git was stopped while it applied a patch in {folder}. Try again.")
    complaint = result.stderr.decode(errors="replace").strip()
    # The patch's own paths appear in git's messages, so it must not be able to pose as a full disk.
    if (trouble := _DISK_TROUBLE.search(complaint)) and trouble[1] not in _unescape(text):
        raise Fault(f"A patch could not be written to {folder}: {trouble[1]}. Free some disk space.")
    raise PatchError("; ".join(line.removeprefix("error: ") for line in complaint.split("\n")[:4])[:500])


def is_test_path(path: str) -> bool:
    """Whether a repository path looks like a test, or lies in a folder of tests."""
    return is_test_file(path) or not TEST_FOLDERS.isdisjoint(path.split("/")[:-1])


def is_test_file(path: str) -> bool:
    """Whether the file's own name marks it as test code."""
    return bool(_TEST_FILE.fullmatch(path.rpartition("/")[2]))


def _file_starts(lines: list[str], position: int) -> bool:
    return lines[position].startswith("diff --git ") or _names_follow(lines, position)


def _names_follow(lines: list[str], position: int) -> bool:
    return lines[position].startswith("--- ") and position + 1 < len(lines) and lines[position + 1].startswith("+++ ")


def _read_file(lines: list[str], start: int) -> tuple[FilePatch, int]:
    old: str | None = None
    new: str | None = None
    position, binary = start, False
    if lines[start].startswith("diff --git "):
        old = new = _name_in_git_header(lines[start].removeprefix("diff --git "))
        position += 1
        while position < len(lines) and not lines[position].startswith(("diff --git ", "--- ", "@@ ")):
            line = lines[position]
            if line.startswith(("rename from ", "copy from ")):
                old = _unquote(line.split(" ", 2)[2])
            elif line.startswith(("rename to ", "copy to ")):
                new = _unquote(line.split(" ", 2)[2])
            elif line.startswith("new file mode "):
                old = None
            elif line.startswith("deleted file mode "):
                new = None
            binary = binary or line.startswith(("GIT binary patch", "Binary files "))
            position += 1
    if position < len(lines) and _names_follow(lines, position):
        old, new = _name(lines[position][4:]), _name(lines[position + 1][4:])
        position += 2
    hunks = []
    while position < len(lines) and (found := _HUNK.match(lines[position])):
        hunk, position, _ = _read_hunk(found, lines, position + 1)
        hunks.append(hunk)
    # Whatever follows stays in the text, so that git refuses a miscounted hunk instead of applying a part.
    while position < len(lines) and not _file_starts(lines, position):
        position += 1
    return FilePatch(old, new, "\n".join(lines[start:position]) + "\n", binary, tuple(hunks)), position


def _read_hunk(header: re.Match[str], lines: list[str], position: int) -> tuple[Hunk, int, tuple[int, int]]:
    """A hunk, where it ends, and how many old and new lines it promised and lacks."""
    old, new = int(header[2] or 1), int(header[4] or 1)
    body = []
    while position < len(lines):
        line = lines[position] or " "
        if line[0] != "\\":  # "\ No newline at end of file"
            if line[0] not in " +-" or (old <= 0 and new <= 0):
                break
            old -= line[0] != "+"
            new -= line[0] != "-"
            body.append(line)
        position += 1
    return Hunk(tuple(body)), position, (old, new)


def _name_in_git_header(names: str) -> str | None:
    """The path of `a/NAME b/NAME`. Names that differ are given again on later lines."""
    return _name(names if names.startswith('"') else names[: len(names) // 2])


def _name(field: str) -> str | None:
    name = _unquote(field if field.startswith('"') else field.split("\t")[0])
    return None if name == "/dev/null" else name.split("/", 1)[-1]


def _unquote(name: str) -> str:
    quoted = _QUOTED.match(name)
    return _unescape(quoted[1]) if quoted else name


def _unescape(text: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return codecs.decode(escape[0], "unicode_escape").encode("latin-1")

    return re.sub(rb'\\([0-3][0-7]{2}|[abfnrtv"\\])', byte, patch_bytes(text)).decode(errors="surrogateescape")
