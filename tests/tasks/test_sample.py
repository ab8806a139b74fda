import shutil

import pytest

from deepagents_rl.tasks import check_disjoint, load_tasks, source_tree
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.parsing import parse_patch

TASKS = load_tasks("sample")


def test_the_splits_share_no_function():
    train, held_out = load_tasks("sample:train"), load_tasks("sample:eval")
    assert (len(train), len(held_out)) == (24, 8)
    check_disjoint({"train": train, "eval": held_out})
    assert len({task.fail_to_pass for task in TASKS}) == 32


def test_the_workspace_is_tiny_and_holds_no_test():
    files = [path for path in source_tree(TASKS[0]).rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} == {"kit"}
    assert max(len(path.read_text().splitlines()) for path in files) <= 25


def failing_tests(folder, task):
    """Calls the test functions directly, which is some hundred times quicker than `darl tasks check`."""
    (fix,), (tests,) = parse_patch(task.patch), parse_patch(task.test_patch)
    names, failed = {}, set()
    exec((folder / fix.path).read_text() + (folder / tests.path).read_text().partition("\n")[2], names)
    for test in task.fail_to_pass + task.pass_to_pass:
        try:
            names[test.partition("::")[2]]()
        except (AssertionError, IndexError):
            failed.add(test)
    return failed


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.instance_id)
def test_each_bug_breaks_its_own_test_and_one_line_mends_it(task, tmp_path):
    folder = shutil.copytree(source_tree(task), tmp_path / "work")
    apply_patch(folder, task.setup_patch + task.test_patch)
    assert failing_tests(folder, task) == set(task.fail_to_pass)
    apply_patch(folder, task.patch)
    assert failing_tests(folder, task) == set()

    (fix,) = parse_patch(task.patch)
    (right,), (wrong,) = fix.added, fix.removed
    assert fix.path in task.problem_statement
    assert not any(line.strip().removeprefix("return ") in task.problem_statement for line in (right, wrong))
