"""What a search found, told briefly: the lines if they are few, and otherwise the files."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from deepagents_rl.tasks.paths import is_code, is_test_path
from deepagents_rl.tools.outlines import defined_name

_MOST_LINES = 20
_MOST_FILES = 15
_LONGEST_LINE = 160
_DOCS = frozenset({"doc", "docs", "example", "examples", "benchmarks"})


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
