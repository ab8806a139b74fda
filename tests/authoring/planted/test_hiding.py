import pytest

from deepagents_rl.authoring.planted.hiding import CopyFinder, hide_tests
from deepagents_rl.authoring.planted.probing import ProbedTest
from deepagents_rl.authoring.planted.statements import statement, symptom
from deepagents_rl.authoring.planted.trials import DraftTask, FailedTest
from deepagents_rl.records import Task
from deepagents_rl.tasks.patches.applying import apply_patch
from tests.authoring.planted.test_bugs import bugs_in
from tests.standins.package_index import tar_gz, zipped
from tests.tasks.factory import write_files

SOURCE = "def total(price, count, shipping):\n    return price * count + shipping\n"
TESTS = """\
def test_kept():
    assert 1


# Says what is tested.
@pytest.mark.parametrize("x", [1])
def test_one(x):
    assert x


class TestAll:
    def test_two(self):
        assert 2

    def test_three(self):
        assert 3
"""


@pytest.fixture
def bug(tmp_path):
    return next(bug for bug in bugs_in(tmp_path, SOURCE) if "price / count" in bug.edits[0].lines[0])


def failing(name, line):
    return ProbedTest(id=f"t.py::{name}", file="t.py", defined_in="t.py", line=line, passed=False, error="", seconds=0)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_failing_tests_leave_and_come_back(tmp_path, newline):
    file = write_files(tmp_path, {"t.py": TESTS.replace("\n", newline)}) / "t.py"
    hidden = hide_tests(tmp_path, [failing("test_one[1]", 5), failing("test_two", 11), failing("test_three", 14)])
    apply_patch(tmp_path, hidden.removal)
    left = "def test_kept():\n    assert 1\n\n\nclass TestAll:\n    pass\n"
    assert file.read_bytes() == left.replace("\n", newline).encode()
    apply_patch(tmp_path, hidden.test_patch)
    assert file.read_bytes() == TESTS.replace("\n", newline).encode()
    assert hidden.sources["t.py::test_two"] == "def test_two(self):\n    assert 2\n"
    assert hide_tests(tmp_path, [failing("test_made_by_a_factory", 1)]) is None


@pytest.mark.parametrize(
    ("path", "text", "gives_away"),
    [
        ("tests/test_a.py", "def expected():\n  return price*count + shipping\n", True),
        ("README.md", f"```\n{SOURCE}```", True),
        ("vendor/a.py", SOURCE, True),
        ("__pycache__/a.cpython-311.pyc", b"\0", True),
        pytest.param("old/a-1.0.whl", zipped({"a.py": SOURCE}), True, id="wheel"),
        pytest.param("old/a-1.0.tar.gz", tar_gz({"a-1.0/a.py": SOURCE.encode()}), True, id="tar"),
        pytest.param("data/cut.tar.gz", tar_gz({"b.py": b"x = 1\n"})[:40], False, id="broken archive"),
        ("b.py", "def other():\n    return price * count + shipping\n", False),
        ("tests/test_a.py", "assert total(2, 3, 1) == 7\n", False),
    ],
)
def test_a_copy_of_the_right_code_is_noticed(tmp_path, bug, path, text, gives_away):
    assert CopyFinder(write_files(tmp_path, {path: text})).give_away(bug) is gives_away


def test_a_statement_never_quotes_either_line(bug):
    def described(source, error):
        return symptom(
            bug, DraftTask(task=Task(instance_id="t"), failures=[FailedTest(test="t", source=source, error=error)])
        )

    assert "total(2, 3, 1) == 7" in described("assert total(2, 3, 1) == 7", "assert 1.6 == 7")
    text = described("assert total() == price * count + shipping", "TypeError: in price / count + shipping")
    assert text == "The test `t` fails.\n\nIt fails with:\n```\nTypeError\n```"


def test_hint_levels(bug):
    assert [statement("It fails.", bug, hint) for hint in ("symptom", "file", "function")] == [
        "There is a bug in the code. It fails.",
        "There is a bug in a.py. It fails.",
        "There is a bug in `total` in a.py. It fails.",
    ]
