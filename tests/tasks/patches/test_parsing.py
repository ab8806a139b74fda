import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.parsing import normalize_patch, parse_patch
from deepagents_rl.tasks.patches.writing import make_patch, reverse_patch
from deepagents_rl.textfiles import read_json_rows
from tests.tasks.factory import commit_files

OLD, NEW = "a\n-- b\nc\n\n\n", "a\n++ b\nc\n\n\n"
PATCH = make_patch("x.py", OLD, NEW)
PIECES = [
    "diff --git ",
    "--- ",
    "+++ ",
    "@@ -1,2 +1 @@",
    "a/x",
    '"',
    "\\",
    "\\303",
    " ",
    "\n",
    "\r",
    "\t",
    "\ud800",
    "+",
]


def contents(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file() and ".git" not in p.parts
    }


def test_lines_that_look_like_headers_stay_in_their_hunk():
    (file,) = parse_patch(PATCH)
    assert (file.path, file.removed, file.added, file.text) == ("x.py", ["-- b"], ["++ b"], PATCH)


@pytest.mark.parametrize(
    "damaged",
    [PATCH.rstrip("\n"), PATCH.strip(), PATCH.replace("\n", "\r\n"), "\ufeff" + PATCH.replace("\n", "\r\n").strip()],
)
def test_what_editors_do_to_a_patch_is_undone(damaged):
    assert normalize_patch(damaged) == PATCH


def test_what_git_writes_is_read_and_applied(tmp_path):
    before = {
        "crlf.txt": b"a\r\nb\r\n",
        "é latin.txt": b"\xe9\n",
        "gone": b"x\n",
        "from here": b"same\n" * 9,
        "z.bin": b"\0\1",
    }
    after = {
        "crlf.txt": b"a\r\nc\r\n",
        "é latin.txt": b"\xe8",
        'new "q"': b"",
        "to there": b"same\n" * 9,
        "z.bin": b"\0\2",
    }
    commit_files(tmp_path / "repo", before)
    shutil.copytree(tmp_path / "repo", tmp_path / "copy")
    for name in before:
        (tmp_path / "repo" / name).unlink()
    commit_files(tmp_path / "repo", after)
    patch = git("diff", "--binary", "-M", "HEAD~", cwd=tmp_path / "repo").stdout.decode(errors="surrogateescape")

    assert {(file.old_path, file.new_path, file.binary) for file in parse_patch(patch)} == {
        *(("crlf.txt", "crlf.txt", False), ("é latin.txt", "é latin.txt", False), ("z.bin", "z.bin", True)),
        *(("gone", None, False), (None, 'new "q"', False), ("from here", "to there", False)),
    }
    assert "".join(file.text for file in parse_patch(patch)) == patch
    apply_patch(tmp_path / "copy", patch.strip())
    assert contents(tmp_path / "copy") == after


def test_real_patches_are_split_without_loss(shared_data):
    for _, row in read_json_rows(shared_data / "swebench-lite-dev.jsonl"):
        for patch in (row["patch"], row["test_patch"]):
            assert "".join(file.text for file in parse_patch(patch)) == patch


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_any_text_can_be_parsed(text):
    assert all(file.path and file.text in normalize_patch(text) for file in parse_patch(text))


@pytest.mark.parametrize("piece", PIECES)
def test_a_long_run_of_anything_ends(piece):
    assert len(parse_patch("diff --git " + piece * 50_000)) <= 1


def test_a_hunk_of_absurd_size_is_no_hunk():
    text = PATCH.replace("@@ -1,5", "@@ -1," + "9" * 5000)
    assert parse_patch(text)[0].hunks == parse_patch(reverse_patch(text))[0].hunks == ()
