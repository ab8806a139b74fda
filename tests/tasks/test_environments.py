import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import environments, python_env
from tests.standins.package_index import wheel
from tests.tasks.factory import make_task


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


@pytest.mark.parametrize("bad", [task("--index-url=x"), task("a\n-e ."), task(python="--help"), task(sdist="-x==1")])
def test_fields_never_reach_uv_as_options(bad):
    with pytest.raises(InputError, match="Task t: "):
        python_env(bad)


def test_build_scripts_get_no_secret(index, monkeypatch):
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "NGROK_AUTHTOKEN", "UV_INDEX_OWN_PASSWORD"):
        monkeypatch.setenv(name, "hidden")
    variables, _ = environments._uv_settings()
    assert [name for name, value in variables.items() if value == "hidden"] == ["UV_INDEX_OWN_PASSWORD"]
