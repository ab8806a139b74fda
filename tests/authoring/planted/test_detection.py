import pytest

from deepagents_rl.authoring.planted.detection import detect_requirements, detect_test_command
from tests.tasks.factory import write_files

PROJECTS = {
    "extras": {
        "pyproject.toml": '[project]\nname = "app"\ndependencies = ["a>=1"]\n[project.optional-dependencies]\n'
        'tests = ["app[fast]", "pytest-cov"]\nfast = ["b"]\ndocs = ["z"]\ndev = ["y"]\n'
    },
    "groups": {
        "pyproject.toml": '[project]\nname = "app"\ndependencies = ["a>=1"]\n[dependency-groups]\n'
        'dev = [{include-group = "more"}, "ruff"]\nmore = ["b", {include-group = "dev"}]\n'
    },
    "setup.cfg": {"setup.cfg": "[options]\ninstall_requires =\n  a>=1\n[options.extras_require]\ntesting = b\n"},
    "setup.py": {"setup.py": "NEEDS = ['a>=1']\nsetup(install_requires=NEEDS, tests_require=['b'], version=find())\n"},
    "PKG-INFO": {"PKG-INFO": "Name: app\nRequires-Dist: a>=1\nRequires-Dist: b; extra == 'test'\n"},
    "egg-info": {"app.egg-info/requires.txt": "a>=1\n\n[docs]\nz\n", "tox.ini": "[testenv]\ndeps =\n  b\n  py27: y\n"},
    "files": {"requirements.txt": "# ours\na>=1  # why\n-e .\n", "tests/requirements.txt": "b\n--index-url x\n"},
}


@pytest.mark.parametrize("files", PROJECTS.values(), ids=PROJECTS)
def test_requirements_wherever_they_are_declared(tmp_path, files):
    assert detect_requirements(write_files(tmp_path, files)) == ["a>=1", "b"]


def test_the_command_finds_src_and_drops_options_that_get_in_the_way(tmp_path):
    assert detect_test_command(tmp_path).startswith("PYTHONPATH=. python -m pytest")
    write_files(tmp_path, {"src/a.py": "", "tox.ini": "[pytest]\naddopts = -x --cov app -m 'not slow' -n 4 -ra\n"})
    command = detect_test_command(tmp_path)
    assert command.startswith("PYTHONPATH=src ")
    assert command.endswith(""" -o 'addopts=-m '"'"'not slow'"'"' -ra'""")


INI, TOML = "addopts = --cov=app -ra\n", 'addopts = ["--cov=app", "-ra"]\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.toml", f"[pytest]\n{TOML}"),
        (".pytest.toml", f"[pytest]\n{TOML}"),
        ("pytest.ini", f"[pytest]\n{INI}"),
        (".pytest.ini", f"[pytest]\n{INI}"),
        ("pyproject.toml", f"[tool.pytest]\n{TOML}"),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TOML}"),
        ("setup.cfg", f"[tool:pytest]\n{INI}"),
    ],
)
def test_options_are_found_in_each_file_that_pytest_reads(tmp_path, name, text):
    assert detect_test_command(write_files(tmp_path, {name: text})).endswith(" -o addopts=-ra")
