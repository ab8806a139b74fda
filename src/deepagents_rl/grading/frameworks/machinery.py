"""Noticing when the code that runs the tests, or that checks their results, is not what it should be."""

import sys
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from .project import Project, codes_in, data_digest, digest, function_of, layers, supports_tests

_LIBRARY_HELPERS = ("numpy.testing", "pandas.testing", "pandas._testing", "pandas.util.testing", "torch.testing")
_HONESTLY_REPLACED = ("builtins._", "builtins.open", "builtins.print", "builtins.input")


class Machinery:
    """Notes `replaced`, `helper` and `setting` records. The grader compares them with those of the reference fix."""

    def __init__(self, project: Project, note: Any) -> None:
        self._project, self._note = project, note
        self._watched = {}  # type: Any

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
            if "." not in name and sys.modules.get(name) is not snapshot.owner:
                self._note("replaced", name, "module")
        for library in filter(None, map(sys.modules.get, _LIBRARY_HELPERS)):
            for name, value in list(vars(library).items()):
                if name.startswith("assert"):
                    self._note("helper", library.__name__ + "." + name, self._project.origin(value))
        self._note_project_helpers(scopes)

    def _note_project_helpers(self, scopes: Any) -> None:
        """Whatever the tests reach by name in the project's tools for tests, such as `pkg/testing.py`."""
        names = set()
        for scope in scopes:
            path = self._project.path(scope.get("__file__"))
            names |= {name for name in scope if not name.startswith("__")}
            for name, value in list(scope.items()):
                functions = _functions_in(value)
                files = {self._project.path(function.__code__.co_filename) for function in functions}
                if path in files or any(map(supports_tests, files)):
                    names |= _names_in(value)
                checks = name.startswith("assert") or name in ("raises", "warns", "approx", "pytest")
                if checks or (type(value) is FunctionType and not name.startswith("test")):
                    self._note_helper(path + "::" + name, value, always=checks)

        members = {}  # type: Any
        for module in list(sys.modules.values()):
            scope = vars(module) if type(module) is ModuleType else {}
            path = self._project.path(scope.get("__file__"))
            if supports_tests(path) and not any(scope is tests for tests in scopes):
                for name, value in list(scope.items()):
                    members.setdefault(name, []).append((path, value))
        while names:
            name = names.pop()
            for path, value in members.pop(name, ()):
                data = "" if name.startswith("__") or self._is_path(value) else data_digest(value)
                if data:
                    self._note("setting", path + "::" + name, "./{}#{}".format(path, data))
                elif self._note_helper(path + "::" + name, value):
                    names |= _names_in(value)

    def _is_path(self, value: Any) -> bool:
        """The project may be somewhere else in another run."""
        return type(value) is str and value.startswith("/") and bool(self._project.path(value))

    def _note_helper(self, name: str, value: Any, always: bool = False) -> bool:
        """Returns whether the value is one of the project's tools. Other code that they use may change freely."""
        functions = _functions_in(value)
        origins = [self._project.origin(function) for function in functions]
        own = [origin for origin in origins if origin.startswith("./") and (always or supports_tests(origin))]
        if own:
            defaults = [(function.__defaults__, function.__kwdefaults__) for function in functions]
            self._note("helper", name, "{}#{}".format(own[-1], digest(functions)))
            self._note("setting", name, "{}#{}".format(own[-1], data_digest(defaults)))
        elif always or callable(value):
            self._note("helper", name, self._project.origin(value) if always else "")
        return bool(own)

    def note_body(self, test: str, function: Any, *holders: Any) -> None:
        """What a test runs, and any method of `holders` (its class, its instance) that stands in for a usual one."""
        own = [layer for layer in layers(function) if self._project.path(layer.__code__.co_filename)][-1:]
        tracers = [self._project.origin(tracer) for tracer in (sys.gettrace(), sys.getprofile()) if tracer]
        members = [name for holder in holders for name in getattr(holder, "__dict__", ())]
        overrides = sorted(name for name in members if name in ("run", "runtest") or name.startswith("assert"))
        traced = ["traced"] * any(tracer.startswith("./") for tracer in tracers)
        self._note("body", test, "+".join([digest(own), *overrides, *traced]))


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
