"""Reading and repairing unified diffs.

A patch is text decoded as UTF-8 with `surrogateescape`, and only `\\n` ends a line, so any bytes survive.
"""

import codecs
import re
from dataclasses import dataclass

from deepagents_rl.errors import DarlError

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*+)"')
_FIRST_HEADER = re.compile(r"^(?:diff --git |--- ).*", re.MULTILINE)


class PatchError(DarlError):
    """A patch is malformed, or does not fit the files."""


@dataclass(frozen=True)
class Hunk:
    """One run of changed lines in a file, with its context."""

    lines: tuple[str, ...]
    """Each begins with a space, `+` or `-`, and has no final `\\n`."""


@dataclass(frozen=True)
class FilePatch:
    """The part of a patch that is about one file."""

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
    return unescape(quoted[1]) if quoted else name


def unescape(text: str) -> str:
    """Undo the backslash escapes with which git quotes a path."""

    def byte(escape: re.Match[bytes]) -> bytes:
        return codecs.decode(escape[0], "unicode_escape").encode("latin-1")

    return re.sub(rb'\\([0-3][0-7]{2}|[abfnrtv"\\])', byte, patch_bytes(text)).decode(errors="surrogateescape")
