import sqlite3
from contextlib import closing

import pytest

from deepagents_rl.errors import DarlError, InputError
from deepagents_rl.grading.service.store import FORMAT_VERSION, open_store


def test_two_servers_cannot_share_a_folder(tmp_path):
    with open_store(tmp_path), pytest.raises(DarlError, match="Another grader"), open_store(tmp_path):
        pass


def test_a_newer_format_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "grader.sqlite")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = (tmp_path / "grader.sqlite").read_bytes()
    with pytest.raises(DarlError, match="newer deepagents-rl"), open_store(tmp_path):
        pass
    assert (tmp_path / "grader.sqlite").read_bytes() == before


def test_a_damaged_file_says_what_to_do(tmp_path):
    (tmp_path / "grader.sqlite").write_text("not a database" * 100)
    with pytest.raises(DarlError, match="delete it"), open_store(tmp_path):
        pass


def test_a_file_is_no_state_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="--state"), open_store(tmp_path / "file"):
        pass
