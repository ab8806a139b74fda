"""One forgiving reader for JSON and Python literals, in a single pass.

A general JSON repairer will not do here: it completes a string that was cut off, which must never run, and it
does not say where a value ends, which is how a tag inside a string is told from a real one.
"""

import re
from typing import Any

MAX_DEPTH = 32

_SPACE = re.compile(r"\s*+")
_QUOTE = re.compile(r"""(r?)(\"\"\"|'''|"|')""")
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18})?([eE][-+]?[0-9]{1,2})?(?![\w.])")
_WORD = re.compile(r"[A-Za-z_]\w*+")
_KEYWORD = re.compile(r"([A-Za-z_]\w*+)\s*+[=:]")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", '"': '"', "'": "'"}
_STOPS = {quote: re.compile(rf"\\.|{quote}", re.DOTALL) for quote in ('"""', "'''", '"', "'")}
_CLOSER = re.compile(r"</|<\||```|<tool_call>")
_BRACE_OR_KEY = re.compile(r"""\{|["']\s*+:""")
_APOSTROPHE = re.compile(r"\w'\w")
_AFTER_MEMBER = re.compile(
    r"""\s*+(?:,?\s*+(?:\}|\Z|</|```|"[^"\n]{0,80}"\s*+:|'[^'\n]{0,80}'\s*+:)|,\s*+\w{1,80}\s*+:)"""
)


class Unreadable(Exception):
    """The text is no literal. The message is for the model."""


class Unfinished(Unreadable):
    """The text ends inside a literal."""


class Reader:
    """Reads on from `position`, which never moves back, not even after an error."""

    def __init__(self, text: str, position: int = 0, *, cut_off: bool = False) -> None:
        self.text, self.position, self.cut_off = text, position, cut_off
        self.guessed = False
        """Whether a quote was taken for part of its string, so that where the value ends is a guess."""

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        self.take(_SPACE)
        return self.text[self.position : self.position + 1]

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def value(self, depth: int = 0, *, member: bool = False) -> Any:
        if depth > MAX_DEPTH:
            raise Unreadable("it is nested too deeply")
        first = self.peek()
        if first in ("{", "["):
            self.position += 1
            return self._object(depth) if first == "{" else self._list(depth)
        if quote := self.take(_QUOTE):
            return self._string(quote, member=member)
        if number := self.take(_NUMBER):
            return float(number[0]) if number[1] or number[2] else int(number[0])
        if (word := _WORD.match(self.text, self.position)) and word[0].lower() in _CONSTANTS:
            self.position = word.end()
            return _CONSTANTS[word[0].lower()]
        raise self._expected("a value, such as a string in quotes")

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The positional and named arguments of a Python call, from after its opening bracket."""
        positional, named = [], {}
        while not self._skip(")"):
            if keyword := self.take(_KEYWORD):
                named[keyword[1]] = self.value(1)
            else:
                positional.append(self.value(1))
            if not self._skip(",") and self.peek() != ")":
                raise self._expected("a comma or )")
        return positional, named

    def _object(self, depth: int) -> dict[str, Any]:
        if self.peek() == "{":  # some chat templates show their example call with doubled braces
            inner: dict[str, Any] = self.value(depth + 1)
            self._skip("}")
            return inner
        members: dict[str, Any] = {}
        while not self._skip("}"):
            if quote := self.take(_QUOTE):
                key = self._string(quote, member=False)
            elif word := self.take(_WORD):
                key = word[0]
            else:
                raise self._expected("a key or }")
            if not self._skip(":"):
                raise self._expected("a colon")
            value = self.value(depth + 1, member=True)
            if members.setdefault(key, value) != value:
                raise Unreadable(f"{key[:40]!r} is given twice")
            if not self._skip(",") and self._lacks_only_brace(members[key]):
                break
        return members

    def _lacks_only_brace(self, last: Any) -> bool:
        if self.position == len(self.text):
            return isinstance(last, dict) and not self.cut_off
        return bool(_CLOSER.match(self.text, self.position))

    def _list(self, depth: int) -> list[Any]:
        items = []
        while not self._skip("]"):
            items.append(self.value(depth + 1))
            if not self._skip(",") and self.peek() != "]":
                raise self._expected("a comma or ]")
        return items

    def _string(self, opening: re.Match[str], *, member: bool) -> str:
        raw, quote = opening.groups()
        start = checked = self.position
        inner = nested = False
        for stop in _STOPS[quote].finditer(self.text, start):
            if stop[0] != quote:
                continue
            self.position = stop.end()
            # In unescaped code such as {"a": "b"}, the quote that closes "b" looks like the string's own.
            nested = nested or bool(_BRACE_OR_KEY.search(self.text, max(checked - 1, start), self.position))
            if not member or (not (inner and nested) and _AFTER_MEMBER.match(self.text, self.position)):
                body = self.text[start : stop.start()]
                return body if raw else _unescape(body)
            # Models forget to escape the quotes in code. Past a closing tag, a lost closing quote is likelier.
            if (tag := self.text.find("</tool_call>", checked, self.position)) >= 0:
                self.position = tag
                raise Unreadable("a string has no closing quote")
            inner ^= not _APOSTROPHE.match(self.text, stop.start() - 1)
            self.guessed, checked = True, self.position
        self.position = len(self.text)
        if nested and not self.cut_off:
            raise Unreadable("it is unclear where a string ends. Escape the quotes inside it")
        raise Unfinished

    def _skip(self, character: str) -> bool:
        found = self.peek() == character
        self.position += found
        return found

    def _expected(self, what: str) -> Unreadable:
        if not self.peek():
            return Unfinished()
        return Unreadable(f"expected {what} at {self.text[self.position : self.position + 20]!r}")


def read_whole(text: str) -> Any:
    """The one literal that a text holds."""
    reader = Reader(text, cut_off=True)
    value = reader.value()
    if reader.peek():
        raise Unreadable("there is text after the value")
    return value


def _unescape(body: str) -> str:
    def meaning(escape: re.Match[str]) -> str:
        # An unknown escape, like the \d of a regular expression, stands for itself.
        return chr(int(escape[1][1:], 16)) if len(escape[1]) > 1 else _ESCAPES.get(escape[1], escape[0])

    try:
        return _ESCAPE.sub(meaning, body).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError as error:
        raise Unreadable("a string has half of a surrogate pair") from error
