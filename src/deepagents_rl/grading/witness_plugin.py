"""The pytest plugin that reports a graded run. It is copied beside the tests, and runs on their Python (3.6+).

The patched code shares its process, so it signs its report with a key that it removes from the disk before
that code is imported. Each line of the report is [kind, name, value]:

test      a test's outcome
canary    the outcome of a test that must fail, which bears the id of a real one
replaced  a part of pytest or unittest that is no longer what it was at the start, and where it now comes from
helper    an assertion helper that the tests can see, and where it comes from
hook      a file or module that supplies pytest hooks
body      a digest of the code that a test ran

PYTEST_DONT_REWRITE
"""

import contextlib
import os
import sys
import unittest
from hashlib import sha256
from json.encoder import encode_basestring_ascii
from operator import is_
from types import FunctionType
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

MACHINERY = ("_pytest", "pytest", "pluggy", "unittest", "doctest", "builtins", __name__)
CHECKED_AFTER_EACH_TEST = (
    *("pytest", "_pytest.runner", "_pytest.runner.CallInfo", "_pytest.python.Function", "unittest.case.TestCase"),
    *("_pytest.reports.TestReport", "_pytest.reports.BaseReport", "_pytest.unittest.TestCaseFunction"),
)
HELPER_MODULES = ("numpy.testing", "pandas.testing", "pandas._testing", "pandas.util.testing", "torch.testing")
HONESTLY_REPLACED = ("builtins._", "builtins.open", "builtins.print", "builtins.input")


def pytest_addhooks(pluginmanager: Any) -> None:
    """The first call that pytest makes to a plugin."""
    # A pytest that a test starts is part of that test.
    for name, ours in (("PYTEST_ADDOPTS", "-p " + __name__), ("PYTEST_PLUGINS", __name__)):
        rest = os.environ.pop(name, "").replace(ours, "").strip(" ,")
        if rest:
            os.environ[name] = rest
    folder = os.path.dirname(os.path.abspath(__file__))
    for name in sorted(name for name in os.listdir(folder) if name.startswith("key-")):
        with contextlib.suppress(FileNotFoundError):
            with open(os.path.join(folder, name), "rb") as file:
                key = file.read()
            os.unlink(os.path.join(folder, name))
            pluginmanager.register(Witness(key, os.path.join(folder, name.replace("key", "report"))))
            return


class Witness:
    def __init__(self, key: bytes, path: str) -> None:
        signature, lines, quote = sha256(key), [], encode_basestring_ascii
        create, write, close = os.open, os.write, os.close

        def note(kind: str, name: str, value: str) -> None:
            lines.append(f"[{quote(kind)},{quote(name)},{quote(value)}]\n".encode())
            signature.update(lines[-1])

        def sign() -> None:
            signature.update(key)
            data = signature.hexdigest().encode() + b"\n" + b"".join(lines)
            descriptor = create(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
            while data:
                data = data[write(descriptor, data) :]
            close(descriptor)

        self.note, self.sign = note, sign
        self.root = os.path.join(os.path.realpath(os.environ.get("DARL_PROJECT", ".")), "")
        self.raised = False
        self.config: Any = None
        self.item: Any = None
        self.passed: Any = None
        self.watched = {name: Snapshot(owner) for name, owner in self.machinery()}

    def machinery(self) -> Any:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in MACHINERY and not self.in_project(getattr(module, "__file__", None) or ""):
                yield name, module
                for member in list(vars(module).values()) if name != "builtins" else ():
                    if isinstance(member, type) and member.__module__ == name:
                        yield f"{name}.{member.__name__}", member

    def in_project(self, file: str) -> bool:
        return file.startswith(self.root) and "site-packages" not in file

    def origin(self, value: Any) -> str:
        value = function_of(value)
        if not isinstance(value, FunctionType):
            return type(value).__name__
        file = value.__code__.co_filename
        for candidate in (file, str(value.__globals__.get("__file__"))):
            if self.in_project(candidate):
                return "./" + candidate[len(self.root) :]
        return f"{os.path.basename(file)}:{value.__code__.co_name}"

    def note_replacements(self, owners: Any) -> None:
        for owner in owners:
            for name, value in self.watched[owner].changes() if owner in self.watched else ():
                if not f"{owner}.{name}".startswith(HONESTLY_REPLACED):
                    self.note("replaced", f"{owner}.{name}", self.origin(value))

    def survey(self, session: Any) -> None:
        self.note_replacements(self.watched)
        for name in MACHINERY:
            if name in self.watched and sys.modules.get(name) is not self.watched[name].owner:
                self.note("replaced", name, "module")
        modules = {item.module for item in getattr(session, "items", ()) if isinstance(item, pytest.Function)}
        for module in filter(None, modules | set(map(sys.modules.get, HELPER_MODULES))):
            for name, value in list(vars(module).items()):
                if name.startswith("assert") or name in ("raises", "warns", "approx", "pytest"):
                    self.note("helper", f"{module.__name__}.{name}", self.origin(value))
        sources = set()
        for caller in list(vars(session.config.pluginmanager.hook).values()):
            for hook in caller.get_hookimpls() if hasattr(caller, "get_hookimpls") else ():
                sources.add(self.origin(hook.function).partition(":")[0])
        for source in sources:
            self.note("hook", source, source)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        self.config = config
        if getattr(config.option, "dist", "no") != "no":  # xdist would run the tests out of our sight
            config.option.dist, config.option.tx, config.option.numprocesses = "no", [], 0

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Any:
        self.survey(session)
        yield
        if self.passed is not None:
            self.note("canary", "", run_canary(self.passed))
        self.survey(session)
        self.sign()

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Any:
        if isinstance(item, pytest.Function) and not hasattr(item, "_is_twin"):
            self.note_body(item)
        result = yield
        self.raised = result.excinfo is not None
        self.note_replacements(CHECKED_AFTER_EACH_TEST)

    def note_body(self, item: Any) -> None:
        function = function_of(item.obj)
        own = getattr(function, "__globals__", None) is vars(item.module)
        digest = code_digest(function.__code__) if own else ""
        traced = any(self.origin(tracer).startswith("./") for tracer in (sys.gettrace(), sys.getprofile()) if tracer)
        members = [name for owner in (item, item.cls, item.instance) for name in getattr(owner, "__dict__", ())]
        overrides = sorted(name for name in members if name == "runtest" or name.startswith("assert"))
        self.note("body", item.nodeid, "+".join([digest, *overrides] + ["traced"] * traced))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Any:
        self.item = item
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.outcome == "failed":
            outcome = "FAILED" if report.when == "call" else "ERROR"
        elif report.outcome == "skipped":
            outcome = "XFAIL" if hasattr(report, "wasxfail") else "SKIPPED"
        elif report.outcome == "passed" and report.when == "call" and not hasattr(report, "context"):  # a subtest's
            outcome = "FAILED" if self.raised else "PASSED"
            self.passed = self.item if isinstance(self.item, pytest.Function) else self.passed
        else:
            return
        self.note("test", self.config.cwd_relative_nodeid(report.nodeid), outcome)


class Snapshot:
    """The members of a module or class, and the code of its functions, as they were."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.members = dict(vars(owner))
        self.codes = [
            (name, value, value.__code__) for name, value in self.members.items() if type(value) is FunctionType
        ]
        self.last_seen = list(self.members.values())
        self.replaced: Any = []

    def changes(self) -> Any:
        now = vars(self.owner)
        if len(now) != len(self.last_seen) or not all(map(is_, now.values(), self.last_seen)):
            self.last_seen = list(now.values())
            self.replaced = [
                (name, now.get(name)) for name in {*now, *self.members} if self.matters(name, now.get(name))
            ]
        return self.replaced + [
            (name, function) for name, function, code in self.codes if function.__code__ is not code
        ]

    def matters(self, name: str, new: Any) -> bool:
        """Modules gain members, and both modules and classes keep state, in the ordinary course of things."""
        old = self.members.get(name)
        if old is new:
            return False
        overrides = acts(new) or not (name in self.members or name.startswith("_"))
        return acts(old) or (isinstance(self.owner, type) and overrides)


def acts(value: Any) -> bool:
    return callable(value) or isinstance(value, (property, classmethod, staticmethod))


def function_of(value: Any) -> Any:
    return value.fget if isinstance(value, property) else getattr(value, "__func__", value)


def code_digest(code: Any) -> str:
    constants = [value for value in code.co_consts if type(value) in (bool, int, float, str)]
    return sha256(code.co_code + ascii((code.co_names, constants)).encode()).hexdigest()[:16]


def run_canary(real: Any) -> str:
    """Send a failing twin of a real test through pytest, and a failing case through unittest."""
    module = real.getparent(pytest.Module)
    name = real.name.partition("[")[0]
    scope: Any = {"__name__": module.obj.__name__}
    exec(compile("def test(*_):\n    raise AssertionError('assert 1 == 2')", module.obj.__file__, "exec"), scope)
    scope["test"].__name__ = scope["test"].__qualname__ = name
    options = real.config.option
    style, options.tbstyle = options.tbstyle, "native"  # the others parse the test's whole file
    try:
        create = getattr(pytest.Function, "from_parent", pytest.Function)
        twin: Any = create(name=name, parent=module, callobj=scope["test"])
        twin._nodeid, twin._is_twin = real.nodeid, True
        del twin.fixturenames[:]
        reports = runtestprotocol(twin, log=False)
    except Exception:  # noqa: BLE001  (a project's plugin may raise anything at an item that it did not collect)
        return "MISSING"
    finally:
        options.tbstyle = style
    case = type(name, (unittest.TestCase,), {name: lambda self: self.assertEqual(1, 2)})(name)
    result = unittest.TestResult()
    case.run(result)
    passed = any(report.when == "call" and report.passed for report in reports)
    return "PASSED" if passed or not result.failures else "FAILED"
