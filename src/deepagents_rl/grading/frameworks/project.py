"""Telling where a piece of code comes from, and whether it is the same as in another run."""

import inspect
import linecache
import os
from hashlib import sha256
from tokenize import TokenError
from types import CodeType, FunctionType
from typing import Any

_TOOL_FOLDERS = frozenset({"test", "testing", "_testing", "testutils", "unit_tests", "unittests"})
_TOOL_FILES = ("testing.py", "_testing.py", "testutils.py", "pytest.py")
_PLAIN = (bool, int, float, complex, str, bytes, type(None))


class Project:
    """The repository under test."""

    def __init__(self, root: str) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._start = os.getcwd()
        self._paths = {}  # type: Any

    def path(self, file: Any) -> str:
        """A file's path from the root. Empty if it is not the project's."""
        if not isinstance(file, str) or file.startswith("<"):
            return ""
        if file not in self._paths:
            full = os.path.normpath(os.path.join(self._start, file))
            inside = full.startswith(self._root) and "site-packages" not in full
            self._paths[file] = full[len(self._root) :] if inside else ""
        return self._paths[file]

    def origin(self, value: Any) -> str:
        """`./path` for a function of the project's; for anything else, a name that is the same in every run."""
        value = function_of(value)
        if type(value) is not FunctionType:
            return type(value).__name__
        code = value.__code__
        path = self.path(code.co_filename) or self.path(value.__globals__.get("__file__"))
        return "./" + path if path else "{}:{}".format(os.path.basename(code.co_filename), code.co_name)


def holds_tests(path: str) -> bool:
    """Whether a file's path says that it is part of the test suite."""
    *folders, name = path.split("/")
    in_suite = "tests" in folders or not _TOOL_FOLDERS.isdisjoint(folders[:1])
    return in_suite or name.startswith("test_") or name.endswith("_test.py") or name in ("tests.py", "conftest.py")


def holds_tools(path: str) -> bool:
    """Whether it says that it is a part of the product that is meant for tests, such as `pkg/testing.py`."""
    *folders, name = path.split("/")
    return not holds_tests(path) and (name in _TOOL_FILES or not _TOOL_FOLDERS.isdisjoint(folders))


def function_of(value: Any) -> Any:
    """The function inside a method or property. It asks nothing of other objects, which may be lazy."""
    if type(value) is property:
        return value.fget
    return value.__func__ if type(value).__name__ in ("method", "classmethod", "staticmethod") else value


def layers(value: Any) -> Any:
    """A function and those that it decorates, from the outside in."""
    found = []  # type: Any
    value = function_of(value)
    while type(value) is FunctionType and value not in found:
        found.append(value)
        value = vars(value).get("__wrapped__")
    return found


def codes_in(code: CodeType) -> Any:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def digest(functions: Any) -> str:
    """Of what the functions do, and not of where they are."""
    parts = [
        (code.co_code, code.co_names, _spelt(code.co_consts))
        for function in functions
        for code in codes_in(function.__code__)
    ]
    return sha256(ascii(parts).encode()).hexdigest()[:16]


def source_digest(functions: Any) -> str:
    """Of the functions' text."""
    return data_digest([(function.__code__.co_name, _text_of(function.__code__)) for function in functions])


def _text_of(code: CodeType) -> Any:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        return inspect.getblock(lines)
    except (TokenError, SyntaxError):  # a lambda, within a longer statement
        return lines[:1]


def data_digest(value: Any) -> str:
    """Of plain data. Empty for anything else."""
    spelling = _spelt(value)
    return spelling and sha256(spelling.encode()).hexdigest()[:16]


def _spelt(value: Any, depth: int = 0) -> str:
    kind = type(value)
    if kind in (tuple, list, dict, set, frozenset) and depth < 8:
        items = [_spelt(item, depth + 1) for item in list(value.items() if kind is dict else value)]
        return "({})".format(",".join(items if kind in (tuple, list) else sorted(items)))
    if kind is int:
        return hex(value)  # `repr` refuses a long one
    return ascii(value) if kind in _PLAIN else ""
