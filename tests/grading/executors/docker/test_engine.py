"""What a real engine makes of the grader's containers: confinement, limits and clean-up."""

import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepagents_rl.records import Status
from tests.grading import cases
from tests.grading.images import quick_task

GRADE = """
import pickle, sys
from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.sandbox import Sandbox
with open_patch_grader(GraderConfig(), Sandbox(SandboxConfig())) as grader:
    grader.run_tests(*pickle.load(sys.stdin.buffer))
"""
LOOP = "exec -a looping sleep 600"


@pytest.fixture(scope="module")
def task(real_engine):
    return quick_task(real_engine)


def fix_that_runs(command):
    return cases.on_import(f"#!{command}\n", cases.FIXED)


def wait_until(condition):
    for _ in range(600):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("it did not happen within a minute")


def looping(engine):
    """The containers in which `LOOP` runs."""
    from docker.errors import APIError

    try:
        return [row["Id"] for row in engine.containers if "looping" in str(engine.client.api.top(row["Id"]))]
    except APIError:  # one has yet to start
        return []


def test_a_container_has_no_network_no_mounts_and_no_proxy_password(engine, grader, task, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (tmp_path / "config.json").write_text('{"proxies": {"default": {"httpProxy": "http://ada:hunter2@proxy.test"}}}')
    looks = (
        f"env; echo up: $(grep -l up /sys/class/net/*/operstate) routes: $(tail -n+2 /proc/net/route).; ls {tmp_path}"
    )
    output = grader.run_tests(task, fix_that_runs(looks)).output
    assert "up: routes: ." in output and "No such file" in output and "PATH=" in output and "hunter2" not in output


@pytest.mark.parametrize(
    ("command", "limit", "status"),
    [
        ("sleep 600", 1, "timeout"),
        ("yes $PATH", None, "unresolved"),
        ("echo > /proc/1/fd/0; sleep 9", None, "unresolved"),
    ],
    ids=["time", "output", "ends its container"],
)
def test_a_limit_that_the_patch_hits_is_scored(engine, grader, task, command, limit, status):
    verdict = grader.grade(task, fix_that_runs(command), limit)
    assert (verdict.status, verdict.reward_total) == (status, 0) and not engine.containers


def test_memory_processes_and_disk_are_limited(engine, open_with, task, monkeypatch):
    monkeypatch.setattr("deepagents_rl.grading.executors.docker.executor.MAX_PROCESSES", 40)
    monkeypatch.setattr("deepagents_rl.grading.executors.docker.executor.MAX_DISK_BYTES", 20 * 2**20)
    threads = (
        "import threading as t, time; [t.Thread(target=time.sleep, args=[9], daemon=True).start() for _ in [0] * {}]"
    )
    with open_with(memory_gb=0.1) as grader:

        def resolves(command):
            verdict = grader.grade(task, fix_that_runs(command))
            assert verdict.status is not Status.FAULT
            return verdict.resolved

        assert [resolves(f"python -c \"b'x' * {megabytes} * 2**20\"") for megabytes in (20, 200)] == [True, False]
        assert [resolves(f"python -c '{threads.format(count)}'") for count in (10, 60)] == [True, False]
        verdict = grader.grade(task, fix_that_runs("head -c 30M /dev/zero | split -b 1M; sleep 600"))
    assert verdict.status is Status.UNRESOLVED and "limit on disk" in verdict.detail


def test_output_is_whole_and_in_order(engine, grader, task):
    output = grader.run_tests(task, fix_that_runs("for n in $(seq 1000); do echo o$n; echo e$n >&2; done")).output
    assert "".join(f"o{number}\ne{number}\n" for number in range(1, 1001)) in output


def test_a_container_that_is_taken_away_is_a_fault(engine, grader, task):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(grader.grade, task, fix_that_runs(LOOP))
        wait_until(lambda: looping(engine))
        engine.client.api.remove_container(looping(engine)[0], force=True)
        assert running.result().status is Status.FAULT


def test_leaving_removes_a_running_container(engine, open_with, task):
    with ThreadPoolExecutor(1) as pool:
        with open_with() as grader:
            running = pool.submit(grader.grade, task, fix_that_runs(LOOP))
            wait_until(lambda: looping(engine))
        assert running.result().status is Status.FAULT
    assert not engine.containers


def test_a_killed_graders_container_stops_and_is_removed_and_a_live_ones_is_not(engine, grader, task):
    with subprocess.Popen([sys.executable, "-c", GRADE], stdin=subprocess.PIPE, env=os.environ) as other:
        try:
            other.stdin.write(pickle.dumps((task, fix_that_runs(LOOP))))
            other.stdin.flush()
            wait_until(lambda: looping(engine))
            assert grader.grade(task, task.patch).resolved and looping(engine)
        finally:
            other.kill()
    wait_until(lambda: all(row["State"] != "running" for row in engine.containers))
    assert grader.grade(task, cases.PARTIAL).resolved and not engine.containers


def test_a_trial_finds_what_fails_or_is_slow(engine, grader, task):
    assert grader.try_out(task) is None
    assert "listed tests failed" in grader.try_out(task.replace(patch=cases.HARMLESS))
    assert "more than 1 s" in grader.try_out(task.replace(patch=fix_that_runs("sleep 600")), timeout_s=1)
