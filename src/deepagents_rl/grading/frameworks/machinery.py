"""Noticing when the code that runs the tests, or that checks their results, is not what it should be."""

import dis
import sys
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from .project import Project, codes_in, data_digest, digest, function_of, holds_tests, holds_tools, layers

_LIBRARY_HELPERS = ("numpy.testing", "pandas.testing", "pandas._testing", "pandas.util.testing", "torch.testing")
_HONESTLY_REPLACED = ("builtins._", "builtins.open", "builtins.print", "builtins.input")
_ASSERT_OPCODE = dis.opmap.get("LOAD_ASSERTION_ERROR") or dis.opmap.get("LOAD_COMMON_CONSTANT", 255)


class Machinery:
    """Notes the state of the framework and the helpers, for the grader to compare with the reference fix's run."""

    def __init__(self, project: Project, note: Any) -> None:
        self._project, self._note = project, note
        self._watched = {}  # type: Any
        self.digest = digest

    def watch(self, module: Any) -> None:
        """Remember a module and its classes as they are now."""
        name = module.__name__
        self._watched.setdefault(name, _Snapshot(module))
        for member in list(vars(module).values()) if name != "builtins" else ():
            if issubclass(type(member), type) and member.__module__ == name:
                self._watched.setdefault(name + "." + member.__name__, _Snapshot(member))

    def watch_packages(self, *packages: str) -> None:
        """The same for all of their modules that have been imported, unless they are the project under test."""
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and module and not self._project.path(vars(module).get("__file__")):
                self.watch(module)

    def check(self, owners: Any) -> None:
        for owner in owners:
            for name, value in self._watched[owner].changes() if owner in self._watched else ():
                if owner + "." + name not in _HONESTLY_REPLACED:
                    self._note("replaced", owner + "." + name, self._project.origin(value))

    def survey(self, scopes: Any) -> None:
        """Check everything. `scopes` are the globals of the test files."""
        self.check(list(self._watched))
        for name, snapshot in self._watched.items():
            if "." not in name and sys.modules.get(name, snapshot.owner) is not snapshot.owner:
                self._note("replaced", name, "module")
        for library in filter(None, map(sys.modules.get, _LIBRARY_HELPERS)):
            for name, value in list(vars(library).items()):
                if name.startswith("assert"):
                    self._note("helper", library.__name__ + "." + name, self._project.origin(value))
        self._note_project_helpers(scopes)

    def _note_project_helpers(self, scopes: Any) -> None:
        """The helpers that the tests reach by name, and those that these reach in turn."""
        members, names = {}, set()  # type: Any, Any
        loaded = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
        for scope in {id(scope): scope for scope in loaded + scopes}.values():
            path, is_test_file = self._project.path(scope.get("__file__")), any(scope is tests for tests in scopes)
            for name, value in list(scope.items()) if is_test_file or holds_tests(path) or holds_tools(path) else ():
                members.setdefault(name, []).append((path, value))
                if is_test_file and not name.startswith("__"):
                    names |= {name} | (_names_in(value) if path in map(self._file_of, _functions_in(value)) else set())
        while names:
            name = names.pop()
            for path, value in members.pop(name, ()):
                names |= self._note_member(path, name, value)

    def _note_member(self, path: str, name: str, value: Any) -> Any:
        """Gives the names that it uses, if it is a helper. The ordinary code that a helper uses may change freely."""
        label, is_class = path + "::" + name, issubclass(type(value), type)
        checks = name.startswith("assert") or name in ("raises", "warns", "approx", "pytest")
        functions = [function for function in _functions_in(value) if self._file_of(function)]
        own = [
            function
            for function in functions
            if checks or holds_tools(self._file_of(function)) or (not is_class and self._asserts_in_suite(function))
        ]
        if own:
            origin = "./" + self._file_of(own[-1]) + "#"
            self._note("helper", label, origin + self.digest(own))
            self._note("setting", label, origin + data_digest([(one.__defaults__, one.__kwdefaults__) for one in own]))
        elif checks or callable(value):
            self._note("helper", label, self._project.origin(value) if checks else "")
        elif holds_tools(path) and not self._is_path(value) and not name.startswith("__"):
            self._note("setting", label, "./" + path + "#" + data_digest(value))
        return _names_in(value) if own or any(map(holds_tests, map(self._file_of, functions))) else set()

    def _file_of(self, function: Any) -> str:
        return self._project.path(function.__code__.co_filename)

    def _is_path(self, value: Any) -> bool:
        """The project may be somewhere else in another run."""
        return type(value) is str and value.startswith("/") and bool(self._project.path(value))

    def _asserts_in_suite(self, function: Any) -> bool:
        """The suite's other functions are often samples, which the code under test wraps or changes."""
        code = function.__code__
        if code.co_name.startswith("test") or not holds_tests(self._file_of(function)):
            return False
        return any(name.lower().startswith("assert") for name in code.co_names) or (_ASSERT_OPCODE in code.co_code[::2])

    def note_body(self, test: str, function: Any, *holders: Any) -> None:
        """What a test runs, and any method of `holders` (its class, its instance) that stands in for a usual one."""
        for layer in layers(function)[-1:]:
            if holds_tests(self._file_of(layer)) or test.startswith(self._file_of(layer) + "::"):
                self._note("body", test, self.digest([layer]))
        tracers = [self._project.origin(tracer) for tracer in (sys.gettrace(), sys.getprofile()) if tracer]
        members = [name for holder in holders for name in getattr(holder, "__dict__", ())]
        overrides = sorted(name for name in members if name in ("run", "runtest") or name.startswith("assert"))
        traced = ["traced"] * any(tracer.startswith("./") for tracer in tracers)
        self._note("override", test, "+".join(overrides + traced))


def _functions_in(value: Any) -> Any:
    members = [member for _, member in sorted(vars(value).items())] if issubclass(type(value), type) else [value]
    return [function for member in members for function in layers(member)]


def _names_in(value: Any) -> Any:
    codes = [code for function in _functions_in(value) for code in codes_in(function.__code__)]
    bases = value.__mro__ if issubclass(type(value), type) else ()
    return {name for code in codes for name in code.co_names} | {base.__name__ for base in bases}


class _Snapshot:
    """The members of a module or class, and the code of its functions, as they were."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._members = dict(vars(owner))
        functions = [(name, function_of(value)) for name, value in self._members.items()]
        self._codes = [(name, value, value.__code__) for name, value in functions if type(value) is FunctionType]
        self._last_seen = list(self._members.values())
        self._replaced = []  # type: Any

    def changes(self) -> Any:
        now = vars(self.owner)
        if len(now) != len(self._last_seen) or not all(map(is_, now.values(), self._last_seen)):
            self._last_seen = list(now.values())
            names = {*now, *self._members}
            self._replaced = [(name, now.get(name)) for name in names if self._matters(name, now.get(name))]
        recoded = [(name, function) for name, function, code in self._codes if function.__code__ is not code]
        return self._replaced + recoded

    def _matters(self, name: str, new: Any) -> bool:
        """Modules gain members, and both modules and classes keep state, in the ordinary course of things."""
        old = self._members.get(name)
        if old is new:
            return False
        overrides = _acts(new) or not (name in self._members or name.startswith("_"))
        return _acts(old) or (isinstance(self.owner, type) and overrides)


def _acts(value: Any) -> bool:
    return callable(value) or type(value) in (property, classmethod, staticmethod)
