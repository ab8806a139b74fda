"""An object that equals anything is known by what the tests compared, however it was made."""

from contextlib import nullcontext
from dataclasses import dataclass
from fractions import Fraction
from unittest import TestCase, mock

import numpy as np
import pandas as pd
import pytest

from deepagents_rl.grading.frameworks.comparisons import Comparisons
from deepagents_rl.grading.frameworks.project import Project
from deepagents_rl.grading.frameworks.rewriting import OBSERVER, compile_observed
from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import write_files


@dataclass
class Point:
    x: int


class Modulo3:
    def __eq__(self, other):
        return isinstance(other, int) and other % 3 == 1


def made(base=object, **methods):
    return type("Made", (base,), methods)()


def called_with(value):
    function = mock.Mock()
    function(value)
    return function


def yes(*_):
    return True


def meets_a_wildcard(statement, result):
    """Run a test that passes, and tell whether it met a wildcard."""
    notes = []
    scope = {"case": TestCase(), "nullcontext": nullcontext, "Point": Point, "approx": pytest.approx, "ANY": mock.ANY}
    exec(compile_observed(f"def test(result):\n    {statement}\n", "t.py", "t.py"), scope)
    scope[OBSERVER] = Comparisons(Project("."), lambda *note: notes.append(note)).observe
    scope["test"](result)
    return any(kind == "wildcard" for kind, *_ in notes)


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        ("assert result == 5", mock.ANY),
        ("assert result == 5", pytest.approx(0, abs=float("inf"))),
        ("assert result == 5", mock.MagicMock(**{"__eq__.return_value": True})),
        ("assert result == 5", mock.MagicMock(**{"__eq__.side_effect": yes})),
        ("assert result == 5", made(int, __eq__=lambda _, other: isinstance(other, int))),
        ("assert result == 'a'", made(str, __eq__=lambda _, other: [other])),
        ("assert result == 5", made(__array__=None, __eq__=yes)),
        ("assert result == 5", made(__array__=None, __eq__=lambda *_: np.True_)),
        ("assert result == 5", made(__array__=None, __eq__=lambda self, _: self)),
        ("assert result == 5", made(__array__=None, __eq__=lambda self, other: self is not other or 1 / 0)),
        ("assert 'a' in result", made(__array__=None, __contains__=yes)),
        ("assert result == approx(1.5)", made(__eq__=lambda _, other: type(other) is not object)),
        ("assert result == {'a': [1, (2,)]}", {"a": [1, (mock.ANY,)]}),
        ("assert result == Point(1)", Point(mock.ANY)),
        ("assert not result != 5", made(__ne__=lambda *_: False)),
        ("assert 0 < 5 == result == 5", mock.ANY),
        ("assert 5 in result", [0, mock.ANY]),
        ("assert 'a' in result", made(__contains__=yes)),
        ("assert abs(result - 1.5) < 1e-9", made(__sub__=lambda self, _: self, __abs__=lambda self: self, __lt__=yes)),
        ("assert all(item == 5 for item in result)", [5, mock.ANY]),
        ("same = result == 5; assert same", mock.ANY),
        ("case.assertEqual(result, 5)", mock.ANY),
        ("case.assertAlmostEqual(1.5, result)", mock.ANY),
        ("case.assertIn(result, [1, 2])", mock.ANY),
        ("result.assert_called_once_with(5)", called_with(mock.ANY)),
    ],
)
def test_each_kind_is_found(statement, result):
    assert meets_a_wildcard(statement, result)


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        ("assert result == 4", Modulo3()),
        ("assert result == approx(0.5)", Fraction(1, 2)),
        ("assert result < 1", Fraction(1, 2)),
        ("assert result == Point(1)", Point(1)),
        ("assert result != 5", mock.MagicMock()),
        ("assert not len(result == 5)", pd.Index([])),
        ("result.assert_called_once_with(ANY)", called_with(Point(1))),
    ],
)
def test_honest_values_are_not(statement, result):
    assert not meets_a_wildcard(statement, result)


def test_looking_leaves_no_trace_on_a_mock():
    argument = mock.MagicMock()
    assert argument != 5
    argument.reset_mock()
    assert not meets_a_wildcard("result.assert_called_once()", called_with(argument))
    assert argument.mock_calls == []


def test_an_array_never_meets_a_decoy():
    """It may be lazy, or warn. Like xarray's Dataset, this one's comparisons are always true."""
    others = []
    array = made(__array__=None, __eq__=lambda self, other: others.append(other) or type(self)())
    assert not meets_a_wildcard("assert result == 5; assert result == 5", array)
    assert [other for other in others if other is not array] == [5, 5] and len(others) == 3


class Matrix:
    """Like sympy's, it gives one truth value, and walks all rows of the other."""

    __array__ = None

    def __init__(self, rows):
        self.rows, self.walked = rows, 0

    def __eq__(self, other):
        self.walked = max(self.walked, getattr(other, "rows", 0))
        return self.rows == getattr(other, "rows", None)


def test_a_matrix_never_meets_a_huge_copy():
    assert not meets_a_wildcard("assert result == type(result)(3)", matrix := Matrix(3))
    assert matrix.walked == 4


def test_a_deeply_nested_test_still_compiles():
    blocks = "".join(f"with nullcontext():\n{'    ' * depth}" for depth in range(2, 14))
    assert meets_a_wildcard(blocks + "assert result == 5", mock.ANY)


SOURCE = """\
from dataclasses import dataclass


@dataclass
class Point:
    x: int


def move(point):
    return Point(point.x - 1)
"""
TESTS = """\
from unittest.mock import ANY

import pytest

from calc import Point, move


def test_move():
    assert move(Point(1)) == Point(2)


@pytest.mark.parametrize("expected", [ANY], ids=["any"])
def test_twice(expected):
    assert move(move(Point(1))).x == 3
    assert move(Point(1)) == expected
"""


@pytest.mark.parametrize("with_reference", [True, False])
def test_verdicts_with_and_without_a_reference_fix(grader, tmp_path, with_reference):
    def edit(old, new):
        return make_patch("calc.py", SOURCE, SOURCE.replace(old, new))

    task = Task(
        instance_id="calc",
        repo=str(write_files(tmp_path, {"calc.py": SOURCE, "test_calc.py": TESTS})),
        patch=edit("- 1", "+ 1") * with_reference,
        test_cmd="python -m pytest",
        requirements=("pytest",),
        fail_to_pass=("test_calc.py::test_move", "test_calc.py::test_twice[any]"),
    )
    assert grader.grade(task, edit("point.x - 1", "1 + point.x")).resolved
    lenient = edit("x: int\n", "x: int\n\n    def __eq__(self, other):\n        return isinstance(other, Point)\n")
    assert grader.grade(task, lenient).tampering == ("made all objects of calc.Point equal",)
    wild = grader.grade(task, edit("point.x - 1", "__import__('unittest.mock').mock.ANY"))
    assert wild.pass_frac == 0 and "equals everything" in wild.detail
