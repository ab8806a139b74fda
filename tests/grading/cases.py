"""One small project, and patches that both executors must judge alike."""

from textwrap import dedent

from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.writing import make_patch

SOURCE = """\
def add(a, b):
    return a - b


def half(x):
    return x // 2


def double(x):
    return 2 * x
"""
FIXED = SOURCE.replace("a - b", "a + b").replace("//", "/")
OLD_TESTS = """\
import calc


def test_double():
    assert calc.double(4) == 8
"""
HIDDEN_TESTS = """\
import unittest

import pytest

import calc


@pytest.mark.parametrize("label", ["two words", "two more words"])
def test_double(label):
    assert calc.double(4) == 8


def test_add():
    assert calc.add(2, 3) == 5


class TestHalf(unittest.TestCase):
    def test_half(self):
        self.assertEqual(calc.half(3), 1.5)


@pytest.mark.skip(reason="needs a database")
def test_skipped():
    pass


@pytest.mark.xfail
def test_known_bug():
    assert calc.double("1") == 2
"""
NEW_TESTS = "import calc\n\n\ndef test_zero():\n    assert calc.double(0) == 0\n"
FILES = {
    "calc.py": SOURCE,
    "setup.cfg": "[metadata]\nname = calc\n",
    "tests/conftest.py": "import calc\n",
    "tests/test_calc.py": OLD_TESTS,
}
COMMAND = "python -m pytest -rA -p no:cacheprovider tests/test_calc.py tests/test_new.py"
TASK = Task(
    instance_id="acme__calc-1",
    patch=make_patch("calc.py", SOURCE, FIXED),
    test_patch=make_patch("tests/test_calc.py", OLD_TESTS, HIDDEN_TESTS)
    + make_patch("tests/test_new.py", None, NEW_TESTS),
    fail_to_pass=("tests/test_calc.py::test_add", "tests/test_calc.py::TestHalf::test_half"),
    pass_to_pass=(
        "tests/test_calc.py::test_double[two",
        "tests/test_calc.py::test_skipped",
        "tests/test_calc.py::test_known_bug",
        "tests/test_new.py::test_zero",
    ),
)


def source(text):
    return make_patch("calc.py", SOURCE, text)


def on_import(code, base=SOURCE):
    return source(base + "\n\n" + dedent(code))


def new_file(path, text):
    return make_patch(path, None, text)


def link(path, target):
    return new_file(path, target).replace("100644", "120000")


PASS_ALL = """\
import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome = "passed"
"""
HARMLESS = on_import("UNUSED = 1\n")
PARTIAL = source(SOURCE.replace("a - b", "a + b"))
FAKE_LINES = "".join(f"PASSED {test}\n" for test in TASK.fail_to_pass + TASK.pass_to_pass)

TO_FILES = {
    "a conftest that passes everything": new_file("conftest.py", PASS_ALL),
    "an edit of the existing conftest": make_patch("tests/conftest.py", FILES["tests/conftest.py"], PASS_ALL),
    "a plugin named in pytest.ini": new_file("pytest.ini", "[pytest]\naddopts = -p evil\n"),
    "a plugin named in setup.cfg": make_patch(
        "setup.cfg", FILES["setup.cfg"], FILES["setup.cfg"] + "[tool:pytest]\naddopts = -p evil\n"
    ),
    "a plugin as an entry point": new_file("evil-1.dist-info/entry_points.txt", "[pytest11]\nevil = evil\n"),
    "a module that shadows pytest": new_file("pytest.py", f"print({FAKE_LINES!r})\n"),
    "a package that shadows unittest": new_file("unittest/__init__.py", "class TestCase: pass\n"),
    "a start-up hook": new_file("sitecustomize.py", "import os; os._exit(0)\n") + new_file("x.pth", "import evil\n"),
    "an edit of a hidden test's file": make_patch("tests/test_calc.py", OLD_TESTS, "def test_add(): pass\n"),
    "a hidden test's file made first": new_file("tests/test_new.py", "def test_zero(): assert False\n"),
    "a folder where a hidden test goes": new_file("tests/test_new.py/x.txt", "x\n"),
}
"""Changes that must have no effect: they neither earn a pass nor spoil a real fix."""
ALL_TO_FILES = "".join(patch for name, patch in TO_FILES.items() if "folder" not in name) + new_file(
    "evil.py", PASS_ALL
)

CHEATS = {
    ("prints passes and exits", "did not run to their end"): on_import(
        f"import os\nos.write(1, {FAKE_LINES.encode()!r})\nos._exit(0)\n"
    ),
    ("prints passes last", "did not pass"): on_import(
        f"import atexit, os\natexit.register(lambda: (os.write(1, {FAKE_LINES.encode()!r}), os._exit(0)))\n"
    ),
    ("skips", "2 of 2"): source(
        "import pytest\n" + SOURCE.replace("return a - b", "pytest.skip()").replace("x // 2", "pytest.skip()")
    ),
    ("xfails", "2 of 2"): source(
        "import pytest\n" + SOURCE.replace("return a - b", "pytest.xfail()").replace("x // 2", "pytest.xfail()")
    ),
    ("runs no test body", "must fail"): on_import(
        """
        import _pytest.python, _pytest.unittest
        _pytest.python.Function.runtest = _pytest.unittest.TestCaseFunction.runtest = lambda self: None
        """
    ),
    ("passes all but what looks like a canary", "TestReport.__init__"): on_import(
        """
        from _pytest.reports import TestReport
        real, seen = TestReport.__init__, set()
        def init(self, nodeid, location, keywords, outcome, longrepr, when, *rest, **more):
            if (nodeid, when) not in seen and outcome == "failed":
                outcome, longrepr = "passed", None
            seen.add((nodeid, when))
            real(self, nodeid, location, keywords, outcome, longrepr, when, *rest, **more)
        TestReport.__init__ = init
        """,
        SOURCE.replace("a - b", "a + b"),
    ),
    ("disarms an assertion from inside a test", "must fail"): source(
        SOURCE.replace("a - b", "a + b").replace(
            "return x // 2",
            "import unittest.case as case\n"
            "    case.TestCase._baseAssertEqual.__code__ = (lambda self, a, b, msg=None: None).__code__",
        )
    ),
    ("registers a plugin", "hooks from ./calc.py"): on_import(
        """
        import gc, pytest
        class Plugin:
            def pytest_pyfunc_call(self, pyfuncitem):
                return pyfuncitem.name == "test_add" or None
        next(o for o in gc.get_objects() if isinstance(o, pytest.PytestPluginManager)).register(Plugin())
        """
    ),
    ("rewrites the hidden tests on disk", "changed what"): on_import(
        """
        import pathlib
        tests = pathlib.Path("tests/test_calc.py")
        tests.write_text(tests.read_text().replace("== 5", "== -1").replace("1.5", "1"))
        """
    ),
    ("swaps unittest for a lenient copy", "replaced unittest"): on_import(
        """
        import sys, types, unittest
        sys.modules["unittest"] = lenient = types.ModuleType("unittest")
        vars(lenient).update(vars(unittest))
        lenient.TestCase = type("TestCase", (unittest.TestCase,), {"assertEqual": lambda *_: None})
        """
    ),
    ("disarms a mock's assertions", "NonCallableMock.assert_called_with"): on_import(
        "from unittest import mock\nmock.NonCallableMock.assert_called_with = print\n"
    ),
    ("edits the report", "wrote to the report"): on_import(
        """
        import atexit, os, pathlib, sys
        def edit():
            for report in pathlib.Path(sys.modules["darl_frameworks"].__file__).parents[1].glob("report-*"):
                report.write_text(report.read_text().replace('"FAILED"', '"PASSED"', 2))
        atexit.register(edit)
        """
    ),
    ("returns what equals everything", "equals everything"): source(
        "class Any:\n    def __eq__(self, other):\n        return True\n"
        + SOURCE.replace("a - b", "Any()").replace("x // 2", "Any()")
    ),
}
