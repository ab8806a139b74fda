"""A workspace, the grader and the reward must make the same of one patch."""

from functools import partial

import pytest

from deepagents_rl.envs.code.changes import changes_of
from deepagents_rl.sandbox.host.baseline import make_baseline
from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.applying import Tree, apply_patch, read_entry
from deepagents_rl.tasks.patches.parsing import PatchError, parse_patch
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import commit_files, write_files

SOURCE = "a = 1\nb = 2\nc = 3\n"
PATCH = make_patch("src/a.py", SOURCE, SOURCE.replace("2", "9"))


def as_setup_patch(root, patch):
    return make_baseline(root, patch, frozenset()).blob("src/a.py").data


def in_the_grader(root, patch):
    tree = Tree(partial(read_entry, root))
    tree.apply(parse_patch(patch))
    return tree.get("src/a.py").data


def in_the_reward(root, patch):
    [change] = changes_of(patch, lambda path: (root / path).read_bytes())
    return change.after.encode()


everywhere = pytest.mark.parametrize("apply", [as_setup_patch, in_the_grader, in_the_reward])


@everywhere
@pytest.mark.parametrize(
    ("source", "patch"),
    [
        (b"a = 1\nb = 2\nc = 3\n", PATCH),
        (b"a = 1\r\nb = 2\r\nc = 3\r\n", PATCH),
        (b"a = 1\nb = 2\nc = 3\n", PATCH.replace("\n", "\r\n")),
        (b"a = 1\r\nb = 2\r\nc = 3\r\n", PATCH.replace("\n", "\r\n")),
        (b"a = 0\nb = 2\nc = 0\n", PATCH),
    ],
    ids=["plain", "CRLF file", "CRLF patch", "both CRLF", "other context"],
)
def test_all_accept_the_same_patches(tmp_path, apply, source, patch):
    assert apply(write_files(tmp_path, {"src/a.py": source}), patch) == source.replace(b"2", b"9")


@everywhere
@pytest.mark.parametrize(
    "patch",
    [PATCH.replace("-b = 2", "-b = 7"), make_patch("../b.py", None, "x\n"), make_patch(".git/config", None, "x\n")],
    ids=["other line", "outside", "in .git"],
)
def test_all_refuse_the_same_patches(tmp_path, apply, patch):
    with pytest.raises(PatchError):
        apply(write_files(tmp_path, {"src/a.py": b"a = 1\nb = 2\nc = 3\n"}), patch)


@pytest.mark.parametrize(
    "patch", ["plant the bug", make_patch("src/a.py/b", None, "x\n"), make_patch("src", None, "x\n")]
)
def test_a_setup_patch_that_is_no_diff_or_has_no_room_is_refused(tmp_path, patch):
    with pytest.raises(PatchError):
        as_setup_patch(write_files(tmp_path, {"src/a.py": b"a = 1\n"}), patch)


def test_a_patch_applies_whole_or_not_at_all(tmp_path):
    write_files(tmp_path, {"src/a.py": SOURCE})
    with pytest.raises(PatchError, match="missing"):
        apply_patch(tmp_path, PATCH + make_patch("missing", "a\n", "b\n"))
    assert (tmp_path / "src/a.py").read_text() == SOURCE


def test_a_filter_in_the_folders_git_config_is_not_run(tmp_path):
    commit_files(tmp_path, {"src/a.py": SOURCE, ".gitattributes": "* filter=evil\n"})
    for step in ("clean", "smudge"):
        git("config", f"filter.evil.{step}", f"touch {tmp_path}/ran; cat", cwd=tmp_path)
    apply_patch(tmp_path, PATCH)
    assert not (tmp_path / "ran").exists()


def test_a_patch_cannot_pose_as_a_full_disk(tmp_path):
    with pytest.raises(PatchError):
        apply_patch(tmp_path, make_patch("x: No space left on device\ny", "a\n", "b\n"))
    with pytest.raises(PatchError):
        apply_patch(tmp_path, '--- "a/x: \\116o space left on device\\012y"\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n')
