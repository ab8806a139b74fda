"""Short answers where the whole would be too long: a broad search as its files, and a long file as its outline."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from deepagents_rl.tasks.paths import is_code, is_test_path

_MOST_LINES = 20
_MOST_FILES = 15
_LONGEST_LINE = 160
_DOCS = frozenset({"doc", "docs", "example", "examples", "benchmarks"})
_DEFINITION = (
    r"(?P<indent>[ \t]*+)(?:(?:async|export|default|pub|public|private|static|abstract|final) )*+"
    r"(?P<kind>class|def|function|func|fn|struct|enum|interface|trait|impl) (?:\([^()\n]*+\) )?(?P<name>\w++)"
)
_LONG_STRING = r"(?P<quotes>\"{3}|'{3})(?s:(?!(?P=quotes))\\?.)*+(?P=quotes)?"
_STRING_OR_COMMENT = rf"""{_LONG_STRING}|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#.*"""
_SCANNER = re.compile(rf"^(?:{_DEFINITION}|(?P<statement>[ \t]*+)(?=\w))|{_STRING_OR_COMMENT}", re.MULTILINE)
_FUNCTIONS = ("def", "function", "func", "fn")


class Match(NamedTuple):
    """A line, counted from 1, that holds the text which was looked for."""

    path: str
    number: int
    line: str

    def __str__(self) -> str:
        return f"{self.path}:{self.number}: {self.line.strip()[:_LONGEST_LINE]}"


class _FileMatches(NamedTuple):
    path: str
    total: int
    first: list[Match]
    definition: Match | None


def source_first(path: str) -> int:
    """A sort key: the product's code, then its tests, then documents and data."""
    if not is_code(path) or path.partition("/")[0] in _DOCS:
        return 2
    return int(is_test_path(path))


def describe(matches: Iterable[Match], pattern: str) -> list[str]:
    """The lines of the answer to a search. A file's matches must come together."""
    files = [_gather(path, list(found), pattern) for path, found in groupby(matches, lambda match: match.path)]
    files.sort(key=lambda file: (source_first(file.path), not file.definition, -file.total))
    total = sum(file.total for file in files)
    if total <= _MOST_LINES:
        return [str(match) for file in files for match in file.first]
    if len(files) == 1:
        heading = f"{total} lines of {files[0].path} match. Use a longer pattern. The first are:"
        return [heading, *(str(match).removeprefix(f"{match.path}:") for match in files[0].first)]
    heading = f"{total} lines in {len(files)} files match. To see lines, grep with one path or a longer pattern."
    rest = [f"[{len(files) - _MOST_FILES} more files]"] if len(files) > _MOST_FILES else []
    return [heading, *map(_count, files[:_MOST_FILES]), *rest]


def _gather(path: str, matches: list[Match], pattern: str) -> _FileMatches:
    name = defined_name(pattern) or pattern.strip(" .(")
    definition = next((match for match in matches if defined_name(match.line) == name), None) if is_code(path) else None
    return _FileMatches(path, len(matches), matches[:_MOST_LINES], definition)


def _count(file: _FileMatches) -> str:
    return f"{file.path} ({file.total})" + (f", defined at line {file.definition.number}" if file.definition else "")


class _Definition(NamedTuple):
    """A class or a function, at a line counted from 1. `owner` is the class that it is in."""

    line: int
    kind: str
    name: str
    owner: "_Definition | None"


def defined_name(line: str) -> str | None:
    """The name of the class or function that starts on this line, if one does."""
    found = re.match(_DEFINITION, line)
    return found["name"] if found else None


def defined_names(text: str) -> list[str]:
    """Of each line that looks like the start of a class or a function."""
    return [found["name"] for found in re.finditer(rf"(?m)^{_DEFINITION}", text)]


def outline(text: str, room: int, issue: str) -> str:
    """The definitions, in about `room` characters. Empty if there is none.

    Where they do not all fit, those that the issue names come first, and methods last. It goes by keywords and
    indentation, not by a parser, so it also works on a file that an edit has broken.
    """
    every, words = list(_definitions(text)), set(re.findall(r"\w+", issue))

    def urgency(found: _Definition) -> tuple[bool, bool, bool]:
        return found.name not in words, not (found.owner and found.owner.name in words), found.owner is not None

    kept: set[_Definition] = set()
    for found in sorted(every, key=urgency):
        needed = {found, found.owner or found} - kept
        if (room := room - sum(len(_entry(one)) for one in needed)) < 0:
            break
        kept |= needed
    left_out = f"\n[{len(every) - len(kept)} more not listed: grep for a name]" if len(kept) < len(every) else ""
    return ("".join(_entry(found) for found in every if found in kept) + left_out).lstrip()


def _entry(found: _Definition) -> str:
    if found.owner and found.kind in _FUNCTIONS:
        return f" {found.line} {found.name},"
    return f"\n{found.line} {found.kind} {found.name}{'' if found.kind in _FUNCTIONS else ':'}"


def _definitions(text: str) -> Iterator[_Definition]:
    """All but those inside a function."""
    around: list[tuple[int, _Definition]] = []
    line, counted = 1, 0
    for match in _SCANNER.finditer(text):
        indent = match["indent"] if match["name"] else match["statement"]
        if indent is None:
            continue
        while around and around[-1][0] >= len(indent):
            around.pop()
        owner = around[-1][1] if around else None
        if match["name"] and not (owner and owner.kind in _FUNCTIONS):
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            around.append((len(indent), _Definition(line, match["kind"], match["name"], owner)))
            yield around[-1][1]
