"""Pulls, the disk budget and other engines' ways, on a stand-in: the real engine has no registry."""

import json
from contextlib import closing, contextmanager

import pytest

from deepagents_rl.errors import Fault
from deepagents_rl.sandbox.container import engine_answers
from deepagents_rl.sandbox.container import images as module
from deepagents_rl.sandbox.container.container import Container, open_container
from deepagents_rl.sandbox.container.engine import Engine, Limits
from tests.standins.docker_engine import DockerEngine

GB = 10**9
LIMITS = Limits(memory=GB, cpus=2, processes=100, file_size=GB, lifetime_s=60)
KINDS = ["docker", "containerd", "podman"]
LIMITED = "toomanyrequests: You have reached your unauthenticated pull rate limit."


@pytest.fixture(autouse=True)
def standin(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "FIRST_WAIT_S", 0.01)
    monkeypatch.setattr(module, "PATIENCE_WHILE_GRADING_S", 0.05)
    with DockerEngine() as standin:
        monkeypatch.setenv("DOCKER_HOST", standin.host)
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.setenv("DARL_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("DOCKER_TLS_VERIFY", raising=False)
        yield standin


@contextmanager
def open_images(disk_gb=60):
    with closing(Engine()) as engine:
        yield module.Images(engine, disk_gb)


def use(*names, disk_gb=60):
    platforms = []
    with open_images(disk_gb) as images:
        for name in names:
            with images.use(name) as platform:
                platforms.append(platform)
    return platforms


def prepare(*names, disk_gb=60, progress=print):
    """What stopped each, or None."""
    problems = []
    with open_images(disk_gb) as images:
        for name in names:
            try:
                problems.append(images.prepare(name, progress))
            except Fault as fault:
                problems.append(str(fault))
    return problems


def present(standin):
    return sorted(name.removesuffix(":latest") for name in standin.images)


@pytest.mark.parametrize("kind", KINDS)
def test_only_our_least_recently_used_image_is_evicted_even_after_a_restart(standin, kind):
    standin.kind = kind
    for name in ("theirs", "a", "b", "c"):
        standin.publish(name)
    standin.images["theirs:latest"] = standin.registry["theirs:latest"]
    use("theirs", "a", "b", disk_gb=2.9)
    use("a", "c", disk_gb=2.9)
    assert present(standin) == ["a", "c", "theirs"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_budget_holds_and_is_used_beside_the_users_own_images(standin, kind):
    standin.kind = kind
    for number in range(10):
        standin.publish(f"theirs{number}", own=GB // 10, shared=2 * GB)
    standin.images |= standin.registry
    use(*(standin.publish(f"ours{number}", own=GB // 2, shared=2 * GB) for number in range(12)), disk_gb=7)
    assert sum(name.startswith("theirs") for name in standin.images) == 10
    standin.images = {name: image for name, image in standin.images.items() if name.startswith("ours")}
    assert 5 * GB < standin.bytes_used <= 7 * GB


def test_a_name_that_the_user_has_since_rebuilt_is_not_evicted(standin):
    use(standin.publish("a"), disk_gb=1.5)
    standin.images["a:latest"].id = "sha256:rebuilt"
    use(standin.publish("b", own=2 * GB), disk_gb=1.5)
    assert present(standin) == ["a", "b"]


def test_preparing_takes_what_fits_counting_shared_layers_once(standin):
    problems = prepare(*(standin.publish(name, shared=2 * GB) for name in "abcd"), "a", disk_gb=4.5)
    assert [problem is None for problem in problems] == [True, True, False, False, True]
    assert "disk_gb" in problems[3] and present(standin) == ["a", "b"] and len(standin.pulls) == 3


def test_an_image_that_does_not_exist_is_given_up_at_once(standin):
    assert "could not be pulled" in prepare("absent")[0] and len(standin.pulls) == 1


def test_a_pull_limit_is_waited_out_in_advance_with_progress(standin):
    standin.pull_errors = [(429, "slow down"), (500, LIMITED), "unexpected EOF", *[LIMITED] * 3]
    lines = []
    assert prepare(standin.publish("a"), progress=lines.append) == [None]
    assert sum("pull limit" in line for line in lines) == 5 and "Pulling a: 400 of 1000 MB" in lines


@pytest.mark.parametrize(
    ("error", "outlasted"),
    [
        ('Get "https://registry-1.docker.io/v2/": dial tcp: lookup registry-1.docker.io: no such host', True),
        ("received unexpected HTTP status: 503 Service Unavailable", True),
        ("unexpected status from HEAD request to https://hub.test/v2/a/manifests/latest: 503 Unavailable", True),
        ("failed to copy: unexpected status code https://hub.test/v2/a/blobs/sha256:1: 502 Bad Gateway", True),
        ("error from registry: service unavailable", True),
        ("unexpected status from HEAD request to https://hub.test/v2/a-503/manifests/latest: 400 Bad Request", False),
        ('Get "https://mistyped.test/v2/": dial tcp: lookup mistyped.test: no such host', False),
    ],
)
def test_preparing_outlasts_an_outage_in_any_engines_words(standin, error, outlasted):
    standin.pull_errors = [(500, error)] * 5
    assert (prepare(standin.publish("a")) == [None]) is outlasted


def test_a_stalled_pull_is_started_again(standin, monkeypatch):
    monkeypatch.setattr("deepagents_rl.sandbox.container.engine.SILENCE_S", 1.5)
    standin.pull_errors = ["silent", "stuck"]
    assert prepare(standin.publish("a")) == [None] and len(standin.pulls) == 3


@pytest.mark.filterwarnings("ignore:.*not installed or not available")
@pytest.mark.parametrize(("settings", "user"), [({}, "ada"), ({"credsStore": "not-installed"}, None)])
def test_a_pull_uses_the_login_and_outlives_a_broken_credential_helper(standin, tmp_path, settings, user):
    logins = {"https://index.docker.io/v1/": {"auth": "YWRhOnNlY3JldA=="}}  # ada:secret
    (tmp_path / "config.json").write_text(json.dumps({"auths": logins} | settings))
    assert prepare(standin.publish("a")) == [None] and standin.login.get("username") == user


def test_a_pull_limit_that_lasts_is_a_fault_while_grading(standin):
    standin.pull_errors = [LIMITED] * 20
    with pytest.raises(Fault, match="docker login"):
        use(standin.publish("a"))


def test_the_platform_is_named_on_arm(standin, caplog):
    standin.architecture = "aarch64"
    assert use(standin.publish("a.x86_64"), standin.publish("b")) == ["linux/amd64"] * 2
    assert [platform for _, platform in standin.pulls] == ["linux/amd64", None, "linux/amd64"]
    assert caplog.text.count("emulated") == 1


def test_an_engine_with_no_cgroups_gets_a_request_that_it_takes_with_limits_that_it_keeps(standin):
    standin.has_cgroups = False
    with (
        open_images() as images,
        pytest.raises(Fault, match="the stand-in runs no container"),
        open_container(images, standin.publish("a"), LIMITS),
    ):
        pass
    ulimits = {limit["Name"]: limit["Hard"] for limit in standin.asked_for[0]["HostConfig"]["Ulimits"]}
    assert ulimits["data"] == GB and ulimits["nproc"]


def test_an_engine_that_does_not_answer_is_named(standin):
    standin.fail("version", "lost")
    assert not engine_answers()
    with pytest.raises(Fault, match="docker info"):
        Engine()


def test_a_frozen_engine_is_a_fault_and_no_timeout(standin):
    with closing(Engine()) as engine, pytest.raises(Fault, match="docker info"):
        standin.fail("start|kill", "hang")
        engine.api.timeout = 0.5
        Container(engine, "running", "a").execute(["true"], "/", 0.1, {})
