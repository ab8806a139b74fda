"""The real service on loopback in this process, over a patch_grader whose verdicts and timing a test controls."""

import socket
import threading
import zlib
from collections import Counter
from contextlib import ExitStack

import requests

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.errors import InputError
from deepagents_rl.grading.graders.remote import RemoteGrader
from deepagents_rl.grading.service.app import create_app
from deepagents_rl.grading.service.catalog import Catalog
from deepagents_rl.grading.service.jobs import JobQueue
from deepagents_rl.grading.service.server import HttpServer
from deepagents_rl.grading.service.store import open_store
from deepagents_rl.records import Task, Verdict
from tests.grading.server_process import TOKEN, wait_until

TASK = Task(instance_id="bug-1", sdist="demo==1", patch="the fix", fail_to_pass=("test_a",), test_cmd="pytest")
OTHER = TASK.replace(instance_id="bug-2")


def verdict_on(task, patch):
    """Differs for each task and patch, so that a mix-up shows."""
    checksum = zlib.crc32(f"{task.instance_id}{patch}".encode(errors="surrogateescape"))
    return Verdict.failed(task.instance_id, f"{checksum} {patch[:20]}").replace(pass_frac=checksum / 2**32)


def uncached(verdicts):
    return [verdict.replace(cached=False) for verdict in verdicts]


class ScriptedGrader:
    def __init__(self):
        self.runs, self.limits, self.rules = Counter(), [], "1"
        self.gate, self.entered = threading.Event(), threading.Event()
        self.gate.set()
        self._lock = threading.Lock()

    def check(self, task):
        if not task.fail_to_pass:
            raise InputError(f"{task.instance_id}: FAIL_TO_PASS is empty.")

    def is_derived(self, task):
        return False

    def fingerprint(self, task):
        return task.fingerprint() + self.rules

    def grade(self, task, patch, timeout_s=None):
        with self._lock:
            self.runs[patch[:40]] += 1
            self.limits.append(timeout_s)
        self.entered.set()
        self.gate.wait()
        if patch == "crash":
            raise KeyError("a bug of ours")
        return Verdict.fault(task.instance_id, "no disk") if patch == "fault" else verdict_on(task, patch)


class Service:
    def __init__(self, folder, tasks=(TASK, OTHER), *, patch_grader=None, prefetching=False, **limits):
        self.folder, self.tasks, self.prefetching = folder, tasks, prefetching
        self.patch_grader = patch_grader or ScriptedGrader()
        self.limits = {"workers": 2, "timeout_s": 100} | limits
        self.port = 0

    def __enter__(self):
        self._stack = stack = ExitStack()
        self.store = stack.enter_context(open_store(self.folder))
        self.catalog = Catalog(self.tasks, self.patch_grader, self.store, prefetching=self.prefetching)
        self.queue = stack.enter_context(JobQueue(self.catalog.tasks, self.patch_grader, self.store, **self.limits))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", self.port)))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        server = HttpServer(create_app(self.catalog, self.queue, TOKEN), self.queue.stopping)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(server.handle_exit, 0, None)
        wait_until(lambda: server.started)
        return self

    def __exit__(self, *exception):
        self._stack.close()
        if isinstance(self.patch_grader, ScriptedGrader):
            self.patch_grader.gate.set()

    def post(self, path, body, token=TOKEN):
        content = {"json": body} if isinstance(body, dict) else {"data": body}
        return requests.post(self.url + path, headers={"Authorization": f"Bearer {token}"}, timeout=300, **content)

    def submit(self, *patches):
        return self.post("/v1/jobs", {"jobs": [{"instance_id": "bug-1", "model_patch": patch} for patch in patches]})

    def grade(self, patch, **more):
        return self.post("/grade", {"instance_id": "bug-1", "model_patch": patch} | more)


def client_of(url, token=TOKEN, **config):
    return RemoteGrader(GraderConfig(url=url, **({"patience_s": 120} | config)), token)
