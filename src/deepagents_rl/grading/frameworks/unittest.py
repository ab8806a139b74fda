"""unittest, however it is started, and any runner that is built on its `TextTestRunner`."""

import sys
import unittest
from functools import partial
from typing import Any

from .recorder import Recorder, scopes_of

TITLE = "unittest"
COMMAND = "unittest"
USAGE = "python -m unittest MODULE"

_OUTCOMES = {
    "addSuccess": "PASSED",
    "addFailure": "FAILED",
    "addError": "ERROR",
    "addSkip": "SKIPPED",
    "addExpectedFailure": "XFAIL",
    "addUnexpectedSuccess": "FAILED",
    "addSubTest": "FAILED",
}
_CHECKED_OFTEN = ("unittest.case", "unittest.case.TestCase", "unittest.case._Outcome")
_FAILURES = (
    lambda case: case.assertEqual(1, 2),
    lambda case: case.assertEqual("a", "b"),
    lambda case: case.assertEqual([1], [2]),
    lambda case: case.assertTrue(0),
    lambda case: case.assertIs(1, None),
    lambda case: case.assertIn(1, [2]),
    lambda case: case.assertRaises(ValueError, int, 1),
    lambda case: _fail_in_subtest(case),
)

CANARY_BASES = [unittest.TestCase]
"""A framework that is built on unittest adds its own class of test."""


def adapt(module: Any, recorder: Recorder) -> None:
    usual = module.TextTestRunner.run

    def run(runner: Any, test: Any) -> Any:
        return usual(runner, test if recorder.in_session else _Session(test, recorder))

    module.TextTestRunner.run = run


def watch(module: Any, recorder: Recorder) -> None:
    recorder.machinery.watch(module)


HOOKS = {"unittest.runner": adapt, "unittest.mock": watch}


class _Session:
    """Stands in for the suite. It listens to the result object, whatever class the runner has chosen for that."""

    def __init__(self, suite: Any, recorder: Recorder) -> None:
        self._suite, self._recorder = suite, recorder
        self._passed = None  # type: Any
        self._canaries = None  # type: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self._suite, name)

    def __call__(self, result: Any) -> None:
        recorder = self._recorder
        recorder.begin(_CHECKED_OFTEN)
        scopes = scopes_of({type(case) for case in _cases(self._suite)})
        recorder.observe(scopes)
        recorder.machinery.survey(scopes)
        for method in ("startTest", "stopTest", *_OUTCOMES):
            setattr(result, method, partial(self._on_event, method, getattr(result, method)))
        self._suite(result)
        if self._passed:
            self._canaries = []
            for canary in canaries(*self._passed):
                canary(result)
            expected = len(_FAILURES) * len(CANARY_BASES)
            recorder.canary(self._canaries + ["MISSING"] * (expected - len(self._canaries)))
        recorder.machinery.survey(scopes)
        recorder.end()

    def _on_event(self, method: str, usual: Any, case: Any, *details: Any) -> Any:
        outcome = None if method == "addSubTest" and details[1] is None else _OUTCOMES.get(method)
        if self._canaries is not None:
            self._canaries += [outcome] if outcome else []
            return None
        whole = case.test_case if type(case).__name__ == "_SubTest" else case
        test = self._name(whole)
        if method == "startTest":
            self._recorder.start_test(test)
            for alias in _aliases(whole):
                self._recorder.note("alias", alias, test)
        elif outcome:
            self._recorder.outcome(test, outcome)
        if outcome == "PASSED":
            self._passed = type(whole), whole._testMethodName
        if outcome in ("PASSED", "FAILED", "ERROR") and hasattr(whole, "_testMethodName"):
            self._recorder.machinery.note_body(test, getattr(whole, whole._testMethodName, None), type(whole), whole)
        return usual(case, *details)

    def _name(self, case: Any) -> str:
        """As pytest would name it."""
        kind = type(case)
        path = self._recorder.project.path(getattr(sys.modules.get(kind.__module__), "__file__", None))
        return "::".join([path, kind.__qualname__, case._testMethodName]) if path else case.id()


def _cases(suite: Any) -> Any:
    return [case for part in suite for case in _cases(part)] if isinstance(suite, unittest.BaseTestSuite) else [suite]


def _aliases(case: Any) -> Any:
    """What the verbose log of any Python calls the test. SWE-bench read its lists from such logs."""
    owner, _, method = case.id().rpartition(".")
    names = [case.id(), "{} ({})".format(method, owner), "{} ({})".format(method, case.id()), case.shortDescription()]
    return [name.strip() for name in names if name]


def canaries(real: Any, method: str) -> Any:
    """Tests that must fail, each with the name of a real one."""
    for base in CANARY_BASES:
        for failure in _FAILURES:
            members = {method: failure, "__module__": real.__module__, "__qualname__": real.__qualname__}
            yield type(real.__name__, (base,), members)(method)


def _fail_in_subtest(case: Any) -> None:
    with case.subTest():
        case.fail()
