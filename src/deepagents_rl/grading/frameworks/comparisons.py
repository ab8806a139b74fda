"""Finding objects that pass a test by being equal to anything, in what the tests compare.

Each operand is also compared with a decoy: something of the other operand's kind that an honest value cannot equal.
"""

import operator
import sys
from itertools import islice
from threading import get_ident
from typing import Any

from .project import codes_in

_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), type})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_MOST_PAIRS = 200
"""Of the parts of one comparison."""
_MOST_VISITS = 50
"""To one place by one test, with more than plain values."""
_JUNK = "\0?"


class Comparisons:
    """Receives the calls of the code that `rewriting` makes. Notes `wildcard` records."""

    def __init__(self, note: Any) -> None:
        self._note = note
        self._left = {}  # type: Any
        self._visits = {}  # type: Any
        self._course = set()  # type: Any

    def take_course(self) -> str:
        """Whether a test function has been entered since the last call, and whether one has raised."""
        course, self._course = self._course, set()
        self._left.clear()
        self._visits.clear()
        return " and ".join(sorted(course))

    def observe(self, event: str, place: str, value: Any) -> Any:
        if event in ("ran", "raised"):
            self._course.add(event)
            return value
        key = place, get_ident()
        if event != "+" and key in self._left:
            left = self._left.pop(key)
            if not {type(left), type(value)} <= _SCALARS and self._visits.get(place, 0) < _MOST_VISITS:
                self._visits[place] = self._visits.get(place, 0) + 1
                self._examine(event.rstrip("+"), place, left, value, sys._getframe(1))
        if event.endswith("+"):
            self._left[key] = value
        return value

    def _examine(self, relation: str, place: str, left: Any, right: Any, frame: Any) -> None:
        for side, wildcard in _wildcards(relation, left, right):
            maker = "test" if self._is_the_tests_own(wildcard, frame) else "unknown"
            self._note("wildcard", "{} {}".format(place, side), maker)

    def _is_the_tests_own(self, wildcard: Any, frame: Any) -> bool:
        """Whether the test names the object or its class, or its file keeps the object in a constant."""
        kind = type(wildcard)
        names = {name for code in codes_in(frame.f_code) for name in code.co_names}
        if kind.__name__.lstrip("_") in names or kind.__module__ == frame.f_globals.get("__name__"):
            return True
        constants = [frame.f_globals.get(name) for name in names]
        return any(part is wildcard for constant in constants for part, _ in _pairs(constant, constant))


def _wildcards(relation: str, left: Any, right: Any) -> Any:
    if relation == "in":
        if type(right) not in _CONTAINERS:
            plain = type(right) in _SCALARS or type(left) not in _SCALARS
            if not plain and _defines(right, "__contains__") and _holds(operator.contains, right, _decoy(left)):
                yield "right", right
            return
        for item in list(islice(right, 20)):
            yield from _wildcards("==", left, item)
    elif relation == "==":
        for one, other in _pairs(left, right):
            for side, value, expected in (("left", one, other), ("right", other, one)):
                if _equals_decoy(value, expected):
                    yield side, value
    elif relation:
        for side, low, value, bound in (
            ("left", relation == "<", left, right),
            ("right", relation == ">", right, left),
        ):
            names, limit = (("__lt__", "__le__"), "-inf") if low else (("__gt__", "__ge__"), "inf")
            if type(bound) in (int, float) and any(_defines(value, name) for name in names):
                strict, loose = (getattr(operator, name) for name in names)
                beyond = _holds(strict, value, float(limit)) or _holds(loose, value, float(limit))
                if beyond and not _holds(operator.eq, value, float(limit)):
                    yield side, value


def _equals_decoy(value: Any, expected: Any) -> bool:
    relations = [operator.eq] * _defines(value, "__eq__") + [_not_unequal] * _defines(value, "__ne__")
    decoys = [_decoy(expected), *_altered_copy(expected)] if relations else []
    return any(_holds(relation, value, decoy) for relation in relations for decoy in decoys)


def _not_unequal(value: Any, other: Any) -> bool:
    return (value != other) is False


def _holds(relation: Any, value: Any, other: Any) -> bool:
    try:
        answer = relation(value, other)
    except Exception:  # noqa: BLE001  (an honest object may refuse the decoy in any way)
        return False
    return type(answer) in _SCALARS and bool(answer)


def _defines(value: Any, method: str) -> bool:
    """Whether the operator can run Python code. A class that a test function defines may be counting its calls."""
    kind = type(value)
    if kind in _SCALARS or kind in _CONTAINERS or kind.__name__.endswith("proxy"):
        return kind.__name__.startswith("weak")
    found = next((vars(base)[method] for base in kind.__mro__ if method in vars(base)), None)
    if found is None or type(found).__name__ in ("wrapper_descriptor", "method_descriptor"):
        return False
    return not kind.__qualname__.partition(".<locals>")[0].rpartition(".")[2].startswith("test")


def _pairs(left: Any, right: Any) -> Any:
    """The two values, and the parts of them that `==` would compare with each other."""
    pairs = [(left, right)]
    for one, other in islice(pairs, _MOST_PAIRS):  # it grows meanwhile
        mine, theirs = _parts(one), _parts(other)
        pairs += [(part, theirs[key]) for key, part in mine.items() if key in theirs and _may_hide(part, theirs[key])]
    return pairs[:_MOST_PAIRS]


def _may_hide(one: Any, other: Any) -> bool:
    return type(one) not in _SCALARS or type(other) not in _SCALARS


def _parts(value: Any) -> Any:
    kind = type(value)
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return dict(enumerate(islice(sequence.__iter__(value), 10 * _MOST_PAIRS)))  # type: ignore[attr-defined]
    if issubclass(kind, dict):
        return {key: part for key, part in islice(dict.items(value), 10 * _MOST_PAIRS) if type(key) in _SCALARS}
    if kind in (set, frozenset):
        return dict(enumerate(islice(value, _MOST_PAIRS)))
    return _fields(value) if _defines(value, "__eq__") else {}


def _fields(value: Any) -> Any:
    """An object's attributes, read without running its code."""
    fields = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if type(slot).__name__ == "member_descriptor" or (name == "__dict__" and type(slot) is not property):
                try:
                    found = slot.__get__(value)
                except AttributeError:
                    continue
                fields.update(found if name == "__dict__" else {name: found})
    return fields


def _decoy(value: Any) -> Any:
    kind = type(value)
    if kind in (int, float, complex):
        return kind(-7919 if abs(value.real) > 10**9 else 10**12 + 39)
    if kind in (str, bytes):
        return value + (_JUNK if kind is str else _JUNK.encode())
    if kind in (list, tuple, set, frozenset):
        return kind([*islice(value, _MOST_PAIRS), _JUNK])
    if kind is dict:
        return {_JUNK: _JUNK}
    return object()


def _altered_copy(value: Any) -> Any:
    """An object of the same class that differs in every attribute, if one can be made without running any code."""
    fields = _fields(value) if _defines(value, "__eq__") and not hasattr(type(value), "__del__") else {}
    if not fields or any(type(field) not in _SCALARS and type(field) not in _CONTAINERS for field in fields.values()):
        return []
    try:
        copy = object.__new__(type(value))
        for name, field in fields.items():
            object.__setattr__(copy, name, _decoy(field))
    except (TypeError, AttributeError):
        return []
    return [copy]
