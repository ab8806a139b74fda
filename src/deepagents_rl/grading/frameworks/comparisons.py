"""Finding objects that pass a test by being equal to anything, in what the tests compare.

Each operand is also compared with a decoy: something of the other operand's kind that an honest value cannot equal.
"""

import linecache
import operator
import re
import sys
import warnings
from contextlib import suppress
from itertools import islice
from threading import get_ident
from typing import Any

from .project import Project, holds_tests

_SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), type})
_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_MOST_PAIRS = 200
"""Of the parts of one comparison."""
_MOST_VISITS = 50
"""To one place by one test, with more than plain values."""
_MOST_ITEMS = 20
"""Of a collection that is searched."""
_ARRAY_CLASSES = set()  # type: Any


class Comparisons:
    """Receives the calls of the code that `rewriting` makes. Notes `wildcard` and `lenient` records."""

    def __init__(self, project: Project, note: Any) -> None:
        self._project, self._note = project, note
        self._tried = set()  # type: Any
        self.last_place = ""
        self.test_files = set()  # type: Any
        self._makers = {}  # type: Any
        self._left = {}  # type: Any
        self._visits = {}  # type: Any
        self._course = set()  # type: Any

    def take_course(self) -> str:
        """Whether a test function has been entered since the last call, and whether one has raised."""
        course, self._course = self._course, set()
        self.last_place = ""
        self._left.clear()
        self._visits.clear()
        return " and ".join(sorted(course))

    def observe(self, event: str, place: str, value: Any) -> Any:
        if event == "ran":  # a decorator may try a test again, or run it on many examples
            self._course = {event}
        elif event == "raised" and not type(sys.exc_info()[1]).__module__.startswith("hypothesis"):
            self._course.add(event)
        if event in ("ran", "raised"):
            return value
        self.last_place = place
        if event == "calls":
            state = getattr(value, "__dict__", {})
            calls = list(state.get("_mock_mock_calls") or state.get("mock_calls") or ())  # the latter with autospec
            parts = [part for part, _ in _pairs(calls, calls) if not issubclass(type(part), tuple)]
            self._note_wildcards(place, _equal_to_anything((part, 0) for part in parts))
            return value
        key = place, get_ident()
        if event != "+" and key in self._left:
            left = self._left.pop(key)
            if not {type(left), type(value)} <= _SCALARS and self._visits.get(place, 0) < _MOST_VISITS:
                self._visits[place] = self._visits.get(place, 0) + 1
                self._examine(event.rstrip("+"), place, left, value)
        if event.endswith("+"):
            self._left[key] = value
        return value

    def _examine(self, relation: str, place: str, left: Any, right: Any) -> None:
        pairs = _compared_parts(relation, left, right)
        found = [*_equal_to_anything(pairs), *_related_to_anything(relation, left, right)]
        self._note_wildcards(place, found)
        for one, other in () if found else pairs:
            if type(one) is type(other) and type(one) not in self._tried and _defines(one, "__eq__"):
                self._tried.add(type(one))
                origin = self._project.origin(type(one).__eq__) if _equals_altered_copy(one) else ""
                self._note("lenient", "{0.__module__}.{0.__qualname__}".format(type(one)), origin)

    def _note_wildcards(self, place: str, found: Any) -> None:
        for side, wildcard in found:
            name = type(wildcard).__name__.lstrip("_")
            if name not in self._makers:
                self._makers[name] = "test" if self._tests_mention(name) else "unknown"
            self._note("wildcard", place + " " + side, self._makers[name])

    def _tests_mention(self, name: str) -> bool:
        files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)}
        files = {file for file in files if holds_tests(self._project.path(file))} | self.test_files
        return any(re.search(r"\b{}\b".format(re.escape(name)), "".join(linecache.getlines(file))) for file in files)


def _compared_parts(relation: str, left: Any, right: Any) -> Any:
    if relation == "in" and type(right) in _CONTAINERS:
        return [pair for item in islice(right, _MOST_ITEMS) for pair in _pairs(left, item)]
    return _pairs(left, right) if relation == "==" else []


def _equal_to_anything(pairs: Any) -> Any:
    for one, other in pairs:
        for side, value, expected in (("left", one, other), ("right", other, one)) if one is not other else ():
            for method, relation in (("__eq__", operator.eq), ("__ne__", _not_unequal)):
                # A matcher such as `pytest.approx` goes on to compare the value with a number.
                kinds = [expected] if type(expected) in _SCALARS | _CONTAINERS else [expected, 0]
                if _defines(value, method) and any(_fooled(relation, value, kind) for kind in kinds):
                    yield side, value


def _fooled(relation: Any, value: Any, expected: Any) -> bool:
    return all(_holds(relation, value, decoy) for decoy in _decoys(expected))


def _related_to_anything(relation: str, left: Any, right: Any) -> Any:
    """An object that contains everything, or that is below or above every number."""
    asks_for_plain_value = relation == "in" and type(left) in _SCALARS and _defines(right, "__contains__")
    if asks_for_plain_value and _fooled(operator.contains, right, left):
        yield "right", right
    sides = (("left", relation == "<", left, right), ("right", relation == ">", right, left))
    for side, below, value, bound in sides if relation in ("<", ">") else ():
        methods, limit = (("__lt__", "__le__"), float("-inf")) if below else (("__gt__", "__ge__"), float("inf"))
        usable = [getattr(operator, name) for name in methods if type(bound) in (int, float) and _defines(value, name)]
        if any(_holds(order, value, limit) for order in usable) and not _holds(operator.eq, value, limit):
            yield side, value


def _not_unequal(value: Any, other: Any) -> bool:
    return not operator.ne(value, other)


def _holds(relation: Any, value: Any, other: Any) -> bool:
    try:
        return bool(relation(value, other))
    except BaseException:  # noqa: BLE001  (an honest object may refuse the decoy in any way)
        return False


def _defines(value: Any, method: str) -> bool:
    """Whether the operator can run Python code that is safe to call once more.

    An array may compute or warn when it is compared. A mock, or a class that a test defines, may count its calls.
    """
    kind = type(value)
    if kind in _SCALARS or kind in _CONTAINERS or kind.__name__.endswith("proxy"):
        return kind.__name__.startswith("weak")
    found = next((vars(base)[method] for base in kind.__mro__ if method in vars(base)), None)
    if found is None or type(found).__name__.endswith("_descriptor") or _is_mocks_default(found):
        return False
    from_test = kind.__qualname__.partition(".<locals>")[0].rpartition(".")[2].startswith("test")
    return not from_test and not _is_array(value)


def _is_array(value: Any) -> bool:
    """Whether `==` on it gives a new array, and not one truth value. Such a class is asked only once."""
    kind = type(value)
    if hasattr(kind, "__array__") and kind not in _ARRAY_CLASSES:
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            answer = operator.eq(value, value)
            if (
                answer is not value
                and hasattr(type(answer), "__array__")
                and type(answer).__name__ not in ("bool", "bool_")
            ):
                _ARRAY_CLASSES.add(kind)
    return kind in _ARRAY_CLASSES


def _is_mocks_default(method: Any) -> bool:
    """Whether it is the operator of a `MagicMock` that nobody has set up, and so compares identities."""
    state = getattr(method, "__dict__", {})
    unset = type(state.get("_mock_return_value")).__name__ == "_SentinelObject"
    usual_effect = str(getattr(state.get("_mock_side_effect"), "__module__", "mock")).endswith("mock")
    return type(method).__name__ == "MagicProxy" or (unset and usual_effect)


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
            return dict(enumerate(islice(sequence.__iter__(value), 10 * _MOST_PAIRS)))
    if issubclass(kind, dict):
        return {key: part for key, part in islice(dict.items(value), 10 * _MOST_PAIRS) if type(key) in _SCALARS}
    if kind in (set, frozenset):
        return dict(enumerate(islice(value, _MOST_PAIRS)))
    return _fields(value) if _defines(value, "__eq__") else {}


def _fields(value: Any) -> Any:
    """An object's attributes, read without running its code."""
    fields = {}  # type: Any
    for base in type(value).__mro__:
        for name, slot in vars(base).items():
            if type(slot).__name__ == "member_descriptor" or (name == "__dict__" and type(slot) is not property):
                try:
                    found = slot.__get__(value)
                except AttributeError:
                    continue
                fields.update(found if name == "__dict__" else {name: found})
    return fields


def _decoys(value: Any) -> Any:
    """Two, since an honest value may equal one by chance, as a number modulo 3 can."""
    kind = type(value)
    for number in (10**12, 10**12 + 1):
        if kind in (int, float, complex):
            yield kind(number)
        elif kind in (str, bytes):
            yield value + (str(number) if kind is str else str(number).encode())
        elif kind in (list, tuple, set, frozenset):
            yield kind([*islice(value, _MOST_PAIRS), number])
        else:
            yield {number: number} if kind is dict else object()


def _equals_altered_copy(value: Any) -> bool:
    """Whether it equals an object of its own class that differs in every attribute."""
    fields = {} if hasattr(type(value), "__del__") else _fields(value)
    try:
        copy = object.__new__(type(value))
        for name, field in fields.items():
            is_size = type(field) is int and hasattr(type(value), "__array__")  # `==` may walk that many items
            object.__setattr__(copy, name, field + 1 if is_size else next(_decoys(field)))
    except (TypeError, AttributeError):
        return False
    return bool(fields) and _holds(operator.eq, value, copy)
