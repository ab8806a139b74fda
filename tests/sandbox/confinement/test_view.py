"""What each tier is told to show. The Seatbelt profile is only read here; macOS runs test_confinement.py on it."""

import json
import re
from pathlib import Path

import pytest

from deepagents_rl.sandbox.confinement import tiers
from deepagents_rl.sandbox.confinement.view import make_view
from deepagents_rl.tasks import PythonEnv
from tests.tasks.factory import write_files

SHOWN = ["base/lib/python3.11/os.py", "cache/venv/lib/python3.11/site-packages/pytest.py"]
HIDDEN = [
    "base/lib/python3.11/site-packages/fixed.py",
    "base/lib/tasks.jsonl",
    "base/share/keyring",
    "cache/sources/calc.py",
    "cache/other slot/calc.py",
]


@pytest.fixture
def view(tmp_path):
    write_files(tmp_path, dict.fromkeys([*SHOWN, *HIDDEN], "x"))
    env = PythonEnv(tmp_path / "cache/venv", (tmp_path / "cache/venv", tmp_path / "base"))
    return make_view(env, (tmp_path / "base/lib/tasks.jsonl",))


def test_the_pieces_of_a_view_leave_out_what_is_hidden(view, tmp_path):
    pieces = [piece for place in view.python for piece in view.pieces(place)]
    assert [name for name in SHOWN + HIDDEN if any((tmp_path / name).is_relative_to(p) for p in pieces)] == SHOWN


def test_the_seatbelt_profile(view, tmp_path):
    repo = tmp_path / 'cache/my "slot") (allow default'
    profile = tiers.seatbelt_profile(view, repo)

    def allowed(operation, path):
        verdict = False
        for verb, operations, place in re.findall(r'^\((\w+) ([^(]*) \(subpath (".*")\)\)$', profile, re.MULTILINE):
            if operation in operations and Path(path).is_relative_to(json.loads(place)):
                verdict = verb == "allow"
        return verdict

    assert profile.splitlines()[1] == "(deny default)" and "network" not in profile
    assert [name for name in SHOWN + HIDDEN if allowed("file-read-data", tmp_path / name)] == SHOWN
    assert not any(allowed("file-write", tmp_path / name) for name in SHOWN + HIDDEN)
    assert allowed("file-write", repo / "calc.py") and allowed("file-read-data", repo / "calc.py")
