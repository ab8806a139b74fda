import pytest

from tests.envs.playing import environment
from tests.tasks.factory import make_task, write_tasks


@pytest.mark.parametrize("name", ["agent", "shell", "localize", "search_replace", "debugger"])
def test_a_task_with_no_issue_text_is_left_out_aloud(tmp_path, caplog, name):
    task = make_task(tmp_path)
    path = write_tasks(tmp_path / "tasks.jsonl", [task.replace(instance_id="blank", problem_statement=" "), task])
    assert environment(f"env.name={name}").load_tasks(str(path)) == [task]
    assert "blank" in caplog.text
