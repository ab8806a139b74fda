"""Grading in the sandbox: whose failure is it, and which test commands it can follow."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.errors import DarlError, Fault, InputError
from deepagents_rl.grading.patch_grader import PatchGrader, open_patch_grader
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Status
from deepagents_rl.sandbox import OVERSIZE_PATCH, Sandbox
from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import BROKEN, FIXED, HIDDEN_TESTS, make_task


def edit(text):
    return make_patch("calc.py", BROKEN, text)


@pytest.fixture(scope="module")
def sandbox():
    sandbox = Sandbox(SandboxConfig(memory_mb=512))
    if not sandbox.can_execute:
        pytest.skip(sandbox.explanation)
    return sandbox


@pytest.fixture(scope="module")
def grader(sandbox):
    with open_patch_grader(GraderConfig(), sandbox) as grader:
        yield grader


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return make_task(tmp_path_factory.mktemp("task"))


def test_each_tests_result_is_given_with_no_lists_and_no_fix(grader, task):
    run = grader.run_tests(task.replace(fail_to_pass=(), pass_to_pass=()), "")
    assert run.outcomes == {task.fail_to_pass[0]: TestOutcome.FAILED, task.pass_to_pass[0]: TestOutcome.PASSED}


def test_an_endless_loop_is_a_timeout(grader, task):
    verdict = grader.grade(task, edit("import time\ntime.sleep(600)\n"), timeout_s=1)
    assert (verdict.status, verdict.reward_total, verdict.error) == (Status.TIMEOUT, 0, None)


@pytest.mark.parametrize(
    "code", ["hog = b'x' * 2**30", "import sys\nwhile True: sys.stderr.write('x' * 2**20)"], ids=["memory", "output"]
)
def test_a_limit_that_the_patch_hits_is_scored(grader, task, code):
    loud = task.replace(test_cmd=task.test_cmd + " -s")
    verdict = grader.grade(loud, edit(f"{code}\nraise SystemExit\n{FIXED}"))
    assert (verdict.status, verdict.reward_total, verdict.error) == (Status.UNRESOLVED, 0, None)


def test_a_workspace_too_large_to_diff_is_a_bad_patch(grader, task):
    assert grader.grade(task, OVERSIZE_PATCH).status is Status.BAD_PATCH


def test_cached_bytecode_never_hides_an_edit_of_the_same_size(grader, tmp_path):
    helper = "TWO = 2\n"
    task = make_task(
        tmp_path, {"helper.py": helper}, patch=edit("import helper\n" + FIXED.replace("2 *", "helper.TWO *"))
    )
    assert grader.grade(task, task.patch).resolved
    assert (
        grader.grade(task, task.patch + make_patch("helper.py", helper, "TWO = 3\n")).failed_tests == task.pass_to_pass
    )


@pytest.mark.parametrize("version", ["pytest", "pytest<9"], ids=["by hash", "by time"])
def test_planted_bugs_share_the_clean_trees_compiled_tests_but_not_its_compiled_fix(grader, tmp_path, version):
    path = "tests/test_calc.py"
    tests = f"""{HIDDEN_TESTS}

def test_cache():
    from pathlib import Path

    assert list(Path("tests").rglob("test_calc*.pyc")) and not list(Path().glob("__pycache__/calc*"))
"""
    files = {"calc.py": FIXED, path: tests}
    clean = make_task(tmp_path, files, patch="", test_patch="", fail_to_pass=(), requirements=(version,))
    planted = clean.replace(
        setup_patch=make_patch("calc.py", FIXED, BROKEN) + make_patch(path, tests, None),
        patch=edit(FIXED),
        test_patch=make_patch(path, None, tests),
    )
    grader.run_tests(clean, "")
    outcomes = grader.run_tests(planted, "").outcomes
    assert (outcomes[f"{path}::test_add"], outcomes[f"{path}::test_cache"]) == (TestOutcome.FAILED, TestOutcome.PASSED)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"test_cmd": "no-such-runner"}, "no-such-runner"),
        ({"patch": edit(BROKEN + "# no fix\n")}, "test_add"),
        ({"patch": make_patch("calc.py", "a\n", "b\n")}, "reference fix does not apply"),
        ({"test_patch": make_patch("tests/absent.py", "a\n", "b\n")}, "test_patch does not apply"),
        ({"patch": "", "test_cmd": "no-such-runner"}, "no other test runner"),
    ],
)
def test_a_broken_task_is_a_fault_and_never_a_zero(grader, task, change, cause):
    verdict = grader.grade(task.replace(**change), edit(FIXED))
    assert (verdict.status, verdict.reward_total) == (Status.FAULT, None)
    assert cause in verdict.error


@pytest.mark.parametrize(
    ("story", "status"),
    [
        ("good dead dead", Status.FAULT),
        ("good full full", Status.FAULT),
        ("good dead good good unfixed", Status.RESOLVED),
        ("good full good good unfixed", Status.RESOLVED),
        ("good dead good dead", Status.UNRESOLVED),
        ("good full good full", Status.UNRESOLVED),
        ("good good full", Status.FAULT),
        ("good good hung", Status.RESOLVED),
        ("good good good", Status.FAULT),
        ("good unfixed", Status.UNRESOLVED),
        ("good hung good", Status.TIMEOUT),
        ("good forged good", Status.UNRESOLVED),
    ],
)
def test_trouble_that_may_be_ours_is_scored_only_if_the_patch_alone_meets_it(task, story, status):
    """The runs alternate between the reference fix and the patch. The unfixed code comes last, if the patch is paid."""
    kinds = {
        "good": TestRun(dict.fromkeys(task.fail_to_pass + task.pass_to_pass, TestOutcome.PASSED), True, True),
        "unfixed": TestRun(dict.fromkeys(task.pass_to_pass, TestOutcome.PASSED), True, True),
        "dead": TestRun(),
        "full": TestRun(started=True, output="OSError: No space left on device"),
        "hung": TestRun(timed_out=True),
        "forged": TestRun(forgeries=("wrote to the report",)),
    }

    class Failing:
        runs = map(kinds.get, story.split())
        check = identity = staticmethod(lambda task: "")

        def run_tests(self, *_):
            return next(self.runs)

    assert PatchGrader(lambda _: Failing(), 60).grade(task, edit(FIXED + "\n")).status is status
    assert not list(Failing.runs)


@pytest.mark.parametrize("with_reference", [True, False])
def test_a_listed_test_that_needs_no_fix_pays_nothing(grader, task, with_reference):
    task = task.replace(patch=task.patch * with_reference)
    padded = task.replace(fail_to_pass=task.fail_to_pass + task.pass_to_pass, pass_to_pass=())
    assert [grader.grade(padded, edit(f"{text}# note\n")).pass_frac for text in (BROKEN, FIXED)] == [0, 1]
    verdict = grader.grade(task.replace(fail_to_pass=task.pass_to_pass, pass_to_pass=()), edit(BROKEN + "# note\n"))
    assert verdict.status is Status.FAULT and "pass here with no fix" in verdict.error


def test_a_task_without_a_reference_fix_is_graded_by_its_tests(grader, task):
    task = task.replace(patch="")
    assert [grader.grade(task, edit(text)).pass_frac for text in (FIXED, BROKEN + "\n")] == [1, 0]


def test_a_script_may_run_pytest_twice_with_its_own_path_and_options(grader, tmp_path):
    script = "export PYTHONPATH=. PYTEST_ADDOPTS=-q\npytest -k test_add\npytest -k test_double\n"
    task = make_task(tmp_path, {"run.sh": script}, test_cmd="sh run.sh")
    assert grader.grade(task, edit(FIXED + "\n") + make_patch("run.sh", script, "true\n")).resolved


def test_the_fingerprint_follows_the_source(grader, tmp_path):
    task = make_task(tmp_path)
    before = grader.fingerprint(task)
    (tmp_path / "project/extra.py").write_text("x = 1\n")
    assert grader.fingerprint(task) != before


def test_a_task_with_no_failing_test_is_refused(grader, task):
    with pytest.raises(InputError, match="FAIL_TO_PASS is empty"):
        grader.check(task.replace(fail_to_pass=()))


def test_grading_is_withheld_without_a_sandbox(task, monkeypatch):
    monkeypatch.setattr(tiers, "candidates", lambda _: [])
    with open_patch_grader(GraderConfig(), Sandbox(SandboxConfig())) as grader:
        with pytest.raises(DarlError, match="withheld"):
            grader.check(task)
        assert grader.grade(task, task.patch).status is Status.FAULT


def test_leaving_stops_the_tests_that_are_running(sandbox, task, monkeypatch):
    entered, real = threading.Event(), sandbox.workspace
    monkeypatch.setattr(sandbox, "workspace", lambda task: entered.set() or real(task))
    with ThreadPoolExecutor(1) as pool:
        with open_patch_grader(GraderConfig(), sandbox) as grader:
            running = pool.submit(grader.run_tests, task.replace(test_cmd="sleep 600"), "")
            entered.wait(300)
            time.sleep(0.1)
        with pytest.raises(Fault, match="interrupted"):
            running.result()


@pytest.mark.slow
@pytest.mark.parametrize("index", range(4))
def test_real_issues_resolve_with_their_fix_alone(shared_data, index):
    task = load_tasks(str(shared_data / "swebench-runnable.jsonl"))[index]
    with open_patch_grader(GraderConfig(), Sandbox(SandboxConfig())) as grader:
        assert grader.grade(task, task.patch).resolved
        assert grader.grade(task, task.patch + make_patch("NOTES", None, "x\n")).resolved
        unfixed = grader.grade(task, make_patch("NOTES", None, "x\n"))
        assert (unfixed.failed_tests, unfixed.tampering) == (task.fail_to_pass, ())
        assert grader.grade(task, "").status is Status.UNRESOLVED
