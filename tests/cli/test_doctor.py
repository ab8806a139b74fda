import json
import shutil
from pathlib import Path

import pytest

from deepagents_rl.cli import checks
from deepagents_rl.cli.main import build_app
from deepagents_rl.config import load_config
from deepagents_rl.errors import DarlError
from deepagents_rl.secrets import Secrets
from tests.publishing.project import make_project
from tests.standins.hub import HubStandIn
from tests.standins.langfuse_server import LangfuseStandIn
from tests.standins.wandb_server import WandbStandIn
from tests.tiny_model import make_tiny_model


@pytest.fixture
def services(tmp_path, monkeypatch):
    with HubStandIn() as hub, WandbStandIn() as wandb, LangfuseStandIn() as langfuse:
        hub.aim(monkeypatch)
        secrets = {"HF_TOKEN": hub.token, "HF_REPO_ID": "ada/coder"} | wandb.env | langfuse.env
        monkeypatch.chdir(make_project(tmp_path / "project", **secrets))
        monkeypatch.delenv("WANDB_MODE", raising=False)
        monkeypatch.setattr(checks, "find_spec", lambda name: None)  # a laptop's install
        yield hub


@pytest.fixture
def doctor(services, capsys):
    def run(*overrides):
        failure = None
        try:
            build_app()(
                ["doctor", "run.toml", "--json", *(f"--set={item}" for item in overrides)], standalone_mode=False
            )
        except DarlError as error:
            failure = error
        findings = {row["check"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
        assert bool(failure) == any(row["status"] == "fail" for row in findings.values())
        return {name: f"{row['status']}: {row['detail']}" for name, row in findings.items()}

    return run


def test_a_sound_set_up_passes(doctor):
    found = doctor("sandbox.tier=unconfined")
    assert [found[name][:2] for name in ("secrets", "hub", "wandb", "langfuse", "tasks", "grader")] == ["ok"] * 6, found
    assert "The reference fix of calc-train resolves it" in found["grader"]
    assert found["sandbox"].startswith("warn") and found["gpu"].startswith("skip") and "[train]" in found["gpu"]


def test_each_failure_has_its_fix_and_stops_no_other_check(doctor, services, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", services.read_token)
    monkeypatch.setenv("WANDB_API_KEY", "revoked-key")
    monkeypatch.setenv("LANGFUSE_SECRET_KEY", "revoked-key")
    usage = shutil.disk_usage(".")._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    Path("café train/test_calc.py").write_text("def test_add():\n    assert False\n")
    found = doctor("sandbox.tier=unconfined")
    fixes = {
        "hub": "HF_TOKEN",
        "wandb": "DARL_WANDB=0",
        "langfuse": "region",
        "disk": "DARL_CACHE",
        "grader": "tasks check",
    }
    for name, fix in fixes.items():
        assert found[name].startswith("fail") and fix in found[name], found[name]


def test_docker_tasks_on_arm_and_a_grader_that_is_not_there(doctor, services, monkeypatch):
    rows = map(json.loads, Path("tasks.jsonl").read_text().splitlines())
    docker = {"test_cmd": None, "image": "example/image", "eval_script": "true"}
    Path("tasks.jsonl").write_text(json.dumps([row | docker for row in rows]))
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    found = doctor(f"grader.url={services.url}", "grader.patience_s=0", "sandbox.tier=unconfined")
    assert found["docker"].startswith("warn") and "linux/amd64" in found["docker"]
    assert found["secrets"].startswith("fail") and "SWE_GRADER_TOKEN" in found["secrets"]
    assert found["grader"].startswith("fail")


def test_with_no_config_it_checks_the_default_recipe(services, capsys):
    with pytest.raises(DarlError, match="failed: tasks"):
        build_app()(["doctor"], standalone_mode=False)
    assert "SWE-Gym/SWE-Gym" in capsys.readouterr().out


def test_the_gpu_check_gives_the_plan_or_says_that_it_will_not_fit(tmp_path):
    model = f"model.id={make_tiny_model(tmp_path)}"
    assert checks.gpu(load_config(None, [model]), Secrets()).status == "ok"
    with pytest.raises(DarlError):
        checks.gpu(load_config(None, [model, "model.memory_gb=0.0001"]), Secrets())


def test_it_says_which_secrets_a_push_lacks(doctor):
    assert doctor()["push"].startswith("ok")
    Path("secrets.json").write_text("{}")
    assert doctor()["push"].startswith("warn: `darl kaggle push` needs HF_REPO_ID and HF_TOKEN.")
