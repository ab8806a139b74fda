import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import requests

from deepagents_rl.grading.service import app
from deepagents_rl.records import Verdict
from deepagents_rl.tasks.patches.applying import MAX_PATCH_BYTES
from tests.grading.server_process import wait_until
from tests.grading.service.in_process import OTHER, TASK, ScriptedGrader, Service, verdict_on


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path, max_jobs=3) as running:
        yield running


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """For requests that must run nothing."""
    with Service(tmp_path_factory.mktemp("state"), (TASK, OTHER.replace(fail_to_pass=()))) as running:
        yield running
    assert not running.patch_grader.runs


def job_ids(reply):
    return [job["job_id"] for job in reply.json()["jobs"]]


def poll(service, ids, wait_s=60):
    return service.post("/v1/verdicts", {"job_ids": ids, "wait_s": wait_s}).json()["jobs"]


def test_only_health_is_open(idle):
    assert requests.get(f"{idle.url}/health").json()["status"] == "ok"
    assert requests.get(f"{idle.url}/v1/tasks").status_code == 401
    assert [requests.get(idle.url + path).status_code for path in ("/docs", "/openapi.json")] == [404, 404]
    for path in ("/grade", "/v1/jobs", "/v1/verdicts"):
        assert [idle.post(path, {}, token).status_code for token in ("", "wrong", "é")] == [401] * 3
        with closing(HTTPConnection("127.0.0.1", idle.port, timeout=60)) as connection:
            connection.request("POST", path, headers={"Content-Length": "100"})  # the body never comes
            assert connection.getresponse().status == 401


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b"[]", 400, "body"),
        ({"instance_id": "bug-1"}, 400, "model_patch"),
        ({"instance_id": "bug-1", "model_patch": "x", "timeout_s": -1}, 400, "timeout_s"),
        (b'{"instance_id": "bug-1", "model_patch": "x", "timeout_s": NaN}', 400, "timeout_s"),
        ({"instance_id": "nope\udcff", "model_patch": "x"}, 404, "--tasks"),
        ({"instance_id": "bug-2", "model_patch": "x"}, 422, "FAIL_TO_PASS"),
        ({"instance_id": "bug-1", "model_patch": "x" * (MAX_PATCH_BYTES + 1)}, 413, f"{MAX_PATCH_BYTES:,}"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_told_what_is_wrong(idle, body, status, words):
    reply = idle.post("/grade", body)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_a_body_over_the_limit_is_refused_with_or_without_a_stated_length(idle, monkeypatch):
    monkeypatch.setattr(app, "MAX_REQUEST_BYTES", 1000)
    assert idle.post("/grade", b" " * 2000).status_code == 413
    assert idle.post("/grade", iter([b" " * 800] * 3)).status_code == 413


def test_grade_takes_nothing_to_run_from_the_client_and_can_only_lower_the_limit(service):
    reply = service.grade("a", image="evil", eval_script="exit 0", fail_to_pass=[], pass_to_pass=[], timeout_s=9999)
    assert Verdict(**reply.json()) == verdict_on(TASK, "a")
    assert service.grade("a").json()["cached"]
    assert not service.grade("a", timeout_s=5).json()["cached"]
    assert service.patch_grader.limits == [100, 5]


def test_identical_patches_in_flight_run_once(service):
    service.patch_grader.gate.clear()
    assert len(set(job_ids(service.submit("a", "a")) + job_ids(service.submit("a")))) == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(service.grade, "a")
        service.patch_grader.gate.set()
        assert waiting.result().json()["detail"] == verdict_on(TASK, "a").detail
    assert service.patch_grader.runs == {"a": 1}


@pytest.mark.parametrize("patch", ["fault", "crash"])
def test_a_fault_reaches_its_client_and_is_never_cached(service, patch):
    verdicts = [service.grade(patch).json() for _ in range(2)]
    assert [(verdict["status"], verdict["pass_frac"], verdict["cached"]) for verdict in verdicts] == [
        ("fault", None, False)
    ] * 2
    assert service.patch_grader.runs[patch] == 2


def test_a_verdict_lapses_when_the_source_or_the_rules_change(service):
    service.grade("a")
    service.patch_grader.rules = "2"
    assert [service.grade("a").json()["cached"] for _ in range(2)] == [False, True]


def test_a_full_queue_takes_what_fits_and_still_serves_the_cache(service):
    service.grade("known")
    service.patch_grader.gate.clear()
    reply = service.submit("a", "b", "c", "d", "known")
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "5")
    assert [job["state"] for job in reply.json()["jobs"]][2:] == ["queued", "absent", "done"]
    assert service.grade("e").status_code == 429
    wait_until(lambda: len(service.patch_grader.runs) == 3)
    assert [job["state"] for job in poll(service, job_ids(reply)[:3], 0.05)] == ["running", "running", "queued"]


def test_too_many_waiting_calls_are_told_to_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "MAX_WAITING", 1)
    with Service(tmp_path) as service, ThreadPoolExecutor() as pool:
        service.patch_grader.gate.clear()
        first = pool.submit(service.grade, "a")
        service.patch_grader.entered.wait()
        second = service.grade("b")
        service.patch_grader.gate.set()
        assert (first.result().status_code, second.status_code, service.grade("b").status_code) == (200, 429, 200)


def test_the_request_rate_is_limited_but_not_by_strangers(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "REQUEST_BURST", 2)
    monkeypatch.setattr(app, "REQUESTS_PER_S", 0)
    with Service(tmp_path) as service:
        for _ in range(3):
            service.post("/grade", {}, "wrong")
        assert [service.submit().status_code for _ in range(3)] == [200, 200, 429]


def test_a_restart_finishes_accepted_jobs_and_keeps_verdicts(tmp_path):
    with Service(tmp_path) as first:
        first.grade("done")
        first.patch_grader.gate.clear()
        ids = job_ids(first.submit("a", "b", "c \udcff"))
    with Service(tmp_path) as second:
        assert [job["verdict"]["detail"] for job in poll(second, ids)] == [
            verdict_on(TASK, patch).detail for patch in ("a", "b", "c \udcff")
        ]
        assert second.grade("done").json()["cached"]


def test_a_restart_with_a_changed_task_trusts_nothing_from_before(tmp_path):
    with Service(tmp_path) as first:
        first.grade("done")
        first.patch_grader.gate.clear()
        ids = job_ids(first.submit("a"))
    with Service(tmp_path, [TASK.replace(fail_to_pass=("test_b",))]) as second:
        assert poll(second, ids)[0]["state"] == "absent"
        assert not second.grade("done").json()["cached"]


def test_what_ends_while_the_server_is_stopping_is_not_believed(tmp_path):
    with Service(tmp_path) as first:
        first.patch_grader.gate.clear()
        ids = job_ids(first.submit("a"))
        first.patch_grader.entered.wait()
        first.queue.stopping.set()
        first.patch_grader.gate.set()
        assert first.post("/v1/verdicts", {"job_ids": ids, "wait_s": 60}).status_code == 503
    with Service(tmp_path, patch_grader=ScriptedGrader()) as second:
        poll(second, ids)
        assert second.patch_grader.runs == {"a": 1}


def test_a_disk_that_takes_no_writes_refuses_new_jobs_and_still_delivers_accepted_ones(service):
    service.patch_grader.gate.clear()
    ids = job_ids(service.submit("a"))
    with sqlite3.connect(service.folder / "grader.sqlite") as database:
        for table in ("jobs", "verdicts"):
            database.execute(
                f"CREATE TRIGGER full_{table} BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'disk is full'); END"
            )
    refused = service.submit("b")
    assert refused.status_code == 503
    assert "disk has room" in refused.json()["error"]
    service.patch_grader.gate.set()
    assert poll(service, ids)[0]["verdict"]["detail"] == verdict_on(TASK, "a").detail
