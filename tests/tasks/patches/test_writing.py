import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepagents_rl.tasks.git import git
from deepagents_rl.tasks.patches.writing import make_patch, reverse_patch
from tests.tasks.factory import commit_files, write_files

PIECES = ["a\n", "b\n", "\n", "-- x\n", "++ y\n", "@@ -1 +1 @@\n", "\\ z\n", "\r\n", "\x0c", "é", "\udce9"]
TEXTS = st.none() | st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)


def apply(folder, patch):
    git("apply", "--whitespace=nowarn", "-", cwd=folder, stdin=patch.encode(errors="surrogateescape"))


@settings(max_examples=40)
@given(old=TEXTS, new=TEXTS, path=st.sampled_from(["a.py", "a dir/é b.py", 'q"uote.py']))
def test_git_applies_a_patch_and_its_reverse(tmp_path_factory, old, new, path):
    def content():
        return (folder / path).read_bytes().decode(errors="surrogateescape") if (folder / path).exists() else None

    patch = make_patch(path, old, new)
    if old == new:
        assert patch == ""
        return
    folder = write_files(tmp_path_factory.mktemp("diff"), {path: old.encode(errors="surrogateescape")} if old else {})
    apply(folder, patch)
    assert content() == new
    apply(folder, reverse_patch(patch))
    assert content() == old


def test_reversing_a_patch_of_gits_with_a_rename_and_a_mode(tmp_path):
    before = commit_files(tmp_path, {"old.py": "one\ntwo\nthree\nfour\nfive\n", "gone": "x\n", "run": "y\n"})
    (tmp_path / "old.py").unlink()
    (tmp_path / "gone").unlink()
    (tmp_path / "run").chmod(0o755)
    commit_files(tmp_path, {"new.py": "one\ntwo\nthree\nfour\n5", "empty": ""})
    apply(tmp_path, reverse_patch(git("diff", "-M", before, cwd=tmp_path).stdout.decode()))
    git("add", "-A", cwd=tmp_path)
    assert git("diff", "--cached", before, cwd=tmp_path).stdout == b""


@pytest.mark.parametrize("text", ["", "@@ -1,9 +1,9 @@\n", "--- a/x\n", "@@ -1 +1 @@\n\n\\", "not a patch"])
def test_reversing_a_broken_patch_loses_no_line(text):
    assert len(reverse_patch(text).splitlines()) == len(text.splitlines())
