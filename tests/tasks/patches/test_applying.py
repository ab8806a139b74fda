"""A workspace, the grader and the reward must make the same of one patch."""

from functools import partial

import pytest

from deepagents_rl.envs.code.changes import changes_of
from deepagents_rl.sandbox.host.baseline import make_baseline
from deepagents_rl.tasks.patches.applying import Tree, read_entry
from deepagents_rl.tasks.patches.parsing import PatchError, parse_patch
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import write_files

PATCH = make_patch("src/a.py", "a = 1\nb = 2\nc = 3\n", "a = 1\nb = 9\nc = 3\n")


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
