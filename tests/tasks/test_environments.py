import json
import os
import platform
import subprocess
import sys
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import python_env
from deepagents_rl.tasks.runtimes import environments
from tests.standins.package_index import wheel
from tests.tasks.factory import make_task, write_files


def task(*requirements, **fields):
    return Task(instance_id="t", test_cmd="pytest", requirements=requirements, **fields)


def installed(env):
    return {path.name.partition("-")[0] for path in env.root.glob("lib/*/site-packages/*.dist-info")}


def test_no_test_command_no_environment():
    assert python_env(Task(instance_id="t", requirements=("pytest",))) is None


def test_an_environment_is_built_once_compiled_and_self_contained(index, monkeypatch):
    index.publish("tool", *wheel("tool"))
    with ThreadPoolExecutor(4) as pool:
        (env,) = set(pool.map(python_env, [task("tool")] * 4))
    assert [request.path for request in index.requests].count("/simple/tool/") == 1
    assert list(env.root.glob("lib/*/site-packages/__pycache__/tool.*.pyc"))
    code = "import os, sys, tool; print(tool.__file__, os.__file__, os.path.realpath(sys.executable), sep='\\n')"
    for path in subprocess.check_output([env.bin / "python", "-c", code], text=True).splitlines():
        assert any(Path(path).is_relative_to(folder) for folder in env.readable)
    monkeypatch.delattr(subprocess, "Popen")
    assert python_env(task("tool")) == env


@pytest.mark.parametrize(
    "files", [{"pyproject.toml": '[project]\nname = "Calc"\n'}, {"setup.py": 'NAME = "calc"\nsetup(name=NAME)\n'}]
)
def test_the_project_is_not_installed_even_as_a_dependency(index, tmp_path, files):
    index.publish("plugin", *wheel("plugin", requires=["calc"]))
    index.publish("calc", *wheel("calc"))
    assert installed(python_env(make_task(tmp_path, files, requirements=("plugin",)))) == {"plugin"}


def test_a_failed_install_is_a_fault_and_is_not_kept(index):
    with pytest.raises(Fault, match=r"(?s)could not install its requirements.*tool"):
        python_env(task("tool"))
    index.publish("tool", *wheel("tool"))
    assert installed(python_env(task("tool"))) == {"tool"}


def test_an_environment_that_lost_its_interpreter_is_rebuilt(index, monkeypatch):
    (python_env(task()).bin / "python").unlink()
    monkeypatch.setattr(environments, "_ready", {})
    assert (python_env(task()).bin / "python").exists()


def test_a_python_that_cannot_be_had_is_never_replaced_by_another(index):
    with pytest.raises(Fault, match=r"could not get Python 3\.99"):
        python_env(task(python="3.99"))


@pytest.mark.parametrize("version", ["3.6", "3.8", "3.13"])
def test_another_python_on_the_machine_is_used_whatever_uv_is_told_of_other_projects(index, monkeypatch, version):
    if not environments._from_pyenv(version):
        pytest.skip(f"pyenv has no Python {version}")
    for name in ("UV_COMPILE_BYTECODE", "UV_SYSTEM_PYTHON", "UV_REQUIRE_HASHES", "UV_VENV_SEED"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("UV_BUILD_CONSTRAINT", "/no/such/file")
    index.publish("tool", *wheel("tool"))
    env = python_env(task("tool", python=version))
    code = "import platform, tool; print(platform.python_version())"
    assert subprocess.check_output([env.bin / "python", "-c", code], text=True).startswith(f"{version}.")


def test_pyenv_gives_its_latest_plain_release(tmp_path, monkeypatch):
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    for name in ("3.13.2", "3.13.10", "3.13.10t", "3.13.11-debug", "3.1.5"):
        write_files(tmp_path / "versions" / name, {"bin/python": ""})
    assert [environments._from_pyenv(version).parts[-3] for version in ("3.13", "3.1")] == ["3.13.10", "3.1.5"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in build is packed for Linux")
def test_a_missing_python_is_downloaded_and_its_library_compiled(index, tmp_path, monkeypatch):
    """The download is this interpreter, packed without bytecode as uv's are, under a version that no machine has."""

    def packed(member):
        left_out = ("__pycache__", "site-packages", "test", "config-")
        return None if os.path.basename(member.name).startswith(left_out) else member

    minor = f"3.{sys.version_info.minor}"
    with tarfile.open(tmp_path / "python.tar.gz", "w:gz", compresslevel=0) as tar:
        tar.add(os.path.realpath(sys.executable), f"python/bin/python{minor}")
        tar.add(sysconfig.get_path("stdlib"), f"python/lib/python{minor}", filter=packed)
    build = {"name": "cpython", "os": "linux", "libc": "gnu", "arch": {"family": platform.machine(), "variant": None}}
    build |= {"major": 3, "minor": sys.version_info.minor, "patch": 99, "url": (tmp_path / "python.tar.gz").as_uri()}
    (tmp_path / "builds.json").write_text(json.dumps({"build": build}))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", str(tmp_path / "builds.json"))
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", str(tmp_path / "pythons"))
    monkeypatch.delenv("UV_PYTHON_DOWNLOADS")

    env = python_env(task(python=f"{minor}.99"))

    (downloaded,) = (tmp_path / "pythons").glob(f"cpython-{minor}.99-*")
    assert downloaded in env.readable
    assert list(downloaded.glob("lib/*/unittest/__pycache__/mock.*.pyc"))


@pytest.mark.parametrize("bad", [task("--index-url=x"), task("a\n-e ."), task(python="--help"), task(sdist="-x==1")])
def test_fields_never_reach_uv_as_options(bad):
    with pytest.raises(InputError, match="Task t: "):
        python_env(bad)


def test_build_scripts_get_no_secret(index, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "NGROK_AUTHTOKEN", "UV_INDEX_OWN_PASSWORD"):
        monkeypatch.setenv(name, "hidden")
    variables, _ = environments._uv_settings()
    assert [name for name, value in variables.items() if value == "hidden"] == ["UV_INDEX_OWN_PASSWORD"]
