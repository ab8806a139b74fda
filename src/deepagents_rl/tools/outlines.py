"""A long source file as a short list of its classes and functions.

It goes by keywords and indentation, not by a parser, so it also works on a file that an edit has broken.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_DEFINITION = (
    r"(?P<indent>[ \t]*+)(?:(?:async|export|default|pub|public|private|static|abstract|final) )*+"
    r"(?P<kind>class|def|function|func|fn|struct|enum|interface|trait|impl) (?:\([^()\n]*+\) )?(?P<name>\w++)"
)
_LONG_STRING = r"(?P<quotes>\"{3}|'{3})(?s:(?!(?P=quotes))\\?.)*+(?P=quotes)?"
_STRING_OR_COMMENT = rf"""{_LONG_STRING}|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|#.*"""
_SCANNER = re.compile(rf"^(?:{_DEFINITION}|(?P<statement>[ \t]*+)(?=\w))|{_STRING_OR_COMMENT}", re.MULTILINE)
_FUNCTIONS = ("def", "function", "func", "fn")


class Definition(NamedTuple):
    """A class or a function, at a line counted from 1. `owner` is the class that it is in."""

    line: int
    kind: str
    name: str
    owner: "Definition | None"


def defined_name(line: str) -> str | None:
    """The name of the class or function that starts on this line, if one does."""
    found = re.match(_DEFINITION, line)
    return found["name"] if found else None


def outline(text: str, room: int, issue: str) -> str:
    """The definitions, in about `room` characters. Empty if there is none.

    Where they do not all fit, those that the issue names come first, and methods last.
    """
    every, words = list(_definitions(text)), set(re.findall(r"\w+", issue))

    def urgency(found: Definition) -> tuple[bool, bool, bool]:
        return found.name not in words, not (found.owner and found.owner.name in words), found.owner is not None

    kept: set[Definition] = set()
    for found in sorted(every, key=urgency):
        needed = {found, found.owner or found} - kept
        if (room := room - sum(len(_entry(one)) for one in needed)) < 0:
            break
        kept |= needed
    left_out = f"\n[{len(every) - len(kept)} more not listed: grep for a name]" if len(kept) < len(every) else ""
    return ("".join(_entry(found) for found in every if found in kept) + left_out).lstrip()


def _entry(found: Definition) -> str:
    if found.owner and found.kind in _FUNCTIONS:
        return f" {found.line} {found.name},"
    return f"\n{found.line} {found.kind} {found.name}{'' if found.kind in _FUNCTIONS else ':'}"


def _definitions(text: str) -> Iterator[Definition]:
    """All but those inside a function."""
    around: list[tuple[int, Definition]] = []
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
            around.append((len(indent), Definition(line, match["kind"], match["name"], owner)))
            yield around[-1][1]
