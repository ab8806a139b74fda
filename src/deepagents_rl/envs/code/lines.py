"""Editing text line by line, so that the lines left alone keep their bytes.

A text is split at `\\n` only, so one that ends in a newline ends in an empty line. Lines are numbered from 0.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from rapidfuzz.distance import Postfix, Prefix


class Rewrite(NamedTuple):
    """The lines `old` of one text give way to the lines `new` of another."""

    old: range
    new: range


def split_lines(text: str) -> list[str]:
    """The lines without their ends, LF or CRLF."""
    return text.replace("\r\n", "\n").split("\n")


def replace_lines(text: str, span: range, lines: Sequence[str], *, like: str = "") -> str:
    """The text with other lines in place of `span`. New lines end as most do in `like`, or else in the text."""
    like = like or text
    usual = "\r\n" if 2 * like.count("\r\n") > like.count("\n") else "\n"
    ended = [line + "\n" for line in text.split("\n")]
    ended[-1] = ended[-1][:-1] + usual
    kept: dict[str, deque[str]] = defaultdict(deque)
    for line in ended[span.start : span.stop]:
        kept[_bare(line)].append(line)
    ended[span.start : span.stop] = [kept[line].popleft() if kept[line] else line + usual for line in lines]
    return _bare("".join(ended))


def rewrites(old: Sequence[str], new: Sequence[str]) -> list[Rewrite]:
    """Where two lists of lines differ, in order."""
    head, tail = common_ends(old, new)
    matcher = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
    return [
        Rewrite(range(head + a, head + b), range(head + c, head + d))
        for kind, a, b, c, d in matcher.get_opcodes()
        if kind != "equal"
    ]


def common_ends(old: Sequence[Hashable], new: Sequence[Hashable]) -> tuple[int, int]:
    """How many items two lists share at their start, and how many more at their end."""
    head = Prefix.similarity(old, new)
    return head, Postfix.similarity(old[head:], new[head:])


def _bare(ended: str) -> str:
    return ended[:-2] if ended.endswith("\r\n") else ended[:-1]
