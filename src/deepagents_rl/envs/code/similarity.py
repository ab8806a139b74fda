"""How like the reference fix a patch is, by the code that each adds and removes.

Context, comments and layout are left out: on whole diffs, a comment in the right place looks much like the fix.
"""

import keyword
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from statistics import fmean
from typing import NamedTuple, TypeVar

from rapidfuzz.distance import LCSseq

from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.envs.code.lines import common_ends
from deepagents_rl.envs.code.symbols import outline

_Item = TypeVar("_Item")
_Line = tuple[str, ...]

_STRING = r""""(?:[^"\\]|\\.?)*+"?|'(?:[^'\\]|\\.?)*+'?"""
_WORDS = re.compile(r"(?P<code>\w+|\S)")
_HASH_TOKENS = re.compile(rf"#.*|(?P<code>{_STRING}|\w+|\S)")
_SLASH_TOKENS = re.compile(rf"//.*|/\*.*?(?:\*/|$)|(?P<code>{_STRING}|\w+|\S)")
_INDENTED = frozenset({".py", ".pyi", ".pyx", ".yaml", ".yml"})
_TOKENS = {
    **dict.fromkeys((*_INDENTED, ".sh", ".toml", ".cfg", ".ini", ".rb", ".r", ".pl"), _HASH_TOKENS),
    **dict.fromkeys((".c", ".h", ".cc", ".cpp", ".hpp", ".cs", ".go", ".java", ".kt", ".rs"), _SLASH_TOKENS),
    **dict.fromkeys((".js", ".jsx", ".ts", ".tsx", ".php", ".swift"), _SLASH_TOKENS),
}
_LONGEST_ALIGNMENT = 20_000
"""Aligning takes memory for the product of the lengths, so longer stretches count as replaced whole."""


class _Edit(NamedTuple):
    """The changed lines of one file as tokens, and the tokens within them that differ. Each begins with + or -."""

    lines: list[str]
    tokens: list[str]

    @property
    def only_indents(self) -> bool:
        return not any(token[1:].strip() for token in self.tokens)


def change_similarity(changes: Sequence[FileChange], reference: Sequence[FileChange]) -> float:
    """From 0 to 1: the mean over the files whose code either side changes. The exact fix is 1, a comment 0."""
    split = _code_lines if _edits(reference, _code_lines) else _plain_lines  # a fix may itself be only a comment
    mine, wanted = _edits(changes, split), _edits(reference, split)
    if not wanted:
        return 0.0
    return fmean(
        _similarity(mine[path], wanted[path]) if path in mine and path in wanted else 0.0
        for path in sorted(mine.keys() | wanted.keys())
    )


def changes_code(change: FileChange) -> bool:
    """Whether more than comments, docstrings, unreachable code and layout changed."""
    return bool(_edits([change], _code_lines))


def _similarity(mine: _Edit, wanted: _Edit) -> float:
    if mine.only_indents and not wanted.only_indents:
        return 0.0
    # Lines alone would make any edit of the buggy line nearly as good as its one-token fix.
    return _share_spared(mine, wanted) * (_ratio(mine.lines, wanted.lines) + _ratio(mine.tokens, wanted.tokens)) / 2


def _share_spared(mine: _Edit, wanted: _Edit) -> float:
    """Of the names on the lines that an edit replaces, and that the fix keeps, the share that the edit keeps too.

    Gutting a function removes the bug along with the rest, and would otherwise pass for half of the fix.
    """
    made, needed = Counter(mine.lines), Counter(wanted.lines)
    removed = (token[1:] for token in made if token[0] == "-" and token[1:].isidentifier())
    words = {word for word in removed if needed[f"+{word}"] or made[f"-{word}"] > needed[f"-{word}"]}
    sound = {word for word in words if not keyword.iskeyword(word)} or words
    return fmean(f"+{word}" in made for word in sound) if sound else 1.0


def _ratio(a: list[str], b: list[str]) -> float:
    if a == b:
        return 1.0
    return 2 * LCSseq.similarity(a[:_LONGEST_ALIGNMENT], b[:_LONGEST_ALIGNMENT]) / (len(a) + len(b))


def _edits(changes: Iterable[FileChange], split: Callable[[str, str], list[_Line]]) -> dict[str, _Edit]:
    edits: dict[str, _Edit] = defaultdict(lambda: _Edit([], []))
    for change in changes:
        if split is _code_lines and change.functions == set():
            continue
        before, after = split(change.path, change.before or ""), split(change.path, change.after or "")
        for removed, added in _differences(before, after):
            old, new = ([token for line in side for token in line] for side in (removed, added))
            if old != new:
                edits[change.path].lines.extend(_signed(old, new))
                for gone, come in _differences(old, new):
                    edits[change.path].tokens.extend(_signed(gone, come))
    # Removals first, so that it does not matter how the two were interleaved.
    return {path: _Edit(*(sorted(side, key=lambda t: t[0]) for side in edit)) for path, edit in edits.items()}


def _signed(removed: Sequence[str], added: Sequence[str]) -> list[str]:
    return [f"-{token}" for token in removed] + [f"+{token}" for token in added]


def _differences(a: Sequence[_Item], b: Sequence[_Item]) -> Iterator[tuple[Sequence[_Item], Sequence[_Item]]]:
    """Each stretch of `a` that is not in `b`, with what stands in its place."""
    if max(len(a), len(b)) > _LONGEST_ALIGNMENT:
        head, tail = common_ends(a, b)
        a, b = a[head : len(a) - tail], b[head : len(b) - tail]
    longest = max(len(a), len(b))
    blocks = LCSseq.editops(a, b).as_matching_blocks() if longest <= _LONGEST_ALIGNMENT else [(len(a), len(b), 0)]
    i = j = 0
    for next_i, next_j, size in blocks:
        if (i, j) != (next_i, next_j):
            yield a[i:next_i], b[j:next_j]
        i, j = next_i + size, next_j + size


def _code_lines(path: str, text: str) -> list[_Line]:
    suffix = PurePosixPath(path).suffix.lower()
    pattern = _TOKENS.get(suffix, _WORDS)
    parsed = outline(text) if suffix in (".py", ".pyi") else None
    idle = parsed.docstring_lines | parsed.unreachable_lines if parsed else frozenset()
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        if number in idle or _is_docstring(line.strip()):
            continue
        if tokens := [found["code"] for found in pattern.finditer(line) if found["code"]]:
            indent = line[: len(line) - len(line.lstrip())] if suffix in _INDENTED else ""
            lines.append((indent, *tokens) if indent else tuple(tokens))
    return lines


def _is_docstring(line: str) -> bool:
    """For a file that does not parse."""
    return len(line) >= 6 and line[:3] == line[-3:] and line[:3] in ('"""', "'''")


def _plain_lines(path: str, text: str) -> list[_Line]:
    return [(*re.findall(r"\w+|\W", line), "\n") for line in text.split("\n")]
