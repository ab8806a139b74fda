import json
import os
import signal
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from deepagents_rl.authoring.checking import check_task
from deepagents_rl.cache import cache_dir
from deepagents_rl.cli.main import build_app
from deepagents_rl.config import Config
from deepagents_rl.envs.localize import LocalizeEnv
from deepagents_rl.envs.localize.answers import files_to_change
from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.git import git
from tests.tasks.factory import write_files

NAMES = ("one", "two", "three", "four", "five", "six")


class Repo:
    """A project whose functions each return their argument less a number, and should not."""

    def __init__(self, folder, year=2023, name="app"):
        self.folder, self.name, self.year, self.minute = folder, name, year, 0
        files = {
            f"{name}/{part}.py": f"def {part}(value):\n    return value - {n + 1}\n" for n, part in enumerate(NAMES)
        }
        files |= {f"{name}/__init__.py": "from ._version import __version__\n", ".gitignore": "_version.py\n"}
        write_files(folder, {})
        self.git("init", "-q", "-b", "main")
        self.commit("Begin", files | {"pyproject.toml": f'[project]\nname = "{name}"\n'})

    def git(self, *arguments):
        self.minute += 1
        when = f"{self.year}-08-01T00:{self.minute:02}:00Z"
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        env = {"GIT_AUTHOR_DATE": when, "GIT_COMMITTER_DATE": when}
        return git(*identity, *arguments, cwd=self.folder, env=env).stdout.decode().strip()

    def commit(self, message, files):
        write_files(self.folder, files)
        self.git("add", "-A")
        self.git("commit", "-qm", message)
        return self.git("rev-parse", "HEAD")

    def fix(self, part):
        return {f"{self.name}/{part}.py": f"def {part}(value):\n    return value * len('{part}')\n"}

    def test(self, part, check=None):
        check = check or f"{part}(1) == {len(part)}"
        tests = f"def test_it():\n    assert {check}\n\n\ndef test_runs():\n    {part}(0)\n"
        return {f"tests/test_{part}.py": f"from {self.name}.{part} import *\n\n\n{tests}"}


def mine(out, *arguments):
    result = CliRunner().invoke(build_app(), ["tasks", "mine", *map(str, arguments), "--out", str(out)])
    if result.exception:
        raise result.exception
    return load_tasks(out), result.stderr


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = Repo(tmp_path_factory.mktemp("repos") / "my répo")
    repo.git("remote", "add", "origin", "https://github.com/acme/app.git")
    changelog = {"CHANGES.md": "one now multiplies\n"}
    repo.commit(
        "Fix one for small values\n\nIt needs value * len('one').", repo.fix("one") | repo.test("one") | changelog
    )
    repo.git("checkout", "-qb", "topic")
    repo.commit("Show that two is too small", repo.test("two"))
    repo.commit("Make two bigger", repo.fix("two"))
    repo.git("checkout", "-q", "main")
    repo.git("merge", "-q", "--no-ff", "topic", "-m", "Merge pull request #2 from a/topic\n\nFix two")
    helper = {"app/three.py": "def three(value):\n    return value\n\n\ndef triple():\n    return 3\n"}
    repo.commit("Add a helper", helper | repo.test("three", "triple() == 3"))
    repo.commit(
        "Tidy up", {"app/four.py": "def four(value):\n    return -4 + value\n"} | repo.test("four", "four(4) == 0")
    )
    repo.commit("Try again", repo.fix("five") | repo.test("five", "five(1) == 0"))
    repo.commit("Fix a typo", {"README.md": "Hello\n"})
    repo.commit("Fix six for small values (#8)", repo.fix("six") | repo.test("six"))
    return repo


def test_real_fixes_become_sound_tasks_and_the_other_commits_are_counted(repo, github, sandbox, grader, tmp_path):
    github.add("acme/app", 7, "six(1) is negative", "I expected 3.")
    github.add("acme/app", 8, "Multiply in six", "Fixes #7", pull=True)
    (first, merged, last), said = mine(tmp_path / "tasks.jsonl", repo.folder)

    assert [task.split for task in (first, merged, last)] == ["train", "eval", "test"]
    assert first.problem_statement == (
        "Fix one for small values\n\n[...]\n\nThe hidden test `tests/test_one.py::test_it` fails:\n\n"
        "```python\ndef test_it():\n    assert one(1) == 3\n```\n\n```\nassert 0 == 3\n +  where 0 = one(1)\n```"
    )
    assert (first.fail_to_pass, first.pass_to_pass) == (
        ("tests/test_one.py::test_it",),
        ("tests/test_one.py::test_runs",),
    )
    assert "CHANGES" not in first.patch and first.python == "3.11" and "pytest==7.4.0" in first.requirements
    assert merged.problem_statement.startswith("Fix two\n\nShow that two is too small\n\nMake two bigger")
    assert last.problem_statement.startswith("six(1) is negative\n\nI expected 3.\n\nThe hidden test")
    assert last.extra["issue_url"] == "https://github.com/acme/app/issues/7"
    for line in ("2 inside a merge", "1 whose tests need a new name", "1 whose tests do not fail"):
        assert line in said
    assert "1 whose tests fail with the fix too" in said and "Dropped 6 commits" in said

    assert check_task(grader, merged).ok
    assert grader.grade(first, first.patch.replace("value * len('one')", "3 * value")).resolved
    with sandbox.workspace(first) as workspace:
        seen = workspace.run(
            "git log --all --oneline | wc -l; git cat-file --batch-all-objects --batch; ls tests"
        ).output
    assert seen.split()[0] == "1" and "len(" not in seen and "test_one" not in seen


def test_a_killed_run_goes_on_without_running_a_test_twice(sandbox, tmp_path):
    repo = Repo(tmp_path / "app")
    for part in NAMES[:2]:
        repo.commit(f"Fix {part} for small values", repo.fix(part) | repo.test(part))
    out, trials = tmp_path / "tasks.jsonl", cache_dir() / "commits-v1"
    earlier = set(trials.glob("*.json"))

    def new_trials():
        return {path: path.stat().st_mtime_ns for path in set(trials.glob("*.json")) - earlier}

    command = [sys.executable, "-m", "deepagents_rl", "tasks", "mine", repo.folder, "--out", out]
    with subprocess.Popen([*command, "--set", "grader.workers=1"], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not new_trials():
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    done = new_trials()
    assert done and not out.exists()
    assert len(mine(out, repo.folder)[0]) == 2 and done.items() <= new_trials().items()


def test_the_cause_is_named_when_no_test_can_start(sandbox, tmp_path):
    repo = Repo(tmp_path / "app")
    repo.commit("Fix one for small values", repo.fix("one") | repo.test("one") | {"conftest.py": "import absent\n"})
    result = CliRunner().invoke(build_app(), ["tasks", "mine", str(repo.folder), "--out", str(tmp_path / "t.jsonl")])
    assert type(result.exception) is DarlError and not (tmp_path / "t.jsonl").exists()
    assert "No module named 'absent'" in result.stderr and "--requirement" in result.stderr


def test_without_tests_each_bug_fix_is_a_task_for_localize(repo, sandbox, grader, tmp_path):
    tasks, _ = mine(tmp_path / "tasks.jsonl", repo.folder, "--no-tests")
    assert [files_to_change(task) for task in tasks] == [({f"app/{part}.py"}, set()) for part in ("one", "two", "six")]
    assert LocalizeEnv(Config(), sandbox).demonstrate(tasks[0]).turns[-1] == "app/one.py"
    with pytest.raises(InputError, match="FAIL_TO_PASS is empty"):
        grader.check(tasks[0])


@pytest.fixture
def two_projects(tmp_path):
    repos = [Repo(tmp_path / name, year, name) for name, year in (("newer", 2024), ("older", 2020))]
    for repo in repos:
        for part in NAMES:
            repo.commit(f"Fix {part} for small values", {f"{repo.name}/{part}.py": f"{part} = {repo.year}\n"})
    return [repo.folder for repo in repos]


def test_held_out_fixes_are_later_than_all_that_is_trained_on(two_projects, tmp_path):
    tasks, _ = mine(tmp_path / "tasks.jsonl", *two_projects, "--no-tests", "--count", 10)
    assert [task.instance_id[:5] for task in tasks] == ["older"] * 5 + ["newer"] * 5
    assert [task.split for task in tasks] == ["train"] * 7 + ["eval"] + ["test"] * 2
    assert (dates := [task.extra["created_at"] for task in tasks]) == sorted(dates)


def test_a_whole_project_can_be_held_out(two_projects, tmp_path):
    tasks, _ = mine(tmp_path / "tasks.jsonl", *two_projects, "--no-tests", "--hold-out", "older")
    assert {(task.instance_id[:5], task.split == "train") for task in tasks} == {("newer", True), ("older", False)}


def test_any_kind_of_clone_can_be_mined_and_an_address_stays_one(repo, tmp_path, monkeypatch):
    def rows(source):
        mine(out := tmp_path / "tasks.jsonl", source, "--no-tests")
        return [json.loads(line) for line in out.read_text().splitlines()]

    subprocess.run(["git", "clone", "-q", "--bare", repo.folder, tmp_path / "bare"], check=True)
    assert [row["repo"] for row in rows(tmp_path / "bare")] == ["./bare"] * 3
    assert rows(repo.folder / "app")[0]["patch"].startswith("diff --git a/one.py b/one.py")
    mirror = {"COUNT": "1", "KEY_0": f"url.{tmp_path}/bare.insteadOf", "VALUE_0": "https://github.com/acme/app.git"}
    for name, value in mirror.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.setenv("DARL_CACHE", os.fspath(tmp_path / "cache"))
    assert [row["repo"] for row in rows("acme/app")] == ["acme/app"] * 3


def test_bad_input_is_refused(repo, tmp_path):
    plain = write_files(tmp_path / "plain", {"a.py": "", "notes.jsonl": '{"mine": 1}\n'})
    for out, arguments, message in (
        ("t.jsonl", ["app==1.0"], "no history"),
        ("t.jsonl", [plain], "not in a git repository"),
        ("t.jsonl", [repo.folder, "--requirement", "./here"], "not a package"),
        ("plain/notes.jsonl", [repo.folder], "did not write it"),
    ):
        with pytest.raises(InputError, match=message):
            mine(tmp_path / out, *arguments)
