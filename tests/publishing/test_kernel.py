"""The script that Kaggle receives, on the standard library alone. tests/test_rehearsal.py has it really train."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.config import load_config
from deepagents_rl.config.loading import VARIABLES
from deepagents_rl.publishing import shipped
from deepagents_rl.publishing.kernel import KernelSettings, render_script
from deepagents_rl.secrets import SECRET_NAMES, WANDB_SETTINGS
from deepagents_rl.tasks import load_tasks
from tests.publishing.project import GRADER_TOKEN
from tests.standins.loopback import LoopbackServer, Reply, route

SCRIPT = Path(__file__).parents[2] / "kaggle" / "train_grpo.py"


@pytest.fixture
def start(kaggle, tmp_path):
    def start_kernel(*, as_cell=False, python=None, **env):
        root = tmp_path / "session"
        if not root.exists():
            kaggle.mount(root)
        (root / "script.py").write_text(kaggle.kernels[-1]["text"])
        source = ["-c", kaggle.kernels[-1]["text"]] if as_cell else [root / "script.py"]
        env = {"DARL_KAGGLE_ROOT": str(root), "TMPDIR": str(tmp_path), **env}
        return subprocess.Popen(
            [python, *source] if python else [sys.executable, "-S", *source],
            cwd=root / "working",
            env=os.environ | ({} if python else {"DARL_KERNEL_PYTHON": sys.executable}) | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start_kernel


def report(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return json.loads(output.splitlines()[-1])


def test_the_kernel_looks_for_every_name_that_the_package_reads():
    assert set(runpy.run_path(str(SCRIPT))["NAMES"]) == {*SECRET_NAMES, *VARIABLES, *WANDB_SETTINGS}


@given(st.text() | st.just('\n# </settings>\n"""\\1\\g<0>'))
def test_a_config_stays_text_inside_the_script(text):
    settings = KernelSettings(command="train", repo_id="a/b", commit="c", config=text, overrides=[text], required=[])
    names = {"__name__": "kernel"}
    exec(render_script(settings), names)
    assert names["SETTINGS"] == settings.model_dump()


@pytest.mark.parametrize("as_cell", [False, True])
def test_it_trains_from_the_pinned_commit_with_its_inputs(darl_kaggle, start, hub, package, tmp_path, as_cell):
    Path("my_reward.py").write_text("def short(task, episode):\n    return 0\n")
    with Path("run.toml").open("a") as config:
        config.write('[reward]\nfunction = "my_reward:short"\n[[stages]]\ntrain = "tasks.jsonl:train"\nsteps = 1\n')
    darl_kaggle("push", "run.toml", "--set", "run.mode=smoke")
    hub.repos["ada/coder"].commit("main", {}, None)
    hub.fail("resolve-cache.*__main__", "garble", times=1)

    seen = report(start(as_cell=as_cell, PYTHONPATH="/kaggle/lib"))
    command, config, *flags, limit = seen["argv"]
    assert [command, *flags] == [
        "train",
        "--set=run.mode=smoke",
        "--out",
        f"{tmp_path}/session/working/run",
        "--resume",
        "--set",
    ]
    assert 11 * 3600 < int(limit.removeprefix("run.time_limit_s=")) < 12 * 3600
    assert seen["env"]["SWE_GRADER_TOKEN"] == GRADER_TOKEN and "/kaggle/lib" not in seen["env"]["PYTHONPATH"]
    assert list((tmp_path / "session" / "working").iterdir()) == []
    config = tomllib.loads(Path(config).read_text())
    assert config["stages"][0]["train"] == config["tasks"]["train"]
    (task,) = load_tasks(Path(seen["cwd"], config["tasks"]["train"]))
    source = Path(task.repo)
    assert source.is_relative_to(seen["cwd"]) and Path(seen["cwd"], "my_reward.py").is_file()
    assert (source / "start.sh").is_symlink() and os.access(source / "run.sh", os.X_OK)


def test_a_script_with_no_settings_trains_the_last_push_from_main(darl_kaggle, start, kaggle):
    darl_kaggle("push")
    kaggle.kernels[-1]["text"] = render_script(
        KernelSettings(command="train", repo_id="", commit="main", config="", overrides=[], required=["HF_REPO_ID"])
    )
    seen = report(start(HF_REPO_ID="ada/coder"))
    config = load_config(Path(seen["argv"][1]))
    assert (config.run.name, config.tasks.train) == ("shortlist-4b", "hf:SWE-Gym/SWE-Gym:train")


def test_a_request_to_stop_reaches_the_trainer_whose_failure_fails_the_kernel(darl_kaggle, start):
    darl_kaggle("push")
    process = start(LINGER_S="300")
    next(line for line in process.stdout if line.startswith("{"))
    process.send_signal(signal.SIGTERM)
    assert process.stdout.read().splitlines() == ["saved", "darl train failed with status 1: see its message above."]
    assert process.wait() == 1


@pytest.mark.parametrize("has_gpu", [False, True])
def test_on_kaggle_it_trains_only_on_a_gpu(darl_kaggle, start, tmp_path, has_gpu):
    (image := tmp_path / "image").mkdir()
    (image / "torch.py").write_text(f"class cuda:\n    is_available = lambda: {has_gpu}\n")
    python = image / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{image}:$PYTHONPATH" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    on_kaggle = {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "DARL_KERNEL_PYTHON": str(python)}
    darl_kaggle("push")
    process = start(**on_kaggle)
    output = process.communicate()[0]
    assert (process.returncode == 0, '"argv"' in output, "torch sees none" not in output) == (has_gpu,) * 3
    darl_kaggle("push", "--doctor")
    assert report(start(**on_kaggle))["argv"][0] == "doctor"


def test_missing_secrets_are_listed_together_and_the_store_can_give_them(darl_kaggle, start, hub, kaggle, tmp_path):
    darl_kaggle("push", "--set", "run.time_limit_s=600")
    kaggle.kernels[-1]["datasetDataSources"] = []
    hub.requests.clear()
    process = start()
    assert "Missing: HF_TOKEN, SWE_GRADER_TOKEN, SWE_GRADER_URL." in process.communicate()[0]
    assert process.returncode == 1 and hub.requests == []

    (image := tmp_path / "image").mkdir()
    values = {"HF_TOKEN": f"{hub.token}\n", "SWE_GRADER_TOKEN": "from-store"}
    (image / "kaggle_secrets.py").write_text(f"class UserSecretsClient:\n    get_secret = {values}.__getitem__\n")
    (attached := tmp_path / "session" / "input" / "mine").mkdir(parents=True)
    (attached / "secrets.json").write_text('{"swe_grader_url": " url ", "SWE_GRADER_TOKEN": "stale"}', "utf-16")
    seen = report(start(PYTHONPATH=str(image)))
    assert (seen["env"]["SWE_GRADER_URL"], seen["env"]["SWE_GRADER_TOKEN"]) == ("url", "from-store")
    assert seen["argv"][-1] == "run.time_limit_s=600.0"
    assert "Check HF_TOKEN" in start(PYTHONPATH=str(image), HF_TOKEN="hf_revoked").communicate()[0]


def test_the_token_does_not_follow_a_redirect_to_storage():
    class Storage(LoopbackServer):
        @route("GET", "/file")
        def file(self, request):
            return b"content"

        @route("GET", "/away")
        def away(self, request):
            return Reply(b"", 302, {"Location": f"{storage.url}/file"})

    with Storage() as origin, Storage() as storage:
        assert runpy.run_path(str(SCRIPT))["download"](f"{origin.url}/away", "token") == b"content"
    assert origin.requests[0].headers["authorization"] == "Bearer token"
    assert "authorization" not in storage.requests[0].headers


def describe(name, version, needs=(), code=""):
    """The files of an installed distribution, which are also those of its wheel."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"version = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}


def test_it_installs_the_pins_beside_the_images_torch_and_nothing_else_of_the_image(
    darl_kaggle, start, package, tmp_path, monkeypatch
):
    (wheels := tmp_path / "wheels").mkdir()
    for name, version, needs in (
        *(("trainer", version, ["torch>=2.11"]) for version in ("1.0", "2.0")),
        *(("capped", version, []) for version in ("1.0", "2.0")),
        ("torch", "9.0", []),
    ):
        with zipfile.ZipFile(wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in describe(name, version, needs).items():
                wheel.writestr(path, text)
    image = describe("torch", "2.11.0+cu128", ["capped<2", "nvidia-blas==5.0"], "import capped, nvidia_blas")
    for path, text in (image | describe("nvidia_blas", "4.0") | describe("torchvision", "0.1")).items():
        (tmp_path / "image" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "image" / path).write_text(text)
    (package / "__main__.py").write_text(
        "import importlib.util, json, torch, trainer\n"
        "print(json.dumps([torch.version, trainer.version, bool(importlib.util.find_spec('torchvision'))]))\n"
    )
    monkeypatch.setattr(shipped, "train_requirements", lambda: ["trainer", "torch>=2.11"])
    monkeypatch.setattr(shipped, "lock", lambda: "trainer==1.0\ncapped==2.0\n")
    darl_kaggle("push")
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_CONFIG_FILE": os.devnull}
    process = start(python=sys._base_executable, PYTHONPATH=str(tmp_path / "image"), **pip)
    assert report(process) == ["2.11.0+cu128", "1.0", False]
