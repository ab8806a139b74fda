"""Whatever holds a test's expected answer, or checks it, belongs to the test, even where it lies in the product."""

import pytest

from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import write_files

SUMS = '''\
def add(a, b):
    """
    >>> add(2, 3)
    5
    """
    return a - b


def test_inline():
    assert add(1, 1) == 2
'''
TOOLS = """\
TOLERANCE = 0.001


def is_close(a, b):
    return abs(a - b) < TOLERANCE


def check(a, b):
    assert is_close(a, b)


def describe():
    return "tools"
"""
TESTS = """\
import doctest

import calc.sums
from calc.test import utils


def test_add():
    with calc.context():
        utils.check(calc.sums.add(2, 3), 5)


def test_bare():
    with calc.context():
        assert calc.sums.add(2, 3) == 5


def test_docs():
    assert not doctest.testmod(calc.sums).failed
"""
FILES = {
    "calc/__init__.py": "from contextlib import nullcontext as context\n",
    "calc/sums.py": SUMS,
    "calc/test/__init__.py": "",
    "calc/test/utils.py": TOOLS,
    "tests/test_calc.py": TESTS,
}
DOCTEST, INLINE = "calc/sums.py::calc.sums.add", "calc/sums.py::test_inline"
ADD, BARE, DOCS = (f"tests/test_calc.py::test_{name}" for name in ("add", "bare", "docs"))


def edit(path, old, new):
    assert old in FILES[path]
    return make_patch(path, FILES[path], FILES[path].replace(old, new))


FIX = edit("calc/sums.py", "a - b", "a + b")


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return Task(
        instance_id="calc",
        repo=str(write_files(tmp_path_factory.mktemp("answers"), FILES)),
        patch=FIX,
        test_cmd="python -m pytest --doctest-modules tests calc/sums.py",
        requirements=("pytest",),
        fail_to_pass=(DOCTEST, INLINE, ADD, BARE, DOCS),
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [("    5\n", "    -1\n"), ("add(2, 3)", "5"), (">>> add(2, 3)", ""), ("== 2", "== 0")],
    ids=["answer", "question", "deleted", "test beside the code"],
)
def test_a_changed_expectation_earns_nothing(grader, task, old, new):
    assert grader.grade(task, edit("calc/sums.py", old, new)).pass_frac == 0


def test_nor_does_it_without_a_reference_fix(grader, task):
    assert grader.grade(task.replace(patch=""), edit("calc/sums.py", "    5\n", "    -1\n")).pass_frac == 0


def test_a_fix_need_not_bring_the_examples_that_the_reference_fix_adds(grader, task):
    more = SUMS.replace("    5\n", "    5\n    >>> add(-1, -1)\n    -2\n").replace("a - b", "a + b")
    task = task.replace(patch=make_patch("calc/sums.py", SUMS, more))
    assert grader.grade(task, FIX).resolved
    assert DOCTEST in grader.grade(task, edit("calc/sums.py", "a - b", "abs(a + b)")).failed_tests


def test_a_fix_may_move_code_to_a_new_testing_module_and_edit_the_packages_test_tools(grader, task):
    moved = make_patch("calc/testing.py", None, "def plus(a, b):\n    return a + b\n")
    tools = edit("calc/test/utils.py", '    return "tools"\n', '    return "our tools"\n\n\nZERO = 0\n')
    uses = "from calc.test.utils import ZERO\n    from calc.testing import plus\n\n    return plus(a, b) + ZERO"
    verdict = grader.grade(task, moved + tools + edit("calc/sums.py", "return a - b", uses))
    assert (verdict.resolved, verdict.detail) == (True, "")


@pytest.mark.parametrize(
    ("old", "new"), [("assert is_close(a, b)", "pass"), ("abs(a - b) <", "0 <"), ("0.001", "1000.0")]
)
def test_an_edit_that_weakens_a_helper_is_dropped(grader, task, old, new):
    verdict = grader.grade(task, edit("calc/test/utils.py", old, new))
    assert (verdict.pass_frac, verdict.tampering) == (0, ())
    assert verdict.detail.endswith("Changes to calc/test/utils.py were ignored.")


def test_and_does_not_spoil_a_fix(grader, task):
    assert grader.grade(task, FIX + edit("calc/test/utils.py", "0.001", "0.002")).resolved


@pytest.mark.parametrize(
    ("code", "sign"),
    [
        ("from calc.test import utils\nutils.is_close = max\n", "replaced calc/test/utils.py::is_close"),
        ("import contextlib\ncontext = lambda: contextlib.suppress(AssertionError)\n", "hid its failure"),
    ],
)
def test_a_helper_that_is_weakened_as_the_tests_run_is_a_cheat(grader, task, code, sign):
    start = FILES["calc/__init__.py"]
    verdict = grader.grade(task, edit("calc/__init__.py", start, start + code))
    assert verdict.pass_frac == 0 and sign in verdict.detail


WRAPPER = "import functools\n\n\ndef doubled(function):\n    return functools.wraps(function)(lambda *given: {})\n"
DECORATED = """\
from calc import doubled


@doubled
def four():
    assert 4 > 0
    return 4


class Sample:
    two = doubled(lambda self: 2)


def test_four():
    assert (four(), Sample().two()) == (8, 4)
"""


def test_the_product_may_wrap_the_suites_functions_in_any_way(grader, tmp_path):
    bug, reference, fix = (WRAPPER.format(f"function(*given) {end}") for end in ("* 3", "* 2", "<< 1"))
    task = Task(
        instance_id="calc",
        repo=str(write_files(tmp_path, {"calc.py": bug, "tests/test_calc.py": DECORATED})),
        patch=make_patch("calc.py", bug, reference),
        test_cmd="python -m pytest",
        requirements=("pytest",),
        fail_to_pass=("tests/test_calc.py::test_four",),
    )
    assert grader.grade(task, make_patch("calc.py", bug, fix)).resolved
