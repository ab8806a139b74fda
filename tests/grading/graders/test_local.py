import threading
from concurrent.futures import ThreadPoolExecutor

from deepagents_rl.grading.graders import local
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.graders.local import LocalGrader
from deepagents_rl.records import Status, Verdict
from deepagents_rl.tasks.patches.applying import MAX_PATCH_BYTES
from tests.grading.cases import HARMLESS, PARTIAL, TASK


class CountingGrader:
    def __init__(self):
        self.patches, self.faults, self.source = [], 0, "one"
        self.may_finish = threading.Event()
        self.may_finish.set()

    def fingerprint(self, task):
        return task.instance_id + self.source

    def grade(self, task, patch, timeout_s=None):
        self.patches.append(patch)
        self.may_finish.wait()
        self.faults -= 1
        return Verdict.fault(task.instance_id, "disk") if self.faults >= 0 else Verdict.failed(task.instance_id, patch)


def grade(grader, *patches):
    return grader.grade([Submission(TASK, patch) for patch in patches])


def test_identical_patches_run_once_and_verdicts_keep_their_order():
    grader = LocalGrader(patch_grader := CountingGrader(), 2)
    verdicts = grade(grader, PARTIAL, HARMLESS, PARTIAL.replace("\n", "\r\n")) + grade(grader, HARMLESS)
    assert [(v.detail, v.cached) for v in verdicts] == [
        (PARTIAL, False),
        (HARMLESS, False),
        (PARTIAL, True),
        (HARMLESS, True),
    ]
    assert len(patch_grader.patches) == 2


def test_callers_on_several_threads_share_one_run():
    grader = LocalGrader(patch_grader := CountingGrader(), 4)
    patch_grader.may_finish.clear()
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(grade, grader, PARTIAL) for _ in range(4)]
        threading.Timer(0.1, patch_grader.may_finish.set).start()
    assert sorted(call.result()[0].cached for call in calls) == [False, True, True, True]
    assert patch_grader.patches == [PARTIAL]


def test_a_fault_is_tried_again():
    grader = LocalGrader(patch_grader := CountingGrader(), 1)
    patch_grader.faults = 1
    assert [(v.status, v.cached) for v in grade(grader, PARTIAL, PARTIAL)] == [(Status.FAULT, False)] * 2
    assert grade(grader, PARTIAL)[0].status is Status.UNRESOLVED


def test_a_changed_source_is_graded_again():
    grader = LocalGrader(patch_grader := CountingGrader(), 1)
    grade(grader, PARTIAL)
    patch_grader.source = "two"
    assert not grade(grader, PARTIAL)[0].cached


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(local, "REMEMBERED_VERDICTS", 2)
    grader = LocalGrader(CountingGrader(), 1)
    assert [grade(grader, patch)[0].cached for patch in "abacab"] == [False, False, True, False, True, False]


def test_empty_and_oversize_patches_never_run():
    verdicts = grade(LocalGrader(None, 1), "", " \n", "x" * (MAX_PATCH_BYTES + 1))
    assert [(v.status, v.pass_frac) for v in verdicts] == [(Status.UNRESOLVED, 0)] * 2 + [(Status.BAD_PATCH, 0)]
