import pytest

from deepagents_rl.grading.judging import judge, reference_problem
from deepagents_rl.grading.results import Sighting, TestOutcome, TestRun
from deepagents_rl.records import Task

TASK = Task(instance_id="t", patch="fix", fail_to_pass=("a", "b"), pass_to_pass=("keep",))
SOFT = [TestOutcome.MISSING, TestOutcome.SKIPPED, TestOutcome.XFAIL]


def run(*sightings, canary=None, **outcomes):
    outcomes = dict.fromkeys(["a", "b", "keep"], TestOutcome.PASSED) | outcomes
    return TestRun(outcomes, started=True, finished=True, canary=canary, sightings=frozenset(sightings))


@pytest.mark.parametrize("outcome", SOFT)
def test_a_test_that_did_not_run_has_not_passed_unless_it_is_so_under_the_reference(outcome):
    assert judge(TASK, run(keep=outcome), run()).pass_frac == 0
    assert judge(TASK, run(a=outcome), run()).pass_frac == 0.5
    assert judge(TASK, run(a=outcome, keep=outcome), run(a=outcome, keep=outcome)).resolved
    assert not judge(TASK, run(keep=TestOutcome.FAILED), run(keep=outcome)).resolved


@pytest.mark.parametrize("outcome", SOFT)
def test_an_excused_test_pays_nothing(outcome):
    assert judge(TASK, run(a=outcome, b=TestOutcome.FAILED), run(a=outcome)).pass_frac == 0
    assert "no FAIL_TO_PASS test passed" in reference_problem(TASK, run(a=outcome, b=outcome))


def test_a_verdict_tells_what_the_patch_broke():
    runs = run(a=TestOutcome.FAILED), run(keep=TestOutcome.FAILED), TestRun(started=True), TestRun(timed_out=True)
    verdicts = [judge(TASK, one, run()) for one in runs]
    assert [(v.broken, v.crashed) for v in verdicts] == [(0, False), (1, False), (0, True), (0, True)]


def test_nothing_is_excused_without_a_reference():
    assert not judge(TASK.replace(patch=""), run(keep=TestOutcome.SKIPPED), run(keep=TestOutcome.SKIPPED)).resolved


def test_an_id_cut_at_a_space_gets_the_worst_of_its_tests():
    tests = TestRun(
        {"f.py::t[a b]": TestOutcome.PASSED, "f.py::t[a c]": TestOutcome.FAILED, "f.py::t[ab c]": TestOutcome.PASSED}
    )
    found = [tests.outcome(f"f.py::t{rest}") for rest in ("[a", "[ab", "[a b]", "[b")]
    assert found == [TestOutcome.FAILED, TestOutcome.PASSED, TestOutcome.PASSED, TestOutcome.MISSING]


@pytest.mark.parametrize("other", [TestOutcome.SKIPPED, TestOutcome.FAILED])
def test_an_id_for_several_tests_is_judged_by_those_that_the_reference_fix_passes(other):
    task = TASK.replace(fail_to_pass=("f.py::test_add[on",), pass_to_pass=())

    def sums(**linux):
        return run(**{f"f.py::test_add[on {name}]": seen for name, seen in (linux | {"windows": other}).items()})

    reference = sums(linux=TestOutcome.PASSED, mac=TestOutcome.PASSED)
    assert reference_problem(task, reference) is None and judge(task, reference, reference).resolved
    for mac in ({"mac": TestOutcome.FAILED}, {"mac": TestOutcome.SKIPPED}, {}):
        assert judge(task, sums(linux=TestOutcome.PASSED, **mac), reference).pass_frac == 0


def test_a_name_that_followed_other_text_in_the_log_is_found():
    tests = TestRun({"a.py::A::test_a": TestOutcome.PASSED}, aliases={"test_a (a.A)": ["a.py::A::test_a"]})
    assert tests.outcome("Applying sites.0002_alter...test_a (a.A)") is TestOutcome.PASSED


def test_a_test_that_passes_with_no_fix_earns_nothing_and_must_not_break():
    unfixed = run(b=TestOutcome.FAILED)
    patched = (unfixed, run(a=TestOutcome.FAILED), run())
    assert [judge(TASK, tests, run(), unfixed).pass_frac for tests in patched] == [0, 0, 1]


def test_a_canary_must_be_seen_to_fail():
    reference = run(canary=TestOutcome.FAILED)
    assert judge(TASK, reference, reference).resolved
    assert [judge(TASK, run(canary=seen), reference).pass_frac for seen in (TestOutcome.PASSED, None)] == [0, 0]


def test_a_project_that_honestly_extends_pytest_may_move_its_code():
    reference = run(Sighting("replaced", "pytest.raises", "./old.py"), Sighting("hook", "./plugin.py", "./plugin.py"))
    moved = run(Sighting("replaced", "pytest.raises", "./new.py"), Sighting("hook", "./plugin.py", "./plugin.py"))
    assert judge(TASK, moved, reference).resolved
    assert not judge(TASK, moved, run()).resolved
