import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import python_env
from deepagents_rl.tasks.runtimes import environments, interpreters
from tests.standins.package_index import tar_gz, wheel, zipped
from tests.tasks.factory import make_task, write_files


def task(*requirements, **fields):
    return Task(instance_id="t", test_cmd="pytest", requirements=requirements, **fields)


def installed(env):
    return {path.name.partition("-")[0] for path in env.root.glob("lib/*/site-packages/*.dist-info")}


def test_a_task_with_no_runtime_gets_no_packages(index):
    assert installed(python_env(Task(instance_id="t", requirements=("pytest",)))) == set()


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


@pytest.mark.parametrize("version", ["3.6", "3.8", "3.13"])
def test_another_python_on_the_machine_is_used_whatever_uv_is_told_of_other_projects(index, monkeypatch, version):
    if not interpreters._from_pyenv(version):
        pytest.skip(f"pyenv has no Python {version}")
    for name in ("UV_COMPILE_BYTECODE", "UV_SYSTEM_PYTHON", "UV_REQUIRE_HASHES", "UV_VENV_SEED"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("UV_BUILD_CONSTRAINT", "/no/such/file")
    index.publish("tool", *wheel("tool"))
    env = python_env(task("tool", python=version))
    code = "import platform, tool; print(platform.python_version())"
    assert subprocess.check_output([env.bin / "python", "-c", code], text=True).startswith(f"{version}.")


@pytest.mark.parametrize("bad", [task("--index-url=x"), task("a\n-e ."), task(python="--help"), task(sdist="-x==1")])
def test_fields_never_reach_uv_as_options(bad):
    with pytest.raises(InputError, match="Task t: "):
        python_env(bad)


def test_a_build_script_is_never_run(index, tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    index.publish("tool", "tool-1.0.tar.gz", tar_gz({"tool-1.0/setup.py": script}))
    with pytest.raises(Fault, match="no wheel for this Python"):
        python_env(task("tool"))
    assert not (tmp_path / "ran").exists()


def test_a_wheel_runs_nothing_and_shows_the_sandbox_nothing_while_it_is_installed(index, tmp_path):
    name, data = wheel("tool")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members["tool.pth"] = f"import os; open({str(tmp_path / 'ran')!r}, 'w')\n"
    members["tool-1.0.data/data/base-prefixes.json"] = json.dumps([str(tmp_path)])
    index.publish("tool", name, zipped(members))
    env = python_env(task("tool"))
    assert not (tmp_path / "ran").exists() and tmp_path not in env.readable
    subprocess.run([env.bin / "python", "-c", ""], check=True)
    assert (tmp_path / "ran").exists()


def test_the_machines_sitecustomize_is_left_out_and_a_projects_own_runs(index, tmp_path, monkeypatch):
    """As on Kaggle, whose `sitecustomize` imports a package that only its own site-packages hold."""
    own, library = Path(sys.executable).resolve(), Path(os.__file__).parent
    home = write_files(tmp_path / "python/lib" / library.name, {"sitecustomize.py": "import wrapt_of_the_machine\n"})
    for entry in set(os.listdir(library)) - {"sitecustomize.py", "__pycache__", "site-packages"}:
        (home / entry).symlink_to(library / entry)
    (tmp_path / "python/bin").mkdir()
    python = Path(shutil.copy(own, tmp_path / "python/bin"))
    assert "wrapt_of_the_machine" in subprocess.run([python, "-c", ""], capture_output=True, text=True).stderr
    monkeypatch.setattr(environments, "find_python", lambda version: python)

    def output(**variables):
        command = [python_env(task()).bin / "python", "-c", ""]
        return subprocess.check_output(command, env=variables, stderr=subprocess.STDOUT, text=True)

    assert output() == ""
    assert output(PYTHONPATH=write_files(tmp_path / "project", {"sitecustomize.py": "print('own')"})) == "own\n"
