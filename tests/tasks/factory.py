"""Tiny real tasks for tests: a folder source, a planted bug, its fix and hidden pytest tests."""

import json

from deepagents_rl.records import Task
from deepagents_rl.tasks import task_to_row
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.writing import make_patch

BROKEN = "def add(a, b):\n    return a - b\n\n\ndef double(x):\n    return 2 * x\n"
FIXED = BROKEN.replace("a - b", "a + b")
HIDDEN_TESTS = """\
from calc import add, double


def test_add():
    assert add(2, 3) == 5


def test_double():
    assert double(4) == 8
"""


def write_files(folder, files):
    """Write {relative path: text or bytes} under `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_task(folder, files=None, **changes):
    """A task on `folder/project`: `add` in calc.py subtracts. `files` adds files, `changes` fields."""
    project = write_files(folder / "project", {"calc.py": BROKEN, **(files or {})})
    fields = {
        "instance_id": "calc-add",
        "problem_statement": "`add` in calc.py gives -1 for 2 and 3.",
        "repo": str(project),
        "patch": make_patch("calc.py", BROKEN, FIXED),
        "test_patch": make_patch("tests/test_calc.py", None, HIDDEN_TESTS),
        "fail_to_pass": ("tests/test_calc.py::test_add",),
        "pass_to_pass": ("tests/test_calc.py::test_double",),
        "requirements": ("pytest",),
        "test_cmd": "python -m pytest -rA -p no:cacheprovider tests/test_calc.py",
    }
    return Task(**fields | changes)


def write_tasks(path, tasks):
    """Write Tasks, or raw rows, as JSON Lines."""
    rows = [task_to_row(task) if isinstance(task, Task) else task for task in tasks]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def commit_files(folder, files):
    """Commit `files` to the git repository in `folder`, making it if need be. Gives the commit."""
    write_files(folder, files)
    git("init", "-q", "-b", "main", cwd=folder)
    git("add", "-A", cwd=folder)
    git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "change", cwd=folder)
    return git("rev-parse", "HEAD", cwd=folder).stdout.decode().strip()
