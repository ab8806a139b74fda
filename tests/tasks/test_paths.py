from deepagents_rl.tasks.paths import is_test_path


def test_tests_are_known_by_name_or_folder():
    assert all(map(is_test_path, ["test_a.py", "pkg/a_test.py", "pkg/tests/data.json", "conftest.py"]))
    assert not any(map(is_test_path, ["contest.py", "latest/a.py", "src/_pytest/main.py"]))
