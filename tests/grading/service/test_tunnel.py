import shutil

import pytest
import requests

from deepagents_rl.grading.graders.base import Submission
from deepagents_rl.tasks import load_tasks
from tests.grading.server_process import ServerProcess, wait_until
from tests.grading.service.in_process import client_of
from tests.standins.ngrok_edge import NgrokStandIn

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="the stand-in's certificate needs openssl")


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    with NgrokStandIn(tmp_path_factory.mktemp("edge")) as running:
        yield running


def server_behind(edge, folder, authtoken):
    return ServerProcess("sample", folder, "--tunnel=ngrok", env={"NGROK_AUTHTOKEN": authtoken}, launcher=edge.launcher)


def test_the_printed_address_grades_and_comes_back_after_a_lost_line(tmp_path):
    [task] = load_tasks("sample", limit=1)
    with NgrokStandIn(tmp_path) as edge:
        flag, code = edge.launcher
        hurried = [flag, f"import deepagents_rl.grading.service.tunnel as tunnel; tunnel.HEARTBEAT_S = 1; {code}"]
        env = {"NGROK_AUTHTOKEN": edge.authtoken}
        with ServerProcess("sample", tmp_path, "--tunnel=ngrok", env=env, launcher=hurried) as server:
            assert server.url == edge.url
            assert client_of(edge.url).grade([Submission(task, task.patch)])[0].resolved
            # After three refusals the SDK rests for two minutes, and it never leaves a quiet line.
            for outages, (quietly, refusals) in enumerate([(False, 4), (True, 0)], 1):
                edge.refusals = refusals
                edge.lose_line(quietly=quietly)
                wait_until(lambda outages=outages: server.output.count("The tunnel is back") == outages, 100)
                assert requests.get(f"{edge.url}/health", timeout=60).json()["status"] == "ok"
            assert server.stop() == 0
    assert edge.domains == [None, "127.0.0.1", "127.0.0.1"]
    assert server.output.count("The tunnel is down") == 1 and "Traceback" not in server.output


@pytest.mark.parametrize(("authtoken", "words"), [("a-mistyped-authtoken", "ERR_NGROK_107"), ("", "dashboard")])
def test_a_wrong_or_missing_authtoken_is_explained_and_not_shown(edge, tmp_path, authtoken, words):
    server = server_behind(edge, tmp_path, authtoken)
    with pytest.raises(AssertionError, match=words), server:
        pass
    assert server.process.returncode == (1 if authtoken else 2)
    assert "NGROK_AUTHTOKEN" in server.output
    assert "mistyped" not in server.output and "Traceback" not in server.output


def test_an_address_that_the_sdk_cannot_forward_to_is_refused(edge, tmp_path):
    server = server_behind(edge, tmp_path, edge.authtoken)
    server.arguments.append("--host=::1")
    with pytest.raises(AssertionError, match="Leave --host out"), server:
        pass
