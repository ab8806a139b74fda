import json
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from deepagents_rl.cli.commands.kaggle import publish_app
from deepagents_rl.cli.main import build_app
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.hub.repo import HubRepo
from deepagents_rl.publishing import bundle, kaggle_account, shipped
from deepagents_rl.publishing.watching import follow
from scripts.recipe_hours import estimate_of
from tests.publishing.project import GRADER_TOKEN
from tests.standins.loopback import Reply

DATASET = "ada/deepagents-rl-secrets"


def settings():
    return runpy.run_path("kaggle/train_grpo.py")["SETTINGS"]


def test_the_allow_list_covers_every_file_of_the_package():
    paths = (path for path in shipped.PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    names = {path.relative_to(shipped.PACKAGE.parent).as_posix() for path in paths if path.name[0] != "."}
    assert names == shipped.package_files().keys()


def test_push_sends_the_bundle_the_secrets_and_a_pinned_kernel(darl_kaggle, hub, kaggle, package):
    for stray in (".env", "secrets.json", "model.safetensors", ".hidden.py"):
        (package / stray).write_text("stray")
    (package / "link.py").symlink_to(package / ".env")
    kaggle.processing_polls = 2
    darl_kaggle("push", "run.toml", "--set", "train.steps=7", "--set", "run.mode=smoke")

    repo, (kernel,) = hub.repos["ada/coder"], kaggle.kernels
    assert repo.private and len(repo.history("main")) == 2
    assert repo.files("main").keys() - {".gitattributes"} == {
        *("deepagents_rl/__init__.py", "deepagents_rl/__main__.py"),
        *("requirements.txt", "requirements.lock", "inputs.tar.gz", "kernel.toml", "bundle.json"),
    }
    expected = {"slug": "ada/deepagents-rl", "machineShape": "NvidiaTeslaT4", "datasetDataSources": [DATASET]}
    assert kernel.items() >= (expected | {"isPrivate": True, "enableInternet": True, "enableGpu": True}).items()
    assert kernel["text"] == Path("kaggle/train_grpo.py").read_text()
    assert (settings()["commit"], settings()["overrides"]) == (repo.branches["main"], ["run.mode=smoke"])
    config = tomllib.loads(settings()["config"])
    assert config["train"] == {"steps": 7}, "what the user did not choose is left to the device's profile"
    assert not [word for word in (hub.token, GRADER_TOKEN, "private-tunnel") if word in kernel["text"]]
    assert kaggle.datasets[DATASET].private
    (version,) = kaggle.datasets[DATASET].versions
    assert json.loads(version["secrets.json"]).keys() == {"HF_TOKEN", "SWE_GRADER_TOKEN", "SWE_GRADER_URL"}


def test_pushing_again_changes_only_what_changed(darl_kaggle, hub, kaggle, package, monkeypatch):
    (package / "old.py").write_text("")
    darl_kaggle("push", "run.toml")
    repo = hub.repos["ada/coder"]
    HubRepo("ada/coder", hub.token).commit("main", {"README.md": b"card"}, "Final", replaces=lambda path: False)
    head = repo.branches["main"]
    monkeypatch.setenv("SWE_GRADER_TOKEN", "a-newer-token")
    darl_kaggle("push", "run.toml")
    assert settings()["commit"] == repo.branches["main"] == head
    (version,) = kaggle.datasets[DATASET].versions
    assert b"a-newer-token" in version["secrets.json"]

    (package / "old.py").unlink()
    darl_kaggle("push", "run.toml")
    assert "deepagents_rl/old.py" not in repo.files("main") and repo.files("main")["README.md"] == b"card"


def test_push_to_hf_readies_the_folder_for_the_plain_kaggle_command(project, kaggle):
    Path("kaggle").mkdir()
    Path("kaggle/kernel-metadata.json").write_text('{"id_no": 5, "dataset_sources": ["ada/mine"]}', "utf-16")
    publish_app(Path("kaggle"))([], standalone_mode=False)
    assert kaggle.requests == []
    assert json.loads(Path("kaggle/kernel-metadata.json").read_text())["dataset_sources"] == ["ada/mine", DATASET]
    subprocess.run([Path(sys.executable).with_name("kaggle"), "kernels", "push", "-p", "kaggle"], check=True)
    assert kaggle.kernels[0]["slug"] == "ada/deepagents-rl" and "id" not in kaggle.kernels[0]
    assert tomllib.loads(settings()["config"])["run"]["name"] == "shortlist-4b"


def test_the_default_run_needs_nothing_prepared_and_gives_way_to_other_tasks(darl_kaggle, hub, kaggle):
    darl_kaggle("push")
    assert tomllib.loads(settings()["config"])["tasks"]["test"] == "hf:SWE-bench/SWE-bench_Lite:test"
    darl_kaggle("push", "--set", "tasks.train=tasks.jsonl:train")
    assert "env" not in tomllib.loads(settings()["config"])
    darl_kaggle("status", "staged-4b")


def test_too_few_steps_for_the_last_stage_are_pointed_out(darl_kaggle, capsys):
    darl_kaggle("push", "staged", "--dry-run")
    assert "never reaches" not in capsys.readouterr().err
    darl_kaggle("push", "staged", "--set", "train.steps=10", "--dry-run")
    assert "train.steps=10 never reaches" in capsys.readouterr().err


def test_a_dry_run_says_on_one_screen_what_the_run_costs_and_changes_nothing(darl_kaggle, hub, kaggle, capsys):
    darl_kaggle("push", "--dry-run")
    shown = "".join(capsys.readouterr())
    assert len(shown.splitlines()) < 20
    assert "2438 tasks from hf:SWE-Gym/SWE-Gym:train, in localize" in shown and "No tests run" in shown
    assert f"about {estimate_of('shortlist-4b').total() / 3600:.1f} of the week's 30" in shown
    assert "GB on each T4" in shown and "points or more in the share of tasks.test" in shown
    darl_kaggle("push", "run.toml", "--dry-run", "--files")
    assert "deepagents_rl/__main__.py" in capsys.readouterr().out
    assert "ada/coder" not in hub.repos and kaggle.requests == [] and not Path("kaggle").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.id=Qwen/Qwen2.5-Codr-1.5B-Instruct", "the Hub has no model Qwen/Qwen2.5-Codr"),
        ("model.id=Qwen/Qwen3-1.7B@no-such-branch", "the Hub has no model"),
        ("model.memory_gb=1", "This model needs about"),
        ("grader.patience_s=0.1", "127.0.0.1:9|grader"),
    ],
)
def test_a_run_that_cannot_work_starts_no_kernel(project, hub, kaggle, setting, message):
    with pytest.raises(DarlError, match=message):
        build_app()(["kaggle", "push", "run.toml", "--set", setting], standalone_mode=False)
    assert "ada/coder" not in hub.repos and kaggle.requests == []


def test_the_doctor_kernel_takes_no_gpu_and_leaves_the_folder_alone(darl_kaggle, kaggle):
    darl_kaggle("push", "run.toml", "--doctor")
    (kernel,) = kaggle.kernels
    assert not kernel.get("enableGpu") and not kernel.get("machineShape")
    assert "'command': 'doctor'" in kernel["text"] and not Path("kaggle").exists()


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("../src/deepagents_rl/leak.py", GRADER_TOKEN, "leak.py holds SWE_GRADER_TOKEN"),
        ("../src/deepagents_rl/leak.py", "hf_" + "aB" * 17, "leak.py holds a token"),
        ("café train/notes.txt", "stays-at-home", "notes.txt holds NGROK_AUTHTOKEN"),
        ("run.toml", f"[env.options]\nkey = '{GRADER_TOKEN}'", "config holds SWE_GRADER_TOKEN"),
        ("run.toml", "[model]\nid = './tiny'", "cannot see the folder"),
        ("run.toml", "[tasks]\ntrain = 'tasks.jsonl'\neval = 'tasks.jsonl:eval'", "calc-eval"),
        ("run.toml", "[tasks]\ntrain = 'hf:SWE-bench/SWE-bench_Lite:test'", "tasks.eval names tasks that the run"),
        (
            "run.toml",
            "stages = [{train='tasks.jsonl', steps=1}]\ntasks.eval = 'tasks.jsonl:eval'",
            "stage 1.*calc-eval",
        ),
        ("run.toml", "[kaggle]\nkernel = 'My Kernel'", "kaggle.kernel: write it as"),
        ("secrets.json", '{"HF_REPO_ID": "coder"}', "HF_REPO_ID: hub.repo_id: write it as owner/name"),
        ("secrets.json", '{"LANGFUSE_PUBLIC_KEY": "pk-lf-1"}', "(?s)HF_REPO_ID.*HF_TOKEN.*LANGFUSE_SECRET_KEY"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(darl_kaggle, hub, kaggle, path, text, message):
    Path(path).write_text(text)
    with pytest.raises(InputError, match=message):
        darl_kaggle("push", "run.toml")
    assert hub.requests == kaggle.requests == []


def test_the_home_grader_is_required_only_for_tasks_that_need_docker(darl_kaggle, hub):
    Path("secrets.json").write_text(json.dumps({"HF_TOKEN": hub.token, "HF_REPO_ID": "https://huggingface.co/a/b/"}))
    darl_kaggle("push", "run.toml", "--dry-run")
    for recipe in ("smoke", "localize", "planted-4b", "staged"):
        darl_kaggle("push", recipe, "--dry-run")
    with pytest.raises(InputError, match=r"(?s)SWE_GRADER_URL.*SWE_GRADER_TOKEN"):
        darl_kaggle("push", "staged", "--set", "grader.runtime=docker", "--dry-run")


def test_inputs_past_the_limit_are_refused(darl_kaggle, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_INPUT_BYTES", 100)
    with pytest.raises(InputError, match="a bundle holds"):
        darl_kaggle("push", "run.toml")


def test_every_refusal_by_kaggle_is_a_failure(darl_kaggle, kaggle, monkeypatch):
    kaggle.refusal = "Maximum weekly GPU quota reached."
    with pytest.raises(DarlError, match="refused the kernel: Maximum weekly GPU quota"):
        darl_kaggle("push")
    kaggle.refusal = None
    Path("kaggle/kernel-metadata.json").write_text('{"dataset_sources": ["ada/mispelt"]}')
    with pytest.raises(DarlError, match="without the datasets ada/mispelt"):
        darl_kaggle("push")
    Path("kaggle/kernel-metadata.json").write_text('{"model_sources": ["ada/model/pytorch/small/1"]}')
    with pytest.raises(DarlError, match="without the models ada/model"):
        darl_kaggle("push")
    kaggle.statuses = ["RUNNING", "ERROR"]
    with pytest.raises(DarlError, match="still running"):
        darl_kaggle("push")
    kaggle.datasets[DATASET].private = False
    with pytest.raises(DarlError, match="is public"):
        darl_kaggle("push")
    assert (len(kaggle.kernels), kaggle.datasets[DATASET].number) == (2, 3)
    monkeypatch.setenv("KAGGLE_KEY", "revoked")
    with pytest.raises(DarlError, match="credentials were refused"):
        darl_kaggle("push")
    monkeypatch.delenv("KAGGLE_KEY")
    with pytest.raises(DarlError, match="not signed in"):
        darl_kaggle("push")


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"code": 409, "message": "The title is in use."}, 200),
        ({"error": {"code": 409, "message": "The title is in use."}}, 409),
        ({"message": "The title is in use."}, 403),
        ({"message": "The title is in use."}, 422),
    ],
)
def test_a_refusal_gives_kaggles_words_and_is_no_outage(project, kaggle, body, status):
    publish_app(Path("kaggle"))(["smoke"], standalone_mode=False)
    kaggle.refusal = Reply(body, status)
    with pytest.raises(DarlError, match="The title is in use") as refused:
        kaggle_account.KaggleAccount().push_kernel(Path("kaggle"))
    assert not isinstance(refused.value, kaggle_account.KaggleUnreachable)


def test_a_login_that_expires_during_a_run_is_renewed(darl_kaggle, kaggle, monkeypatch):
    darl_kaggle("push")
    monkeypatch.delenv("KAGGLE_KEY")
    login = {"refresh_token": kaggle.refresh_token, "access_token": kaggle.login_token, "username": "ada"}
    (saved := Path("~/.kaggle/credentials.json").expanduser()).parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps(login | {"access_token_expiration": "2999-01-01T00:00:00+00:00"}))
    kaggle.statuses = ["RUNNING", "COMPLETE"]
    account = kaggle_account.KaggleAccount()
    changes = follow(account, "ada/deepagents-rl")
    assert next(changes).state == "running"
    kaggle.login_token = "second-login-token"
    assert next(changes).state == "complete"
    kaggle.login_token = kaggle.refresh_token = "revoked"
    with pytest.raises(DarlError, match="kaggle auth login"):
        account.status("ada/deepagents-rl")


def test_a_sign_in_page_is_an_outage_and_a_new_state_is_named(darl_kaggle, kaggle):
    darl_kaggle("push")
    kaggle.statuses = ["RUNNING", Reply(b"<html>Hotel network</html>"), "HIBERNATING"]
    with pytest.raises(DarlError, match=r"HIBERNATING.*upgrade kaggle"):
        darl_kaggle("status")


def test_an_access_token_names_the_owner(darl_kaggle, kaggle, monkeypatch):
    monkeypatch.delenv("KAGGLE_USERNAME")
    monkeypatch.setenv("KAGGLE_API_TOKEN", kaggle.access_token)
    darl_kaggle("push", "--set", "kaggle.kernel=second-run")
    assert kaggle.kernels[0]["slug"] == "ada/second-run"


def test_status_follows_through_an_outage_and_fails_with_the_kernel(darl_kaggle, kaggle, capsys):
    with pytest.raises(DarlError, match="no kernel ada/deepagents-rl"):
        darl_kaggle("status")
    darl_kaggle("push")
    capsys.readouterr()
    kaggle.statuses, kaggle.log = ["QUEUED", "QUEUED", "RUNNING", "RUNNING", "ERROR"], [f"refused {GRADER_TOKEN}"]
    darl_kaggle("status", "--once")
    kaggle.fail("GetKernelSessionStatus", 502, times=2, skip=1)
    with pytest.raises(DarlError, match="ended as error"):
        darl_kaggle("status")
    printed = capsys.readouterr()
    assert [line.split()[-1] for line in printed.out.splitlines()] == ["queued", "queued", "running", "error"]
    assert "refused <SWE_GRADER_TOKEN>" in printed.err


def test_a_silent_kaggle_does_not_hang_the_command(darl_kaggle, kaggle, monkeypatch):
    monkeypatch.setattr(kaggle_account, "REQUEST_S", 2)
    kaggle.fail("GetKernelSessionStatus", "hang")
    with pytest.raises(DarlError, match="no answer"):
        darl_kaggle("status")


def test_pull_gives_a_whole_run_folder_or_none(darl_kaggle, kaggle):
    darl_kaggle("push")
    kaggle.output, kaggle.log = {f"run/checkpoint-1/{n}.json": b"%d" % n for n in range(25)}, ["Done."]
    kaggle.fail("/output/.*24", 500, times=1)
    with pytest.raises(DarlError, match="could not download"):
        darl_kaggle("pull", "--out", "runs/mine")
    assert list(Path("runs").iterdir()) == []
    darl_kaggle("pull", "--out", "runs/mine")
    assert len(list(Path("runs/mine/checkpoint-1").iterdir())) == 25
    assert Path("runs/mine/kernel.log").read_text() == "Done.\n"
    with pytest.raises(InputError, match="not empty"):
        darl_kaggle("pull", "--out", "runs/mine")
