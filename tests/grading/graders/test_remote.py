import json
import logging
import shutil
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from deepagents_rl.errors import GraderUnavailable, InputError
from deepagents_rl.grading.graders import remote as client_module
from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.grading.service import app
from deepagents_rl.grading.service.protocol import seal
from deepagents_rl.records import Status
from deepagents_rl.tasks.patches.applying import MAX_PATCH_BYTES
from tests.grading.server_process import TOKEN, wait_until
from tests.grading.service.in_process import OTHER, TASK, Service, client_of, uncached, verdict_on
from tests.standins.flaky_proxy import HTML, MISHAPS, FlakyProxy


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    tasks = (TASK, OTHER, TASK.replace(instance_id="no-tests", fail_to_pass=()))
    with Service(tmp_path_factory.mktemp("state"), tasks) as service:
        yield service


@pytest.fixture
def proxy(shared):
    with FlakyProxy(shared.url, rate=0, delay_s=0.05) as running:
        yield running


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as running:
        yield running


def batch(*patches, task=TASK):
    return [Submission(task, patch) for patch in patches]


def expected(submissions):
    return [verdict_on(*submission) for submission in submissions]


def statuses(verdicts):
    return [verdict.status for verdict in verdicts]


def test_a_healthy_step_is_one_submission_and_one_poll_in_order(proxy):
    submissions = batch(*(f"healthy {n % 30} \udcff é\r\n" for n in range(40))) + batch("healthy", task=OTHER)
    assert uncached(client_of(proxy.url).grade(submissions)) == expected(submissions)
    assert proxy.paths in (["/v1/jobs"], ["/v1/jobs", "/v1/verdicts"])
    assert all("ngrok-skip-browser-warning" in headers for _, headers, _ in proxy.requests)


def test_waiting_costs_one_request_for_each_poll_and_no_patience(tmp_path, monkeypatch, pool):
    assert client_module.MAX_WAIT_S >= 60
    monkeypatch.setattr(client_module, "MAX_WAIT_S", 0.2)
    with Service(tmp_path) as service, FlakyProxy(service.url, rate=0) as proxy:
        service.patch_grader.gate.clear()
        started = time.monotonic()
        grading = pool.submit(client_of(proxy.url, patience_s=0).grade, batch("slow"))
        wait_until(lambda: len(proxy.paths) > 4)
        service.patch_grader.gate.set()
        assert grading.result() == expected(batch("slow"))
    assert len(proxy.paths) <= 2 + (time.monotonic() - started) / 0.2


def test_a_tunnel_that_cuts_every_long_poll_is_no_outage(tmp_path, pool):
    with Service(tmp_path) as service, FlakyProxy(service.url) as proxy:
        proxy.rule = lambda path, body: "bad_gateway" if json.loads(body).get("wait_s") else None
        service.patch_grader.gate.clear()
        grading = pool.submit(client_of(proxy.url, patience_s=0).grade, batch("slow"))
        wait_until(lambda: proxy.mishaps.total() > 3)
        service.patch_grader.gate.set()
        assert grading.result() == expected(batch("slow"))


def test_empty_and_oversize_patches_never_cross_the_tunnel(proxy):
    verdicts = client_of(proxy.url).grade(batch("", " \n", "x" * (MAX_PATCH_BYTES + 1)))
    assert statuses(verdicts) == [Status.UNRESOLVED, Status.UNRESOLVED, Status.BAD_PATCH]
    assert proxy.requests == []


def test_a_tunnels_own_size_limit_splits_the_batch_and_scores_only_the_patch_that_is_over(proxy):
    proxy.rule = lambda path, body: (413, {}, HTML) if len(body) > 100_000 else None
    verdicts = client_of(proxy.url).grade(batch("a" * 60_000, "b" * 200_000, "c" * 60_000, "d"))
    assert statuses(verdicts) == [Status.UNRESOLVED, Status.BAD_PATCH, Status.UNRESOLVED, Status.UNRESOLVED]


def test_a_grader_with_a_lower_size_limit_scores_the_patch(shared, monkeypatch):
    monkeypatch.setattr(app, "MAX_PATCH_BYTES", 100_000)
    assert statuses(client_of(shared.url).grade(batch("a" * 200_000, "b"))) == [Status.BAD_PATCH, Status.UNRESOLVED]


def test_a_413_for_a_small_patch_is_a_fault_and_not_a_zero(proxy):
    proxy.rule = lambda path, body: (413, {}, HTML)
    assert statuses(client_of(proxy.url, patience_s=0).grade(batch("a"))) == [Status.FAULT]


@pytest.mark.parametrize("mishap", MISHAPS)
def test_each_mishap_is_waited_out_and_never_believed(proxy, mishap):
    client = client_of(proxy.url)
    client.grade(batch(f"earlier {mishap}"))
    submissions = batch(f"{mishap} 1", f"{mishap} 2")
    for _ in range(2):  # the second time, the reply to the submission holds the verdicts
        proxy.script = deque([mishap, None, mishap])
        assert uncached(client.grade(submissions)) == expected(submissions)
    proxy.script = deque([mishap, None, mishap])
    assert client.ready([OTHER, TASK]) == [OTHER, TASK]


def test_a_genuine_reply_about_another_patch_is_not_believed(proxy):
    client = client_of(proxy.url)
    for patch in ("theirs", "theirs"):
        client.grade(batch(patch))
    proxy.script.append("stale_reply")
    assert uncached(client.grade(batch("ours"))) == expected(batch("ours"))


def test_a_patch_damaged_on_the_way_never_runs(tmp_path):
    submissions = batch("0123456789" * 4)
    with Service(tmp_path) as service, FlakyProxy(service.url, rate=0) as proxy:
        for _ in range(40):
            proxy.script.append("garble_request")
            assert uncached(client_of(proxy.url).grade(submissions)) == expected(submissions)
    assert service.patch_grader.runs == {"0123456789" * 4: 1}


def test_an_outage_gives_faults_then_stops_the_run_unless_the_grader_returns(proxy):
    client = client_of(proxy.url, patience_s=0.05)
    for _ in range(2):
        proxy.rule = lambda path, body: "offline"
        fault, empty = client.grade(batch("during an outage", ""))
        assert (fault.status, fault.pass_frac, empty.status) == (Status.FAULT, None, Status.UNRESOLVED)
        assert "tunnel offline" in fault.error
        client.grade(batch(""))  # sends nothing, so it is no sign of life
        with pytest.raises(GraderUnavailable, match="Start grader/server"):
            client.grade(batch("during an outage"))
        proxy.rule = None
        assert statuses(client.grade(batch("during an outage"))) == [Status.UNRESOLVED]


def test_verdicts_from_before_an_outage_are_kept(tmp_path):
    with Service(tmp_path) as service, FlakyProxy(service.url) as proxy:
        service.grade("known")
        service.patch_grader.gate.clear()
        proxy.rule = lambda path, body: "reset" if path == "/v1/verdicts" else None
        verdicts = client_of(proxy.url, patience_s=0).grade(batch("known", "new"))
    assert statuses(verdicts) == [Status.UNRESOLVED, Status.FAULT]


@pytest.mark.parametrize("code", ["725", "727"])
def test_a_spent_quota_is_lasting(proxy, code):
    proxy.script.append((403, {"ngrok-error-code": f"ERR_NGROK_{code}"}, HTML))
    with pytest.raises(GraderUnavailable, match="quota"):
        client_of(proxy.url).grade(batch("a"))


def test_a_wrong_token_is_lasting_and_is_never_shown(proxy, caplog):
    caplog.set_level(logging.DEBUG)
    client = client_of(proxy.url, "the-wrong-secret")
    for call in (lambda: client.ready([TASK]), lambda: client.grade(batch("a"))):
        with pytest.raises(GraderUnavailable, match="refused the token") as raised:
            call()
        assert "the-wrong-secret" not in str(raised.value) + caplog.text
    assert proxy.paths == ["/health", "/v1/tasks", "/v1/jobs"]


def test_a_redirect_is_never_followed(shared, proxy):
    with FlakyProxy(shared.url, rate=0) as elsewhere:
        redirect = (307, {"Location": f"{elsewhere.url}/v1/jobs"}, b"")
        client = client_of(proxy.url)
        proxy.script.append(redirect)
        with pytest.raises(GraderUnavailable, match="redirects"):
            client.ready([TASK])
        assert "authorization" not in proxy.requests[0][1]
        client.ready([TASK])
        proxy.script.extend([redirect, (403, {}, HTML)])  # from an address that has worked, these pass
        assert statuses(client.grade(batch("a"))) == [Status.UNRESOLVED]
    assert elsewhere.requests == []


def test_spaces_a_trailing_slash_and_a_netrc_change_nothing(shared, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert client_of(f" {shared.url}/ ", f" {TOKEN}\r\n").ready([TASK]) == [TASK]


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("127.0.0.1:1", TOKEN),
        ("http://me:secret@127.0.0.1:1", TOKEN),
        ("http://127.0.0.1:secret", TOKEN),
        ("http://127.0.0.1:1", None),
        ("http://127.0.0.1:1", "secret\nsecret"),
    ],
)
def test_an_unusable_address_or_token_is_refused_without_being_shown(url, token):
    with pytest.raises(InputError, match="SWE_GRADER_") as raised:
        client_of(url, token)
    assert "secret" not in str(raised.value)


def test_ready_says_what_to_check_when_nothing_answers(proxy):
    proxy.rule = lambda path, body: "html"
    with pytest.raises(GraderUnavailable, match=r"does not answer.*SWE_GRADER_URL"):
        client_of(proxy.url, patience_s=0).ready([TASK])


def test_ready_refuses_another_protocol(proxy):
    health = {"status": "ok", "protocol": 2}
    proxy.script.append((200, {}, json.dumps(health | {"seal": seal(health, "")}).encode()))
    with pytest.raises(GraderUnavailable, match="same version"):
        client_of(proxy.url).ready([TASK])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"instance_id": "stranger"}, "stranger"),
        ({"setup_patch": "another bug"}, "setup_patch"),
        ({"fail_to_pass": ("test_b",)}, "fail_to_pass"),
        ({"sdist": "demo==2"}, "sdist"),
    ],
)
def test_a_task_that_is_unknown_or_differs_is_lasting(shared, change, words):
    client, task = client_of(shared.url), TASK.replace(**change)
    with pytest.raises(GraderUnavailable, match=words):
        client.ready([OTHER, task])
    with pytest.raises(GraderUnavailable, match=words):
        client.grade(batch("a", task=task))


def test_a_task_that_can_never_be_graded_is_bad_input(shared):
    with pytest.raises(InputError, match="FAIL_TO_PASS is empty"):
        client_of(shared.url).ready([TASK.replace(instance_id="no-tests")])


def test_the_trainers_copy_need_not_hold_the_tests(shared):
    task = TASK.replace(fail_to_pass=(), test_cmd=None, split="train", problem_statement="Reworded.")
    assert client_of(shared.url).ready([task]) == [task]


def test_a_source_folder_counts_by_its_files_and_not_its_path(tmp_path):
    for machine in ("home", "kaggle"):
        (tmp_path / machine).mkdir()
        (tmp_path / machine / "a.py").write_text("x = 1\n")
    home, kaggle = (TASK.replace(sdist=None, repo=str(tmp_path / machine)) for machine in ("home", "kaggle"))
    (tmp_path / "home" / "a.py").chmod(0o755)
    with Service(tmp_path / "state", [home]) as service:
        assert client_of(service.url).ready([kaggle]) == [kaggle]
        (tmp_path / "kaggle" / "a.py").write_text("x = 22\n")
        with pytest.raises(GraderUnavailable, match="in files"):
            client_of(service.url).ready([kaggle])


def test_a_server_that_lost_its_state_gets_the_jobs_again(tmp_path, pool):
    service, submissions = Service(tmp_path / "state"), batch("a", "b", "c")
    with service:
        service.patch_grader.gate.clear()
        grading = pool.submit(client_of(service.url).grade, submissions)
        service.patch_grader.entered.wait()
    shutil.rmtree(tmp_path / "state")
    with service:
        assert uncached(grading.result()) == expected(submissions)


def test_a_batch_larger_than_the_queue_and_than_one_request_completes(tmp_path):
    submissions = batch(*map(str, range(300)))
    with Service(tmp_path, max_jobs=64) as service:
        assert client_of(service.url, patience_s=0).grade(submissions) == expected(submissions)
    assert set(service.patch_grader.runs.values()) == {1}


def test_a_queue_full_of_others_work_is_no_outage(tmp_path, pool):
    with Service(tmp_path, max_jobs=1) as service, FlakyProxy(service.url, rate=0) as proxy:
        service.patch_grader.gate.clear()
        service.submit("theirs")
        grading = pool.submit(client_of(proxy.url, patience_s=0).grade, batch("ours"))
        wait_until(lambda: len(proxy.paths) > 3)
        service.patch_grader.gate.set()
        assert grading.result() == expected(batch("ours"))


def test_only_a_changed_time_limit_is_sent(tmp_path):
    with Service(tmp_path, timeout_s=5000) as service:
        client_of(service.url).grade(batch("a"))
        client_of(service.url, timeout_s=7).grade(batch("a"))
    assert service.patch_grader.limits == [5000, 7]


@pytest.mark.parametrize("waiting_for", ["a reply", "a retry"])
def test_close_ends_a_waiting_call(proxy, pool, waiting_for):
    released = threading.Event()
    proxy.rule = lambda path, body: "offline" if waiting_for == "a retry" or released.wait() else None
    client = client_of(proxy.url, patience_s=3600)
    grading = pool.submit(client.grade, batch("a"))
    wait_until(lambda: len(proxy.requests) > 2 * (waiting_for == "a retry"))
    client.close()
    try:
        assert statuses(grading.result(20)) == [Status.FAULT]
    finally:
        released.set()


def test_during_prefetching_ready_gives_what_is_ready_so_far(tmp_path, caplog):
    with Service(tmp_path) as earlier:
        earlier.store.set_readiness(OTHER.fingerprint(), True, "")
    with Service(tmp_path, prefetching=True) as service:
        assert client_of(service.url, patience_s=0).ready([TASK, OTHER]) == [OTHER]
    assert "1 of 2 tasks are not ready on the grader: bug-1 (still being prefetched)" in caplog.text
