import pytest

from deepagents_rl.authoring.checking import check_task, judge
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Task
from deepagents_rl.tasks import load_tasks
from tests.tasks.factory import make_task

LETTERS = {
    "P": TestOutcome.PASSED,
    "F": TestOutcome.FAILED,
    "E": TestOutcome.ERROR,
    "S": TestOutcome.SKIPPED,
    "X": TestOutcome.XFAIL,
}
TASK = Task(instance_id="t", fail_to_pass=("fix",), pass_to_pass=("keep",))


def runs(text):
    """Each word is a run: the outcomes of `fix` and `keep` (`-` if it did not run), or `hang`."""
    return [
        TestRun(timed_out=True)
        if word == "hang"
        else TestRun({t: LETTERS[c] for t, c in zip(("fix", "keep"), word, strict=True) if c != "-"}, True, True)
        for word in text.split()
    ]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("FP FP", "PP PP", []),
        ("-- --", "PP PP", []),
        ("hang hang", "PP PP", []),
        ("XS XS", "PS PS", []),
        ("FP FP", "", []),
        ("PP PP", "PP PP", [("passes_without_fix", ("fix",))]),
        ("PP PP", "", [("passes_without_fix", ("fix",))]),
        ("FP PP", "PP PP", [("flaky", ("fix",))]),
        ("FP FP", "PF PP", [("flaky", ("keep",))]),
        ("F- F-", "P- P-", [("missing_tests", ("keep",))]),
        ("F- F-", "", [("missing_tests", ("keep",))]),
        ("FP FP", "FE FE", [("fails_with_fix", ("fix", "keep"))]),
        ("FP FP", "SP SP", [("fails_with_fix", ())]),
        ("FF FF", "PP PP", [("broken_without_fix", ("keep",))]),
        ("FP FP", "hang hang", [("cannot_run", ())]),
        ("FP FP", "hang PP", [("flaky", ("fix", "keep"))]),
    ],
)
def test_judging(before, after, expected):
    assert [(problem.kind, problem.tests) for problem in judge(TASK, runs(before), runs(after))] == expected


def test_real_runs_find_each_wrongly_listed_test(grader, tmp_path):
    add, double, absent = (f"tests/test_calc.py::test_{name}" for name in ("add", "double", "absent"))
    result = check_task(grader, make_task(tmp_path, fail_to_pass=(add, double), pass_to_pass=(absent,)))
    assert not result.ok
    assert {problem.kind: problem.tests for problem in result.problems} == {
        "passes_without_fix": (double,),
        "missing_tests": (absent,),
    }


def test_a_task_that_cannot_run_is_a_result_and_no_crash(grader, tmp_path):
    task = make_task(tmp_path)
    broken = {
        "bad_patch": task.replace(patch=task.patch.replace("a - b", "other"), test_cmd="true"),
        "cannot_run": task.replace(repo=str(tmp_path / "gone")),
    }
    assert {kind: check_task(grader, task).problems[0].kind for kind, task in broken.items()} == {k: k for k in broken}


@pytest.mark.slow
def test_all_sample_tasks_pass(grader):
    assert [result for task in load_tasks("sample") if not (result := check_task(grader, task)).ok] == []


@pytest.mark.slow
def test_the_runnable_swebench_tasks_pass(grader, shared_data):
    tasks = load_tasks(shared_data / "swebench-runnable.jsonl")
    assert [check_task(grader, task).problems for task in tasks] == [()] * 4
