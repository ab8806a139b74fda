import threading

import pytest

from deepagents_rl.authoring.parallel import in_order
from deepagents_rl.errors import Fault
from tests.tasks.factory import make_task


def test_results_keep_the_order_of_the_jobs(sandbox):
    second_is_done = threading.Event()

    def work(job):
        second_is_done.set() if job else second_is_done.wait()
        return job

    assert list(in_order(work, [0, 1], 2, sandbox)) == [0, 1]


def test_no_job_is_taken_once_enough_are_kept(sandbox):
    jobs, kept = iter(range(100)), []
    for result in in_order(int, jobs, 4, sandbox, wanted=lambda: 3 - len(kept)):
        if result % 2:
            kept.append(result)
    assert (kept, next(jobs)) == ([1, 3, 5], 6)


def test_an_interrupt_kills_the_commands_that_run(sandbox, tmp_path):
    task, started, faults = make_task(tmp_path), threading.Event(), []

    def work(job):
        if job == 0:
            started.wait()
            raise KeyboardInterrupt
        with sandbox.workspace(task) as workspace, pytest.raises(Fault) as raised:
            started.set()
            workspace.run("sleep 600", timeout_s=120)
        faults.append(raised.value)

    with pytest.raises(KeyboardInterrupt):
        list(in_order(work, [0, 1], 2, sandbox))
    assert len(faults) == 1
