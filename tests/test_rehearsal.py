"""The whole path from a laptop to Kaggle and back: real clients against stand-ins, the real grader, real training.

The slow version also installs the pinned dependencies. It needs DARL_TEST_IMAGE_PYTHON: an interpreter with pip
and torch, as Kaggle's image has (Python 3.13, torch 2.11).
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deepagents_rl.cache import cache_dir
from deepagents_rl.hub.store import HubStore
from deepagents_rl.recipes import DEFAULT, load_recipe
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets
from deepagents_rl.tasks.patches.writing import make_patch
from tests.grading.server_process import ServerProcess
from tests.publishing.project import GRADER_TOKEN, make_project
from tests.standins.hub import HubStandIn
from tests.standins.hub_datasets import HubDatasets
from tests.standins.kaggle_api import KaggleStandIn
from tests.standins.langfuse_server import LangfuseStandIn
from tests.standins.wandb_server import WandbStandIn
from tests.tasks.factory import commit_files
from tests.tasks.test_loading import parquet
from tests.tiny_model import make_tiny_model

CHECKOUT = Path(__file__).resolve().parents[1]
CONFIG = """
[model]
id = "org/tiny"
[env]
max_turns = 1
max_turn_tokens = 8
worked_example = false
[reward]
function = "variety:reward"
[train]
steps = 1
save_every = 1
group_size = 2
groups_per_step = 1
"""
# A random model fixes nothing. This reward still differs between its tries, so that the weights move.
REWARD = "def reward(task, episode):\n    return sum(episode.turns[0].text.encode()) % 997 / 997\n"


def succeed(command, cwd, env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def clone(folder):
    for name in ("src", "kaggle"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("push_to_hf.py", "pyproject.toml", "requirements.lock", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


class Rehearsal:
    def __init__(self, folder, hub, kaggle, wandb, langfuse):
        self.folder, self.hub, self.kaggle, self.wandb, self.langfuse = folder, hub, kaggle, wandb, langfuse
        hub.add_model("org/tiny", make_tiny_model(folder / "tiny"))
        self.laptop = make_project(folder / "laptop", CONFIG)
        (self.laptop / "variety.py").write_text(REWARD)
        clone(self.laptop)
        self.printed = []

    def fill_in_secrets(self, grader):
        secrets = {"HF_TOKEN": self.hub.token, "HF_REPO_ID": "ada/coder"} | self.wandb.env | self.langfuse.env
        secrets |= {"SWE_GRADER_URL": grader.url, "SWE_GRADER_TOKEN": grader.token}
        (self.laptop / "secrets.json").write_text(json.dumps(secrets))

    def on_laptop(self, *command, **env):
        self.printed.append(succeed(command, self.laptop, self.hub.env | self.kaggle.env(self.folder / "home") | env))

    def run_kernel(self, python=sys.executable, *, install=False, **attached):
        """A new machine, with only the script that Kaggle received and the datasets that it names."""
        root = self.folder / f"session-{len(self.kaggle.kernels)}"
        self.kaggle.mount(root)
        (root / "tmp").mkdir()
        (root / "script.py").write_text(self.kaggle.kernels[-1]["text"])
        env = self.hub.env | attached | {"DARL_KAGGLE_ROOT": str(root), "TMPDIR": str(root / "tmp")}
        env |= {"HF_HOME": str(root / "tmp" / "hub"), "DARL_CACHE": str(cache_dir()), "CUDA_VISIBLE_DEVICES": ""}
        env |= {} if install else {"DARL_KERNEL_PYTHON": str(python)}
        self.printed.append(succeed([python, root / "script.py"], root / "working", env))
        files = [path for path in (root / "working").rglob("*") if path.is_file()]
        self.kaggle.output = {str(path.relative_to(root / "working")): path.read_bytes() for path in files}
        self.kaggle.log = self.printed[-1].splitlines()
        return RunLayout(root / "working" / "run")

    def assert_no_secret_left_its_place(self):
        uploads = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data for data in self.hub.uploaded)
        places = {
            "the Hub": b"".join(uploads),
            "W&B": self.wandb.received,
            "Langfuse": self.langfuse.received,
            "the kernel": json.dumps(self.kaggle.kernels).encode(),
            "its output": b"".join(self.kaggle.output.values()),
            "the logs": "".join(self.printed).encode(),
        }
        planted = (self.hub.token, self.wandb.api_key, self.langfuse.secret_key, self.kaggle.key, GRADER_TOKEN)
        assert all(places.values())
        assert [(place, key) for place, data in places.items() for key in planted if key.encode() in data] == []


@pytest.fixture
def services(tmp_path, monkeypatch):
    with HubStandIn() as hub, KaggleStandIn() as kaggle, WandbStandIn() as wandb, LangfuseStandIn() as langfuse:
        hub.aim(monkeypatch)
        monkeypatch.delenv("WANDB_MODE", raising=False)
        yield Rehearsal(tmp_path, hub, kaggle, wandb, langfuse)


@pytest.fixture
def rehearsal(services, tmp_path):
    with ServerProcess(services.laptop / "tasks.jsonl", tmp_path / "grader", token=GRADER_TOKEN) as grader:
        services.fill_in_secrets(grader)
        yield services


@pytest.fixture
def image_python():
    if not (python := os.environ.get("DARL_TEST_IMAGE_PYTHON")):
        pytest.skip("set DARL_TEST_IMAGE_PYTHON to an interpreter that has pip and torch")
    return python


def test_a_run_goes_to_kaggle_outlives_its_kernel_and_comes_back(rehearsal):
    from peft import AutoPeftModelForCausalLM

    darl = (sys.executable, "-m", "deepagents_rl", "kaggle")
    rehearsal.on_laptop(*darl, "push", "run.toml")
    first = rehearsal.run_kernel()
    rehearsal.on_laptop(sys.executable, "push_to_hf.py", "run.toml", "--set", "train.steps=2")
    rehearsal.on_laptop(Path(sys.executable).with_name("kaggle"), "kernels", "push", "-p", "kaggle")
    second = rehearsal.run_kernel()
    rehearsal.on_laptop(*darl, "pull", "--out", "pulled")

    assert second.manifest.read_text() == first.manifest.read_text()
    events = [json.loads(line) for line in (rehearsal.laptop / "pulled" / "events.jsonl").read_text().splitlines()]
    assert [event["step"] for event in events if event["kind"] == "step"] == [1, 2]
    at_the_end = [event["kind"] for event in events if event["step"] == 2 and event["kind"] != "notice"]
    assert at_the_end == ["step", "eval", "traces_flushed", "checkpoint", "push", "finished"]

    repo = rehearsal.hub.repos["ada/coder"]
    revisions = sorted(branch for branch in repo.branches if "grpo" in branch)
    assert revisions == ["grpo-step-0-baseline", "grpo-step-1-final", "grpo-step-2-final"]
    weights = [repo.files(revision)["adapter_model.safetensors"] for revision in (*revisions, "main")]
    assert (
        len(set(weights)) == 3
        and weights[2] == weights[3] == (second.adapter / "adapter_model.safetensors").read_bytes()
    )
    assert b"| baseline |" in repo.files("main")["README.md"] and "bundle.json" in repo.files("main")
    loaded = rehearsal.folder / "loaded"
    HubStore("ada/coder", rehearsal.hub.token, "default", second, Secrets()).load_revision(revisions[-1], loaded)
    model = AutoPeftModelForCausalLM.from_pretrained(loaded, cache_dir=rehearsal.folder / "models")
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

    (run,) = rehearsal.wandb.runs.values()
    assert [step for step, _ in run.logged("rollout/reward_total")] == [1, 2]
    assert run.logged("hf/final_revision")[-1] == (2, "grpo-step-2-final")
    assert run.logged("langfuse/ckpt_trace_id")[-1][1] in rehearsal.langfuse.traces
    rehearsal.assert_no_secret_left_its_place()


def publish_issues(datasets, spec, github):
    """Three rows in SWE-bench's columns, on a repository of their own."""
    _, name, split = spec.split(":")
    files = {f"app/{word}.py": f"def {word}_{split}():\n    return 0\n" for word in ("load", "save", "print")}
    shared = {"repo": f"acme/{split}", "base_commit": commit_files(github / f"{split}.git", files), "version": "1.0"}
    shared |= {"hints_text": "", "test_patch": "", "FAIL_TO_PASS": ["tests/test_app.py::test"], "PASS_TO_PASS": []}
    rows = [
        shared
        | {"instance_id": f"acme__{split}-{number}", "problem_statement": f"{text.split()[1]} gives nothing"}
        | {"patch": make_patch(path, text, text.replace("0", "1"))}
        for number, (path, text) in enumerate(files.items())
    ]
    datasets.publish(name, {f"data/{split}-00000-of-00001.parquet": parquet(rows)})


def test_a_fresh_clone_with_only_its_secrets_runs_the_default_recipe(services, tmp_path, monkeypatch):
    recipe, hub = load_recipe(DEFAULT), services.hub
    services.laptop = clone(tmp_path / "fresh")
    (services.laptop / "secrets.json").write_text(json.dumps({"HF_TOKEN": hub.token, "HF_REPO_ID": "ada/coder"}))
    hub.add_model(recipe.model.id, tmp_path / "tiny")
    mirror = {"COUNT": "1", "KEY_0": f"url.{tmp_path}/github/.insteadOf", "VALUE_0": "https://github.com/acme/"}
    for name, value in mirror.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    small = ("train.steps=2", "train.groups_per_step=1", "train.group_size=2", "env.max_turn_tokens=16")
    with HubDatasets() as hub.datasets:
        for spec in recipe.task_specs():
            publish_issues(hub.datasets, spec, tmp_path / "github")
        services.on_laptop(sys.executable, "push_to_hf.py", *(f"--set={value}" for value in small))
        services.on_laptop(Path(sys.executable).with_name("kaggle"), "kernels", "push", "-p", "kaggle")
        layout = services.run_kernel(HF_TOKEN=hub.token)  # this way, the user attaches it on Kaggle

    events = [json.loads(line) for line in (layout.root / "events.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["kind"] == "step"]
    assert [event["step"] for event in steps] == [1, 2] and steps[0]["metrics"]["sft/demonstrations"] == 3
    final = [event for event in events if event["kind"] == "eval"][-1]
    assert (final["split"], final["step"], final["episodes"], final["n_faults"]) == ("test", 2, 3, 0)
    assert {name: versus["resolved_a"] for name, versus in final["versus_trivial"].items()} == {"bm25": 1, "clues": 1}
    assert events[-1]["status"] == "complete"
    card = hub.repos["ada/coder"].files("main")["README.md"].decode()
    assert "From `bm25`, which learns nothing" in card and "darl locate path" in card
    services.on_laptop(sys.executable, "-m", "deepagents_rl", "locate", "kaggle", "a bug", "--adapter", "ada/coder")
    assert "Using the prompt and limits that ada/coder was trained with" in services.printed[-1]


@pytest.mark.slow
def test_from_a_wheel_the_kernel_installs_its_pins_and_passes_doctor_and_smoke(rehearsal, image_python):
    site = rehearsal.folder / "site"
    succeed([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, "."], rehearsal.laptop, {})
    for name in ("src", "kaggle"):
        shutil.rmtree(rehearsal.laptop / name)
    push = (sys.executable, "-m", "deepagents_rl", "kaggle", "push", "run.toml")

    rehearsal.on_laptop(*push, "--doctor", PYTHONPATH=str(site))
    assert str(site) in rehearsal.printed[-1]
    rehearsal.run_kernel(image_python, install=True)
    assert "The reference fix of calc-train resolves it" in rehearsal.printed[-1]

    rehearsal.on_laptop(*push, "--set", "run.mode=smoke", PYTHONPATH=str(site))
    layout = rehearsal.run_kernel(rehearsal.folder / "session-1/tmp/deepagents-rl/venv/bin/python")
    assert json.loads(layout.smoke_report.read_text())["hard_ok"]
    repo = rehearsal.hub.repos["ada/coder"]
    assert any(branch.startswith("default-smoke-") for branch in repo.branches)
    assert not any(branch.startswith("grpo") for branch in repo.branches) and "README.md" not in repo.files("main")
    rehearsal.assert_no_secret_left_its_place()
