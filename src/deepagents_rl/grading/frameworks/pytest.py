"""pytest 4.4 or later, however it is started. It may itself be the project under test."""

import sys
import unittest
from typing import Any

from .project import source_digest
from .recorder import Recorder, scopes_of
from .rewriting import OBSERVER, compile_observed
from .unittest import canaries

TITLE = "pytest"
COMMAND = "pytest"
USAGE = "python -m pytest -q FILE -k NAME"

_CHECKED_OFTEN = (
    *("pytest", "_pytest.runner", "_pytest.runner.CallInfo", "_pytest.python.Function", "unittest.case.TestCase"),
    *("_pytest.reports.TestReport", "_pytest.reports.BaseReport", "_pytest.unittest.TestCaseFunction"),
)


def adapt(module: Any, recorder: Recorder) -> None:
    usual = module.get_config

    def get_config(*arguments: Any, **options: Any) -> Any:
        config = usual(*arguments, **options)
        if not recorder.in_session:
            config.pluginmanager.register(_Plugin(config, recorder))
        return config

    module.get_config = get_config


HOOKS = {"_pytest.config": adapt}


def _hook(**options: bool) -> Any:
    """`pytest.hookimpl`, which cannot be imported yet."""

    def mark(function: Any) -> Any:
        function.pytest_impl = options
        return function

    return mark


class _Plugin:
    """It is registered before any plugin of the project's."""

    def __init__(self, config: Any, recorder: Recorder) -> None:
        self._config, self._recorder = config, recorder
        self._pytest, self._runner = __import__("pytest"), sys.modules["_pytest.runner"]
        self._raised = self._in_canary = self._collected = False
        self._item = self._passed = None  # type: Any
        self._observe_rewritten_files(sys.modules["_pytest.assertion.rewrite"])
        recorder.machinery.watch_packages("_pytest", "pytest", "pluggy")
        recorder.begin(_CHECKED_OFTEN)

    def _observe_rewritten_files(self, rewrite: Any) -> None:
        """Add our changes to pytest's own, so that its messages stay as they are and its cache holds both."""
        path_of, read_cached = self._recorder.project.path, rewrite._read_pyc
        if path_of(rewrite.__file__):  # pytest is the project, so honest patches may compile the tests differently
            self._recorder.machinery.digest = source_digest

        def compile_test(tree: Any, file: str, mode: str, **options: Any) -> Any:
            if self._collected or not path_of(file):
                return compile(tree, file, mode, **options)
            return compile_observed(tree, file, path_of(file), mode)

        def read_if_observed(source: Any, *arguments: Any, **options: Any) -> Any:
            code = read_cached(source, *arguments, **options)
            return (
                code if not code or self._collected or OBSERVER in code.co_names or not path_of(str(source)) else None
            )

        rewrite.compile, rewrite._read_pyc = compile_test, read_if_observed

    @_hook(tryfirst=True)
    def pytest_configure(self, config: Any) -> None:
        if getattr(config.option, "dist", "no") != "no":  # xdist would run the tests out of our sight
            config.option.dist, config.option.tx, config.option.numprocesses = "no", [], 0

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            file = self._config.cwd_relative_nodeid(report.nodeid)
            self._recorder.outcome(file, "ERROR" if report.failed else "SKIPPED")

    @_hook(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Any:
        functions = [item for item in getattr(session, "items", ()) if isinstance(item, self._pytest.Function)]
        scopes = [vars(module) for module in {item.module for item in functions} if module]
        scopes = list({id(scope): scope for scope in scopes + scopes_of({i.cls for i in functions if i.cls})}.values())
        self._recorder.observe(scopes)
        self._survey(scopes)
        self._collected = True
        yield
        if self._passed is not None:
            self._recorder.canary(self._run_canaries(self._passed))
        self._survey(scopes)
        self._recorder.end()

    def _survey(self, scopes: Any) -> None:
        self._recorder.machinery.survey(scopes)
        for caller in list(vars(self._config.pluginmanager.hook).values()):
            for hook in caller.get_hookimpls() if hasattr(caller, "get_hookimpls") else ():
                source = self._recorder.project.origin(hook.function).partition(":")[0]
                self._recorder.note("hook", source, source)

    @_hook(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: Any) -> Any:
        if not self._in_canary:
            test = self._config.cwd_relative_nodeid(item.nodeid)
            self._recorder.start_test(test)
            if isinstance(item, self._pytest.Function):
                self._recorder.machinery.note_body(test, item.obj, item, item.cls, item.instance)
        result = yield
        self._raised = result.excinfo is not None
        self._recorder.machinery.check(_CHECKED_OFTEN)

    @_hook(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any) -> Any:
        self._item = item
        yield

    @_hook(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.outcome == "failed":
            outcome = "FAILED" if report.when == "call" else "ERROR"
        elif report.outcome == "skipped":
            outcome = "XFAIL" if hasattr(report, "wasxfail") else "SKIPPED"
        elif report.outcome == "passed" and report.when == "call" and not hasattr(report, "context"):  # a subtest's
            outcome = "FAILED" if self._raised else "PASSED"
            self._passed = self._item if isinstance(self._item, self._pytest.Function) else self._passed
        else:
            return
        self._recorder.outcome(self._config.cwd_relative_nodeid(report.nodeid), outcome)

    def _run_canaries(self, real: Any) -> Any:
        """Send a failing twin of a real test through pytest, and failing cases through unittest."""
        module, name = real.getparent(self._pytest.Module), real.name.partition("[")[0]
        scope = {"__name__": module.obj.__name__}  # type: Any
        exec(compile("def test(*_):\n    raise AssertionError('assert 1 == 2')", module.obj.__file__, "exec"), scope)
        scope["test"].__name__ = scope["test"].__qualname__ = name
        options, self._in_canary = self._config.option, True
        style, options.tbstyle = options.tbstyle, "native"  # the others parse the test's whole file
        try:
            create = getattr(self._pytest.Function, "from_parent", self._pytest.Function)
            twin = create(name=name, parent=module, callobj=scope["test"])
            twin._nodeid = real.nodeid
            del twin.fixturenames[:]
            reports = self._runner.runtestprotocol(twin, log=False)
        except Exception:  # noqa: BLE001  (a project's plugin may raise anything at an item that it did not collect)
            return []
        finally:
            options.tbstyle = style
        outcomes = ["PASSED" if any(report.when == "call" and report.passed for report in reports) else "FAILED"]
        for case in canaries(real.cls or unittest.TestCase, name):
            result = unittest.TestResult()
            case.run(result)
            outcomes.append("PASSED" if result.wasSuccessful() else "FAILED")
        return outcomes
