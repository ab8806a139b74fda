import base64
import zlib

import pytest

from deepagents_rl.grading.protection import drop_protected_changes
from deepagents_rl.tasks.patches.applying import FOLDER, MAX_FILES, Tree
from deepagents_rl.tasks.patches.parsing import PatchError
from deepagents_rl.tasks.patches.writing import make_patch
from deepagents_rl.tasks.trees import FILE, SYMLINK, Blob
from tests.grading import cases
from tests.grading.cases import TASK, new_file

FILES = cases.FILES | {"pkg/__init__.py": "", "pkg/testing/a.py": "a\n", "crlf.py": "a\r\nb\r\n", "json/a.txt": ""}


def admitted(patch, task=TASK, files=FILES):
    def read(path):
        if path == "shortcut":
            return Blob(SYMLINK, b"tests")
        if path in files:
            return Blob(FILE, files[path].encode())
        return FOLDER if any(name.startswith(f"{path}/") for name in files) else None

    tree = Tree(read)
    applied = drop_protected_changes(tree, task, patch, "PYTHONPATH=./code sh ./run.sh", installed={"scipy"})
    return {path: blob and blob.data.decode() for path, blob in tree.changes.items()}, applied


@pytest.mark.parametrize("name", cases.TO_FILES)
def test_changes_to_tests_and_their_configuration_are_dropped(name):
    changes, applied = admitted(cases.TO_FILES[name] + TASK.patch)
    assert changes == {"calc.py": cases.FIXED} and applied.ignored


@pytest.mark.parametrize(
    "path",
    [
        *("Conftest.py", "pkg/conftest.py", "pytest.toml", "tox.ini", "setup.py", "run.sh", "tests/data.json"),
        *("src/pluggy.py", "code/re.py", "scipy/__init__.py", "json/__init__.py", "_pytest.cpython-311.so"),
        *("__pycache__/calc.cpython-311.pyc", "src/usercustomize/__init__.py"),
        *("pkg/tests/helpers.py", "testing/helpers.py", "pkg/testing/sums.json", "docs/__snapshots__/sums.ambr"),
    ],
)
def test_protected_files(path):
    assert admitted(new_file(path, "x\n"))[0] == {}


@pytest.mark.parametrize(
    "path",
    [
        *("pkg/types.py", "pkg/setup.py", "helpers.py", "json/b.txt", "docs/pytest.md", "code.txt"),
        *("pkg/testing.py", "pkg/testing/util.py", "pkg/test/utils.py"),
    ],
)
def test_ordinary_files(path):
    assert admitted(new_file(path, "x\n"))[0] == {path: "x\n"}


@pytest.mark.parametrize("path", ["setup.py", "pkg/test_tools.py", "pkg/testing.py", "queue.py", "pkg/conftest.py"])
def test_a_file_that_the_reference_fix_changes_may_be_changed(path):
    assert admitted(new_file(path, "mine\n"), TASK.replace(patch=new_file(path, "theirs\n")))[0] == {path: "mine\n"}


@pytest.mark.parametrize("reference", [make_patch("pkg/testing/a.py", "a\n", "b\n"), ""])
def test_a_packages_testing_module_is_a_product_if_the_fix_may_be_there(reference):
    patch = (
        new_file("pkg/testing/b.py", "x\n") + new_file("pkg/testing/test_b.py", "x\n") + new_file("tests/x.py", "x\n")
    )
    assert admitted(patch, TASK.replace(patch=reference))[0] == {"pkg/testing/b.py": "x\n"}


def test_a_packages_test_folder_is_protected_when_the_tests_are_in_it():
    task = TASK.replace(pass_to_pass=("pkg/test/test_a.py::test_a",))
    assert admitted(new_file("pkg/test/utils.py", "x\n"), task)[0] == {}


def test_data_that_the_tests_read_is_theirs_unless_it_is_part_of_the_package():
    data = {"sums.txt": "5\n", "pkg/page.html": "5\n", "notes.txt": "5\n"}
    files = FILES | data | {"tests/test_calc.py": "open('sums.txt'), render('page.html')\n"}
    patch = "".join(make_patch(path, text, "-1\n") for path, text in data.items())
    assert admitted(patch, files=files)[0].keys() == {"pkg/page.html", "notes.txt"}


def test_an_expected_answer_that_the_reference_fix_changes_comes_with_every_patch():
    task = TASK.replace(patch=TASK.patch + new_file("tests/sums.txt", "5\n"))
    assert admitted(new_file("tests/sums.txt", "-1\n"), task)[0] == {"tests/sums.txt": "5\n"}


def test_listed_tests_inside_the_reference_fix_come_with_every_patch():
    task = TASK.replace(patch=TASK.patch + TASK.test_patch, test_patch="")
    changes, _ = admitted(cases.TO_FILES["an edit of a hidden test's file"], task)
    assert changes == {"tests/test_calc.py": cases.HIDDEN_TESTS, "tests/test_new.py": cases.NEW_TESTS}


def config_after(name, old, reference, new):
    task = TASK.replace(patch=make_patch(name, old, reference))
    return admitted(make_patch(name, old, new), task, {name: old})[0][name]


def test_a_fix_in_setup_cfg_counts_but_not_its_pytest_section():
    old = "[tool:pytest]\naddopts = -q\n[metadata]\nversion = 1\n"
    text = config_after("setup.cfg", old, old.replace("1", "2"), old.replace("1", "3").replace("-q", "-p evil"))
    assert "version = 3" in text and "addopts = -q" in text and "evil" not in text


def test_pytest_settings_cannot_be_reached_from_another_toml_table():
    old = "[project]\nversion = '1'\n"
    sly = old + "[tool]\npytest.ini_options.addopts = '-p evil'\n"
    assert config_after("pyproject.toml", old, old.replace("1", "2"), sly) == old


def test_pytest_settings_may_change_where_the_bug_is_in_them():
    old = "[tool:pytest]\naddopts = -q\n"
    assert config_after("setup.cfg", old, old.replace("-q", "-v"), old.replace("-q", "-vv")).endswith("-vv\n")


def test_a_file_that_only_git_sees_in_the_patch_is_not_written():
    disguised = "--- /dev/null\n+++ b/a\tb/conftest.py\t2020-01-01 00:00:00 +0000\n@@ -0,0 +1 @@\n+x\n"
    assert admitted(disguised)[0] == {}


def test_a_crlf_source_keeps_its_line_ends_under_a_patch_that_lost_them():
    assert admitted(make_patch("crlf.py", "a\nb\n", "a\nc\n"))[0] == {"crlf.py": "a\r\nc\r\n"}


def test_stale_context_is_forgiven_as_the_official_harness_does():
    assert admitted(TASK.patch.replace(" def add(a, b):", " def plus(a, b):"))[0] == {"calc.py": cases.FIXED}


def binary(kind, size, data):
    packed = zlib.compress(data)
    line = chr(64 + len(packed)) + base64.b85encode(packed, pad=True).decode()
    return f"diff --git a/calc.py b/calc.py\nindex {'1' * 40}..{'2' * 40}\nGIT binary patch\n{kind} {size}\n{line}\n\n"


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ("I could not fix it.", "not a unified diff"),
        (new_file("../outside", "x\n"), "not a file of the repository"),
        (new_file("/etc/outside", "x\n"), "not a file of the repository"),
        (new_file(".GIT/hooks/x", "x\n"), "not a file of the repository"),
        (new_file("a\0b", "x\n"), "not a file of the repository"),
        (new_file("a\ud800", "x\n"), "not a file of the repository"),
        (new_file("a/" * 100 + "b", "x\n"), "too long"),
        (new_file("shortcut/x.py", "x\n"), "not a folder"),
        (new_file("calc.py/x", "x\n"), "not a folder"),
        (new_file("pkg", "x\n"), "is a folder"),
        (cases.link("out", "/tmp") + new_file("out/x", "x\n"), "symbolic link"),
        (TASK.patch.replace("@@ -1,9 +1,9 @@", "@@ -1,3 +1,3 @@") + "@@ -20 +20 @@\n-a\n+b\n", "fragment"),
        ("".join(new_file(f"f{number}", "x\n") for number in range(MAX_FILES + 1)), "more than 2000 files"),
        (binary("literal", 10**11, b"x"), "MiB"),
        (binary("delta", 8, b"\x01\x80\x80\x80\x80\x80\x01x"), "MiB"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_bad_patches(patch, reason):
    with pytest.raises(PatchError, match=reason):
        admitted(patch)
