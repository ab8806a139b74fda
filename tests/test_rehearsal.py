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
from deepagents_rl.runs.layout import RunLayout
from deepagents_rl.secrets import Secrets
from tests.grading.server_process import ServerProcess
from tests.publishing.project import GRADER_TOKEN, make_project
from tests.standins.hub import HubStandIn
from tests.standins.kaggle_api import KaggleStandIn
from tests.standins.langfuse_server import LangfuseStandIn
from tests.standins.wandb_server import WandbStandIn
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


class Rehearsal:
    def __init__(self, folder, hub, kaggle, wandb, langfuse):
        self.folder, self.hub, self.kaggle, self.wandb, self.langfuse = folder, hub, kaggle, wandb, langfuse
        hub.add_model("org/tiny", make_tiny_model(folder / "tiny"))
        self.laptop = make_project(folder / "laptop", CONFIG)
        (self.laptop / "variety.py").write_text(REWARD)
        for name in ("src", "kaggle"):
            shutil.copytree(CHECKOUT / name, self.laptop / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("push_to_hf.py", "pyproject.toml", "requirements.lock", "README.md", "LICENSE"):
            shutil.copy(CHECKOUT / name, self.laptop)
        self.printed = []

    def fill_in_secrets(self, grader):
        secrets = {"HF_TOKEN": self.hub.token, "HF_REPO_ID": "ada/coder"} | self.wandb.env | self.langfuse.env
        secrets |= {"SWE_GRADER_URL": grader.url, "SWE_GRADER_TOKEN": grader.token}
        (self.laptop / "secrets.json").write_text(json.dumps(secrets))

    def on_laptop(self, *command, **env):
        self.printed.append(succeed(command, self.laptop, self.hub.env | self.kaggle.env(self.folder / "home") | env))

    def run_kernel(self, python=sys.executable, *, install=False):
        """A new machine, with only the script that Kaggle received and the datasets that it names."""
        root = self.folder / f"session-{len(self.kaggle.kernels)}"
        self.kaggle.mount(root)
        (root / "tmp").mkdir()
        (root / "script.py").write_text(self.kaggle.kernels[-1]["text"])
        env = self.hub.env | {"DARL_KAGGLE_ROOT": str(root), "TMPDIR": str(root / "tmp")}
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
def rehearsal(tmp_path, monkeypatch):
    with HubStandIn() as hub, KaggleStandIn() as kaggle, WandbStandIn() as wandb, LangfuseStandIn() as langfuse:
        hub.aim(monkeypatch)
        monkeypatch.delenv("WANDB_MODE", raising=False)
        rehearsal = Rehearsal(tmp_path, hub, kaggle, wandb, langfuse)
        with ServerProcess(rehearsal.laptop / "tasks.jsonl", tmp_path / "grader", token=GRADER_TOKEN) as grader:
            rehearsal.fill_in_secrets(grader)
            yield rehearsal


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
