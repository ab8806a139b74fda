from collections import Counter

import pytest
from packaging.requirements import Requirement

from deepagents_rl.records import Task
from deepagents_rl.tasks import load_tasks, runtime_of
from deepagents_rl.tasks.patches.writing import make_patch
from deepagents_rl.tasks.runtimes.runtime import _releases


def row(repo, version, *test_files, **changes):
    fields = {
        "instance_id": f"{repo.replace('/', '__')}-1",
        "repo": repo,
        "base_commit": "0" * 40,
        "test_patch": "".join(make_patch(path, None, "x\n") for path in test_files or ["tests/test_a.py"]),
        "extra": {"version": version},
    }
    return Task(**fields | changes)


@pytest.mark.parametrize(
    ("repo", "version", "files", "python", "ending"),
    [
        ("django/django", "3.0", ["tests/a/test_b.py", "tests/a/data.txt"], "3.6", "--parallel 1 a.test_b"),
        ("django/django", 4.2, ["tests/a/tests.py"], "3.9", "--parallel 1 a.tests"),
        ("django/django", "1.9", ["tests/a/tests.py"], "3.6", "--settings=test_sqlite a.tests"),
        ("sympy/sympy", "1.10", ["sympy/tests/test_a.py"], "3.9", "--verbose --seed 0 sympy/tests/test_a.py"),
        ("sphinx-doc/sphinx", "3.5", ["tests/roots/a.rst", "tests/test_$(a).py"], "3.9", "-rA 'tests/test_$(a).py'"),
    ],
)
def test_an_official_row_gets_its_python_and_command(repo, version, files, python, ending):
    runtime = runtime_of(row(repo, version, *files))
    assert runtime.python == python and runtime.test_command.endswith(ending)


@pytest.mark.parametrize(
    "task",
    [
        row("astropy/astropy", "5.1"),
        row("django/django", "9.9"),
        row("django/django", None),
        row("sympy/sympy", "1.13", image="someone/sympy:latest"),
        row("sympy/sympy", "1.13", extra={"version": "1.13", "install_config": {"test_cmd": "pytest"}}),
    ],
)
def test_other_rows_get_no_runtime(task):
    assert runtime_of(task) is None


def test_a_rows_own_command_wins():
    runtime = runtime_of(row("django/django", "3.0", test_cmd="pytest", requirements=("pytest",)))
    assert (runtime.python, runtime.requirements, runtime.test_command) == (None, ("pytest",), "pytest")


def test_every_requirement_is_pinned_and_none_is_the_project():
    for (repo, _), release in _releases().items():
        assert release["requirements"]
        for requirement in map(Requirement, release["requirements"]):
            assert [pin.operator for pin in requirement.specifier] == ["=="]
            assert requirement.name != repo.partition("/")[2]


def test_lite_has_a_runtime_wherever_nothing_must_be_compiled(shared_data):
    tasks = load_tasks(shared_data / "swebench-lite-test.jsonl")
    without = Counter(task.repo for task in tasks if not runtime_of(task))
    assert without == {"matplotlib/matplotlib": 23, "scikit-learn/scikit-learn": 23, "astropy/astropy": 6}
