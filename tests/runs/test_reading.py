import gzip
import json
import os
from pathlib import Path

import pytest

from deepagents_rl.errors import InputError
from deepagents_rl.runs.reading import read_episodes, read_events
from tests.report.runs import episode, step_event

ROWS = [
    {
        "instance_id": f"café-{i}",
        "env": "agent",
        "stop": "finished",
        "reward": i / 2,
        "reward_parts": {},
        "resolved": i == 2,
        "patch": "",
        "turns": [{"text": "a\u2028b", "calls": [{"name": "ls", "arguments": {}}], "observation": None}],
    }
    for i in range(3)
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
FORMS = {
    "clean": CLEAN.encode(),
    "no last newline": CLEAN.strip().encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "joined files with marks": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": CLEAN.encode("utf-16-le"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "blank lines": ("\n" + CLEAN.replace("\n", " \n\n\t")).encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "two on the last line": f"{LINES[0]}\n{LINES[1]}{LINES[2]}".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "padded ids": CLEAN.replace('"café', '" café').encode(),
    "cut": CLEAN.encode() + LINES[0].encode()[:21],
    "cut, with zeros": CLEAN.encode() + b'{"inst\0\0\0',
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_gives_the_same_episodes(form, tmp_path):
    (path := tmp_path / "episodes.jsonl").write_bytes(FORMS[form])
    found = [(e.instance_id, e.reward, e.resolved, e.turns[0].text) for e in read_episodes(path)]
    assert found == [(row["instance_id"], row["reward"], row["resolved"], "a\u2028b") for row in ROWS]


def test_a_file_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    data, path = CLEAN.encode(), tmp_path / "episodes.jsonl"
    for end in range(len(data)):
        path.write_bytes(data[:end])
        assert len(list(read_episodes(path))) == data[: end + 1].count(b"\n")


def test_a_mistake_on_an_unended_last_line_is_not_taken_for_a_cut(tmp_path):
    (path := tmp_path / "episodes.jsonl").write_text(f"{CLEAN}{LINES[0][:-1]},}}", encoding="utf-8")
    with pytest.raises(InputError, match="line 4: not valid JSON"):
        list(read_episodes(path))


def test_no_episode_is_lost_in_a_pipe():
    out, into = os.pipe()
    os.write(into, FORMS["array"])
    os.close(into)
    assert len(list(read_episodes(Path(f"/dev/fd/{out}")))) == 3
    os.close(out)


def test_our_own_episodes_come_back_unchanged(tmp_path):
    episodes = [episode("x", 0.3, patch="caf\udce9"), episode("y", None, error="down")]
    (path := tmp_path / "episodes.jsonl").write_text("".join(e.to_json() + "\n" for e in episodes))
    assert list(read_episodes(path)) == episodes


@pytest.mark.parametrize("fault", [{"stop": "fault", "reward": 0.0}, {"reward": None, "resolved": None}])
def test_either_mark_makes_a_fault(fault, tmp_path):
    (path := tmp_path / "episodes.jsonl").write_text(json.dumps(ROWS[2] | fault))
    assert [(e.stop, e.reward, e.resolved) for e in read_episodes(path)] == [("fault", None, False)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LINES[1][:30], "line [23]: not valid JSON"),
        ("7", "line 2: expected a JSON object"),
        ("[" * 100_000, "line 2: nested too deeply"),
        (json.dumps(ROWS[1] | {"reward": "high"}), "line 2, field reward"),
        (json.dumps(ROWS[1] | {"reward": float("nan")}), "line 2, field reward"),
        (json.dumps(ROWS[1] | {"resolved": None}), "line 2, field resolved"),
        ('{"instance_id": "x", "model_patch": ""}', "line 2, field reward"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named_or_else_collected(line, message, tmp_path):
    (path := tmp_path / "episodes.jsonl").write_text(f"{LINES[0]}\n{line}\n{LINES[2]}\n", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        list(read_episodes(path))
    skipped = []
    assert len(list(read_episodes(path, skipped))) == 2
    assert len(skipped) == 1 and "line 2" in skipped[0]


def test_events_of_a_later_version_are_passed_over(tmp_path):
    event = step_event(1)
    (path := tmp_path / "events.jsonl").write_text(f'{{"kind": "new", "step": 0}}\n{event.to_json()}\n{{"kind": "st')
    assert list(read_events(path)) == [event]
