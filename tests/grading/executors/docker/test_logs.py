import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.grading.executors.docker.specs import END, START, docker_spec_for
from deepagents_rl.grading.results import TestOutcome, TestRun
from tests.grading.cases import TASK

PARSERS = ["pytest", "pytest_options", "pytest_v2", "django", "sympy", "seaborn", "matplotlib"]
TEST = "tests/test_a.py::test_a"
PIECES = ["PASSED", "FAILED", "SKIPPED", "ERROR:", "FAIL:", " ... ", "ok", " F", "test_", ".py:", "_", "[", "]", "-"]
PIECES += [TEST, START, END, " ", "\n", "\r", "\0", "\udce9", "\x1b[31m"]


def read(parser, text):
    from deepagents_rl.grading.executors.docker.logs import read_log, spec_for

    task = TASK.replace(
        image="i", eval_script="test", log_parser=f"parse_log_{parser}", fail_to_pass=(TEST,), pass_to_pass=()
    )
    return read_log(spec_for(task, docker_spec_for(task)), f"{START}\n{text}\n{END}\n", TestRun())


@pytest.mark.parametrize("parser", PARSERS)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join))
def test_any_log_gives_outcomes_and_no_pass_out_of_nothing(parser, text):
    run = read(parser, text)
    assert run.outcomes.keys() == {TEST}
    assert run.outcomes[TEST] is not TestOutcome.PASSED or TEST in text


@pytest.mark.parametrize("parser", PARSERS)
def test_one_huge_line_is_read(parser):
    """Uncut, it would take some of the parsers hours."""
    for piece in ("_", " ", " ... "):
        assert read(parser, "PASSED " + piece * 500_000).outcomes == {TEST: TestOutcome.MISSING}


@pytest.mark.parametrize(
    ("parser", "line"),
    [
        ("django", "a ... Testing against Django installed in x"),
        ("sympy", " " * 500 + ".py:" * 125),
        ("pytest_options", "PASSED " + "[" * 990),
    ],
    ids=["django", "sympy", "pytest_options"],
)
def test_a_log_that_would_stall_its_parser_earns_nothing(parser, line, monkeypatch):
    monkeypatch.setattr("deepagents_rl.grading.executors.docker.log_process.MAX_CPU_S", 0.2)
    run = read(parser, "\n".join([f"PASSED {TEST}", *[line] * 10_000]))
    assert (run.outcomes, run.finished) == ({TEST: TestOutcome.MISSING}, False)
    assert read("pytest", f"PASSED {TEST}").outcomes == {TEST: TestOutcome.PASSED}


def test_a_parser_process_that_was_killed_is_replaced():
    read("pytest", "")
    [child] = [child for child in psutil.Process().children() if "log_process" in " ".join(child.cmdline())]
    child.kill()
    child.wait()
    assert read("pytest", f"PASSED {TEST}").outcomes == {TEST: TestOutcome.PASSED}
