import json

import pytest

from deepagents_rl.envs.scripts import read_scripts
from deepagents_rl.errors import InputError
from deepagents_rl.records import Episode, Script, Stop, Turn

SCRIPT = Script(instance_id="task-1", turns=("é", ""))


@pytest.mark.parametrize(
    "data",
    [
        f"\r\n{SCRIPT.to_json()}\r\n\r\n".encode("utf-8-sig"),
        json.dumps([SCRIPT.model_dump()], indent=2, ensure_ascii=False).encode("utf-16"),
        Episode(
            instance_id="task-1",
            env="agent",
            stop=Stop.FINISHED,
            reward=0,
            turns=(Turn(text="ls", forced=True), Turn(text="é"), Turn(text="")),
        )
        .to_json()
        .encode(),
    ],
    ids=["windows", "array", "episode"],
)
def test_scripts_as_people_save_them(tmp_path, data):
    (tmp_path / "s").write_bytes(data)
    assert read_scripts(tmp_path / "s", {"task-1"}) == [SCRIPT]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no script"),
        ('\n{"turns": []}', "line 2: instance_id is missing"),
        ('{"instance_id": "task-2", "turns": []}', "line 1: instance_id 'task-2' is not .* Did you mean task-1"),
        ('{"instance_id": "task-1", "turns": "hello"}', "line 1: turns is missing, or is not a list"),
        ('{"instance_id": "task-1", "turns": ["a", {"name": "ls"}]}', "line 1: turns, item 2, is not text"),
    ],
)
def test_a_bad_script_names_its_line_and_field(tmp_path, text, message):
    (tmp_path / "s").write_text(text)
    with pytest.raises(InputError, match=message):
        read_scripts(tmp_path / "s", {"task-1"})
