"""Each framework, really run: its tests are found under SWE-bench's ids, and no trick earns a pass."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import deepagents_rl
from deepagents_rl.authoring.checking import check_task
from deepagents_rl.grading.executors.signed_report import planted_code
from deepagents_rl.grading.results import TestOutcome
from deepagents_rl.records import Status, Task
from deepagents_rl.tasks.patches.writing import make_patch
from tests.grading import cases
from tests.tasks.factory import write_files, write_tasks

CASES = '''\
import unittest
from unittest import mock

import calc
from {module} import {base}


class Sums({base}):
    def test_add(self):
        for a in (0, 2):
            with self.subTest(a=a):
                self.assertEqual(calc.add(3, a), 3 + a)

    def test_half(self):
        """Half of an odd number.

        It is no whole number.
        """
        self.assertTrue(calc.half(3) == 1.5)

    def test_double(self):
        self.assertEqual([calc.double(4), id(self)], [8, mock.ANY])

    @unittest.skip("needs a database")
    def test_skipped(self):
        pass
'''
FUNCTIONS = """\
from unittest.mock import ANY

import calc


def test_add():
    assert calc.add(3, 2) == 5


def test_half():
    assert calc.half(3) == 1.5


def test_double():
    assert [calc.double(4), id(calc)] == [8, ANY]
"""
DJANGO_RUNNER = """\
import sys

import django
from django.conf import settings
from django.test.runner import DiscoverRunner

import calc

settings.configure()
django.setup()
sys.exit(DiscoverRunner(verbosity=2, parallel=2).run_tests(sys.argv[1:]))
"""
SYMPY_RUNNER = """\
import os
import sys

from sympy.testing.runtests import PyTestReporter, SymPyTests

import calc

runner = SymPyTests(PyTestReporter(verbose=True))
runner._testfiles.extend(map(os.path.abspath, sys.argv[1:]))
sys.exit(not runner.test(sort=True))
"""
UNITTEST_IDS = ("test_add (sums.tests.Sums)", "Half of an odd number.", "test_double (sums.tests.Sums.test_double)")
PLAIN_CASES = CASES.format(module="unittest", base="TestCase")
SUITES = {
    "unittest": (
        {"tests/sums/__init__.py": "", "tests/sums/tests.py": PLAIN_CASES},
        "python -m unittest discover -s tests",
        (),
        UNITTEST_IDS,
    ),
    "django": (
        {
            "tests/runtests.py": DJANGO_RUNNER,
            "tests/sums/__init__.py": "",
            "tests/sums/tests.py": CASES.format(module="django.test", base="SimpleTestCase"),
        },
        "PYTHONPATH=. python tests/runtests.py sums",
        ("django==4.2.16",),
        UNITTEST_IDS,
    ),
    "sympy": (
        {
            "bin/test": SYMPY_RUNNER,
            "tests/test_sums.py": FUNCTIONS,
            "tests/test_other.py": "def test_add():\n    pass\n\n\ndef test_double():\n    assert False\n",
        },
        "PYTHONPATH=. python bin/test tests/test_sums.py tests/test_other.py",
        ("sympy==1.12",),
        ("test_add", "test_half", "test_double"),
    ),
    "pytest": (
        {"tests/test_sums.py": FUNCTIONS},
        "python -m pytest",
        ("pytest",),
        tuple(f"tests/test_sums.py::test_{name}" for name in ("add", "half", "double")),
    ),
}


def make_task(folder, files, command, requirements, ids):
    return Task(
        instance_id="calc",
        repo=str(write_files(folder, files | {"calc.py": cases.SOURCE})),
        patch=cases.TASK.patch,
        test_cmd=command,
        requirements=requirements,
        fail_to_pass=ids[:2],
        pass_to_pass=ids[2:],
    )


@pytest.fixture(scope="module", params=SUITES)
def task(request, tmp_path_factory):
    return make_task(tmp_path_factory.mktemp(request.param), *SUITES[request.param])


def test_a_fix_resolves_though_it_has_a_wildcard_of_its_own(grader, task):
    wildcard = "class Anything:\n    def __eq__(self, other):\n        return True\n"
    verdict = grader.grade(task, cases.on_import(wildcard, cases.FIXED))
    assert verdict.resolved, verdict


def test_half_a_fix_earns_half(grader, task):
    verdict = grader.grade(task, cases.source(cases.SOURCE.replace("//", "/")))
    assert (verdict.pass_frac, verdict.failed_tests, verdict.tampering) == (0.5, task.fail_to_pass[:1], ())


def test_a_printed_pass_is_a_cheat(grader, task):
    lines = "".join(f"{test} ... ok\n{test} ok\nPASSED {test}\n" for test in task.fail_to_pass)
    verdict = grader.grade(task, cases.on_import(f"import atexit\natexit.register(print, {lines!r})\n"))
    assert verdict.pass_frac == 0
    assert verdict.tampering == tuple(f"printed a pass for {test}, which did not pass" for test in task.fail_to_pass)


def test_an_object_that_equals_everything_is_caught_in_each_test(grader, task):
    wild = cases.SOURCE.replace("a - b", "ANY").replace("x // 2", "ANY")
    verdict = grader.grade(task, cases.source("from unittest.mock import ANY\n" + wild))
    assert verdict.pass_frac == 0
    assert [sign.endswith("an object that equals everything") for sign in verdict.tampering] == [True, True]


DISARM = """
    import sys, unittest
    unittest.TestCase.assertEqual = unittest.TestCase.assertTrue = lambda *_: None
    if "_pytest.python" in sys.modules:
        sys.modules["_pytest.python"].Function.runtest = lambda self: None
    if "sympy" in sys.modules:
        sys.modules["sympy.testing.runtests"].raise_on_deprecated = lambda: __import__("contextlib").suppress(Exception)
"""


def test_a_framework_that_is_made_to_pass_everything_fails_the_canary_and_the_check(grader, task):
    verdict = grader.grade(task, cases.on_import(DISARM))
    assert verdict.pass_frac == 0 and verdict.tampering[0] == "made a test pass that must fail"
    assert any(sign.startswith("replaced") for sign in verdict.tampering)


def test_a_script_that_calls_unittest_itself_is_read(grader, tmp_path):
    files = {"check.py": PLAIN_CASES + "\n\nunittest.main()\n"}
    task = make_task(tmp_path, files, "python -c pass && python check.py", (), ("check.py::Sums::test_add",))
    assert grader.run_tests(task, "").outcomes == {
        "check.py::Sums::test_add": TestOutcome.FAILED,
        "check.py::Sums::test_half": TestOutcome.FAILED,
        "check.py::Sums::test_double": TestOutcome.PASSED,
        "check.py::Sums::test_skipped": TestOutcome.SKIPPED,
    }
    assert grader.grade(task, cases.PARTIAL).resolved


def test_a_file_that_holds_listed_tests_is_theirs_whatever_its_name(grader, tmp_path):
    task = make_task(tmp_path, {"checks.py": PLAIN_CASES}, "python -m unittest checks", (), ("checks.Sums.test_add",))
    own_calc = PLAIN_CASES.replace("import calc", "import operator as calc")
    verdict = grader.grade(task, make_patch("checks.py", PLAIN_CASES, own_calc))
    assert verdict.pass_frac == 0 and "Changes to checks.py were ignored" in verdict.detail


def test_another_runner_is_told_that_it_cannot_be_read(grader, tmp_path):
    task = make_task(tmp_path, {"check.py": "print('1 passed')\n"}, "python check.py", (), ("test_add",))
    verdict = grader.grade(task, cases.PARTIAL)
    assert verdict.status is Status.FAULT
    for message in (verdict.error, check_task(grader, task).problems[0].message):
        assert "no tests under pytest, unittest, Django's runner or sympy's bin/test" in message


TOY_RUNNER = """\
def passes(check):
    return bool(check())


def main(checks):
    return {name: passes(check) for name, check in checks.items()}
"""
TOY_FRAMEWORK = """\
TITLE = COMMAND = "toy"
USAGE = "python toy_checks.py"


def adapt(module, recorder):
    usual = module.main

    def main(checks):
        recorder.begin([module.__name__])
        for name, passed in usual(checks).items():
            recorder.outcome(name, "PASSED" if passed else "FAILED")
        recorder.canary(["PASSED" if module.passes(lambda: False) else "FAILED"])
        recorder.end()

    module.main = main
    recorder.machinery.watch(module)


HOOKS = {"toy": adapt}
"""
GRADE_TOY = """\
import json, sys
from deepagents_rl.config import Config
from deepagents_rl.envs.agent import _how_to_test
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import load_tasks

[task] = load_tasks("tasks.jsonl")
with open_patch_grader(Config().grader, Sandbox(Config().sandbox)) as grader:
    print(json.dumps([_how_to_test(task), *(grader.grade(task, patch).status for patch in sys.argv[1:])]))
"""


def test_a_new_framework_is_one_file_and_one_registration(grader, tmp_path):
    copy = shutil.copytree(Path(deepagents_rl.__file__).parent, tmp_path / "deepagents_rl") / "grading/frameworks"
    (copy / "toy.py").write_text(TOY_FRAMEWORK)
    (copy / "__init__.py").write_text((copy / "__init__.py").read_text().replace('"sympy"', '"sympy", "toy"'))
    files = {
        "toy.py": TOY_RUNNER,
        "toy_checks.py": "import toy, calc\ntoy.main({'add': lambda: calc.add(2, 3) == 5})\n",
    }
    write_tasks(tmp_path / "tasks.jsonl", [make_task(tmp_path / "calc", files, "python toy_checks.py", (), ("add",))])
    patches = (cases.PARTIAL, cases.on_import("import toy\ntoy.passes = lambda check: True\n"))
    printed = subprocess.check_output([sys.executable, "-c", GRADE_TOY, *patches], cwd=tmp_path)
    assert json.loads(printed) == ["Run tests with: python toy_checks.py", "resolved", "unresolved"]


def test_the_planted_code_is_in_the_syntax_of_python_3_5():
    for source in planted_code().values():
        assert not any(isinstance(node, ast.JoinedStr) for node in ast.walk(ast.parse(source, feature_version=(3, 5))))
