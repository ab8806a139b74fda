"""`grader/server.py` itself, running real tests."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from deepagents_rl.config import Config
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.grading import open_grader
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.service.server import ServerOptions, run_server
from deepagents_rl.records import Status
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks import load_tasks, task_to_row
from tests.grading.server_process import TOKEN, ServerProcess, wait_until
from tests.grading.service.in_process import Service, client_of, uncached, verdict_on
from tests.standins.flaky_proxy import FlakyProxy

# Runs the script, and says when it starts a process or has imported torch.
WATCHED = """
import runpy, sys
def watch(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"):
        print("started a process", flush=True)
    elif event == "import" and arguments[0] in ("torch", "transformers"):
        print("imported", arguments[0], flush=True)
sys.addaudithook(watch)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
INTERRUPTED = """
import os, runpy, sys
sys.stdout.write = lambda text: os.write(1, f"{text}a line of another thread\\n".encode())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def tasks():
    return load_tasks("sample", limit=2)


def new_file(name, text):
    return f"diff --git a/{name} b/{name}\nnew file mode 100644\n--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{text}\n"


def write_tasks(path, tasks):
    path.write_text("".join(json.dumps(task_to_row(task)) + "\n" for task in tasks))
    return path


def outcomes(verdicts):
    return [verdict.replace(cached=False, seconds=0) for verdict in verdicts]


def graded_through_trouble(spec, submissions, folder):
    """Through a bad tunnel, a few at a time, with the server killed while it holds unfinished jobs."""
    with (
        ServerProcess(spec, folder, "--workers=1") as server,
        FlakyProxy(server.url, seed=1, delay_s=0.1) as proxy,
        ThreadPoolExecutor() as pool,
        client_of(proxy.url, patience_s=600) as client,
    ):
        assert client.ready([task for task, _ in submissions]) == [task for task, _ in submissions]
        steps = [pool.submit(client.grade, submissions[start : start + 2]) for start in range(0, len(submissions), 2)]
        wait_until(lambda: "resolved in" in server.output)
        server.kill()
        assert not all(step.done() for step in steps)
        server.start()
        verdicts = [verdict for step in steps for verdict in step.result()]
    assert proxy.mishaps.total() >= 3
    assert "Traceback" not in server.output and TOKEN not in server.output
    return verdicts


def graded_locally(submissions):
    config = Config()
    with open_grader(config.grader, Sandbox(config.sandbox), None) as local:
        return local.grade(submissions)


def tries_at(task):
    latin_1 = new_file("notes.txt", "caf\udce9")
    return [Submission(task, patch) for patch in (task.patch, latin_1, task.patch + latin_1, "not a patch", "")]


def test_a_bad_tunnel_and_a_killed_server_give_the_same_verdicts_as_local_grading(tasks, tmp_path):
    submissions = tries_at(tasks[0])
    verdicts = graded_through_trouble("sample", submissions, tmp_path)
    assert [verdict.status for verdict in verdicts] == ["resolved", "unresolved", "resolved", "bad_patch", "unresolved"]
    assert outcomes(verdicts) == outcomes(graded_locally(submissions))


@pytest.mark.slow
def test_so_do_real_swe_bench_tasks(shared_data, tmp_path):
    spec = str(shared_data / "swebench-runnable.jsonl")
    submissions = [submission for task in load_tasks(spec) for submission in tries_at(task)]
    verdicts = graded_through_trouble(spec, submissions, tmp_path)
    assert sum(verdict.resolved for verdict in verdicts) == 8
    assert outcomes(verdicts) == outcomes(graded_locally(submissions))


def test_an_edit_to_a_source_folder_at_home_does_not_stop_a_run(tasks, tmp_path):
    at_home = tasks[0].replace(repo=str(shutil.copytree(tasks[0].repo, tmp_path / "project")))
    with ServerProcess(write_tasks(tmp_path / "tasks.jsonl", [at_home]), tmp_path) as server:
        (tmp_path / "project" / "kit" / "nums.py").write_text("work = 'in progress'\n")
        with client_of(server.url) as client:
            assert client.grade([Submission(tasks[0], tasks[0].patch)])[0].resolved


def test_a_first_start_prefetches_and_a_restart_remembers_token_readiness_and_verdicts(tasks, tmp_path):
    good, broken = tasks[0], tasks[1].replace(fail_to_pass=("tests/test_nums.py::test_absent",))
    files = [write_tasks(tmp_path / f"{task.instance_id}.jsonl", [task]) for task in (good, broken)]
    with ServerProcess(files, tmp_path, "--prefetch", token=None, launcher=["-c", WATCHED]) as server:
        token = server.token
        wait_until(lambda: "Prefetching is over" in server.output)
        assert "started a process" in server.output
        with client_of(server.url, token) as client:
            assert client.ready([good, broken]) == [good]
            assert not client.grade([Submission(good, "not a patch")])[0].cached
            assert server.stop(signal.SIGINT) == 0
            server.arguments.remove("--prefetch")
            server.start()
            assert server.token == token
            assert client.ready([good, broken]) == [good]
            client.grade([Submission(good, "not a patch")])
            started = server.output.count("started a process")
            assert client.grade([Submission(good, "not a patch")])[0].cached
            assert server.output.count("started a process") == started
    assert (server.state / "token").stat().st_mode & 0o077 == 0
    assert f"Set aside {broken.instance_id}" in server.output
    assert "imported" not in server.output and "Traceback" not in server.output


def test_no_other_output_comes_between_the_address_and_the_token(tmp_path):
    with ServerProcess("sample", tmp_path, token=None, launcher=["-c", INTERRUPTED]) as server:
        assert f"SWE_GRADER_URL={server.url}\nSWE_GRADER_TOKEN={server.token}\n" in server.output
        assert "a line of another thread" in server.output


def test_stopping_ends_running_tests_and_keeps_their_job(tasks, tmp_path):
    task = tasks[0]
    hanging = task.patch.replace("+    return a + b", "+    return __import__('subprocess').call(['sleep', '987'])")
    assert hanging != task.patch
    with ServerProcess("sample", tmp_path) as server:
        job = {"instance_id": task.instance_id, "model_patch": hanging}
        requests.post(f"{server.url}/v1/jobs", json={"jobs": [job]}, headers={"Authorization": f"Bearer {TOKEN}"})

        def sleeping():
            assert f"{task.instance_id}: " not in server.output
            children = psutil.Process(server.process.pid).children(recursive=True)
            ids = {child.pid for child in children}
            return [
                p for p in psutil.process_iter(["cmdline"]) if p.pid in ids and p.info["cmdline"] == ["sleep", "987"]
            ]

        [test_run] = wait_until(sleeping)
        assert server.stop() == 0
        wait_until(lambda: not test_run.is_running() or test_run.status() == psutil.STATUS_ZOMBIE, 30)
    with Service(server.state, tasks, timeout_s=Config().grader.timeout_s) as service:
        wait_until(lambda: service.patch_grader.runs)


def test_a_start_that_cannot_work_says_why(tasks, tmp_path):
    def start(rows, port=0, state=tmp_path / "state"):
        specs = tuple(str(write_tasks(tmp_path / f"{n}.jsonl", [row])) for n, row in enumerate(rows))
        run_server(ServerOptions(specs, "127.0.0.1", port, state, False, False), Config(), Secrets())

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(DarlError, match="--port"):
            start(tasks, port)
        with pytest.raises(InputError, match="Two different tasks"):
            start([tasks[0], tasks[1].replace(instance_id=tasks[0].instance_id)], port)
        with pytest.raises(InputError, match="FAIL_TO_PASS"):
            start([tasks[0].replace(fail_to_pass=())], port)
        with pytest.raises(InputError, match="source folder"):
            start([tasks[0].replace(repo=str(tmp_path))], port)


def test_the_client_needs_only_the_base_install():
    blocked = "import sys; sys.modules.update(dict.fromkeys('fastapi uvicorn starlette docker swebench torch'.split()))"
    subprocess.run([sys.executable, "-c", f"{blocked}; import deepagents_rl.grading.graders.remote"], check=True)


def test_500_patches_from_16_clients_each_run_once(tmp_path):
    with Service(tmp_path, workers=4) as service:
        task = service.tasks[0]
        # Each client's share overlaps its neighbour's.
        shares = [[Submission(task, str(n % 500)) for n in range(32 * c, 32 * c + 48)] for c in range(16)]
        with ThreadPoolExecutor(16) as pool:
            results = list(pool.map(lambda share: client_of(service.url).grade(share), shares))
        assert service.store.unfinished() == []
    assert [uncached(verdicts) for verdicts in results] == [[verdict_on(*one) for one in share] for share in shares]
    assert service.patch_grader.runs == dict.fromkeys(map(str, range(500)), 1)


@pytest.mark.slow
def test_500_large_patches_through_the_real_server_leave_its_memory_flat(tasks, tmp_path):
    """One in ten runs the tests. The rest, as with a small model, do not apply."""
    task, padding = tasks[0], "x" * 200_000

    def patch(number):
        return task.patch + new_file("notes.txt", f"{number}{padding}") if number % 10 == 0 else f"{number}\n{padding}"

    def grade(number):
        return client_of(server.url).grade([Submission(task, patch(number))])[0].status

    resident, statuses = [], []
    with ServerProcess("sample", tmp_path) as server, ThreadPoolExecutor(16) as pool:
        for start in range(0, 500, 100):
            statuses += pool.map(grade, range(start, start + 100))
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
    print("resident MiB after each hundred:", [round(size) for size in resident])
    assert statuses == [Status.BAD_PATCH if number % 10 else Status.RESOLVED for number in range(500)]
    assert server.output.count(f"{task.instance_id}: ") == 500
    assert resident[-1] - resident[0] < 20  # keeping the patches would take 76
