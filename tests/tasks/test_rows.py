import datetime
import json
from contextlib import suppress
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.errors import InputError
from deepagents_rl.records import Task
from deepagents_rl.tasks import task_from_row, task_to_row
from deepagents_rl.tasks.patches.writing import make_patch
from tests.tasks.factory import BROKEN, FIXED, make_task

FIX, BUG = make_patch("calc.py", BROKEN, FIXED), make_patch("calc.py", FIXED, BROKEN)


def read(base=None, **row):
    return task_from_row({"instance_id": "t"} | row, "tasks.jsonl, line 3", base)


@pytest.mark.parametrize("column", ["FAIL_TO_PASS", "fail_to_pass", "fail_to_pass_json", " Fail to pass "])
@pytest.mark.parametrize(
    "value", [["a::b[x y]", "c"], '["a::b[x y]", "c"]', " a::b[x y]\r\nc\n", ["a::b[x y]", "c", "c"]]
)
def test_spellings_of_a_list(column, value):
    assert read(**{column: value}) == Task(instance_id="t", fail_to_pass=("a::b[x y]", "c"))


def test_other_names_stray_spaces_and_empty_cells():
    row = {"task_id": 7, "docker_image": " img ", "patch": None, "split": float("nan"), "repo": "owner/name/ "}
    assert task_from_row(row, "here") == Task(instance_id="7", image="img", repo="owner/name")


def test_unknown_columns_are_kept_as_json():
    task = read(made=datetime.datetime(2024, 1, 2), meta={"raw": b"\xff", "scores": (1.5, float("inf"))})
    assert task.extra == {"made": "2024-01-02T00:00:00", "meta": {"raw": "/w==", "scores": [1.5, None]}}


def test_a_row_in_swebenchs_shape():
    lists = {"FAIL_TO_PASS": '["t.py::a"]', "PASS_TO_PASS": "[]"}
    task = read(repo="o/n", base_commit="a" * 40, version="1.10", environment_setup_commit="b" * 40, **lists)
    assert (task.fail_to_pass, task.pass_to_pass, task.base_commit, task.image) == (("t.py::a",), (), "a" * 40, None)
    assert task.extra == {"version": "1.10", "environment_setup_commit": "b" * 40}


def test_oracle_tags_are_taken_off():
    task = read(patch=f"<patch>\n{FIX}\n</patch>", text="the files")
    assert (task.patch, task.extra) == (FIX, {"text": "the files"})


def test_swesmith_plants_its_patch_and_is_not_reversed_twice():
    task = read(repo="swesmith/a__b.1fd52536", image_name="jyangballin/swesmith.x86_64.a_1776_b.1fd52536", patch=BUG)
    assert (task.setup_patch, task.patch) == (BUG, FIX)
    assert task_from_row(task_to_row(task), "again") == task


def test_an_older_swesmith_row_does_not_plant_its_bug_on_the_commit_that_has_it():
    row = {"repo": "swesmith/a__b.1fd52536", "image_name": "swesmith.x86_64.a__b.1fd52536", "patch": BUG}
    task = read(**row, base_commit="f" * 40)
    assert task == read(**row).replace(extra={"bug_commit": "f" * 40})
    assert task_from_row(task_to_row(task), "again") == task


def test_swe_rebench_keeps_its_harness_columns():
    theirs = {"install_config": {"test_cmd": "pytest"}, "requirements": "-e git+https://x.invalid/a#egg=a\nb==1\n"}
    task = read(repo="a/b", base_commit="f" * 40, patch=FIX, docker_image="img", image_name="img", **theirs)
    assert (task.patch, task.image, task.requirements, task.extra) == (FIX, "img", (), theirs)


def test_a_folder_wins_over_owner_name(tmp_path):
    (tmp_path / "data" / "app").mkdir(parents=True)
    assert read(tmp_path, repo="data/app").repo == read(tmp_path, repo="data\\app").repo == str(tmp_path / "data/app")
    assert read(tmp_path, repo="owner/app").repo == "owner/app"


def test_a_task_survives_being_written_as_a_row(tmp_path):
    task = make_task(tmp_path, split="eval", python="3.11", extra={"tier": 2}, setup_patch="caf\udce9\r\n")
    assert task_from_row(json.loads(json.dumps(task_to_row(task))), "here", tmp_path) == task


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("instance_id", " ", "missing or empty"),
        ("instance_id", "a\nb", "one line"),
        ("task_id", "other", "disagrees with 'instance_id'"),
        ("patch", ["a"], "expected text"),
        ("problem_statement", "\ud83d", "half of a Unicode pair"),
        ("FAIL_TO_PASS", "['a']", "not a JSON list"),
        ("PASS_TO_PASS", [1], "list of strings"),
        ("python", 3.10, '"3.10"'),
        ("python", "/tmp/program", "not a Python version"),
        ("base_commit", "--upload-pack=x", "not a commit"),
        ("repo", "--upload-pack=x", "not a folder"),
        ("repo", "ext::sh -c x", "not a folder"),
        ("repo", "ssh://-oProxyCommand=x/a", "not a folder"),
        ("repo", "./gone", "not a folder"),
        ("sdist", "marshmallow>=3", "one release"),
        ("requirements", ["--index-url=http://x.invalid"], "options, paths and URLs"),
        ("requirements", ["-e ."], "options, paths and URLs"),
        ("requirements", ["a @ file:///a"], "options, paths and URLs"),
        ("requirements", ["a-1-py3-none-any.whl"], "options, paths and URLs"),
        ("meta", reduce(lambda inner, _: [inner], range(100), []), "nested"),
    ],
)
def test_a_bad_field_is_named(tmp_path, column, value, cause):
    with pytest.raises(InputError, match=f"tasks.jsonl, line 3, field '{column}': .*{cause}"):
        read(tmp_path, test_cmd="pytest", **{column: value})


VALUES = st.recursive(st.none() | st.booleans() | st.floats() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(st.dictionaries(st.sampled_from([*Task.model_fields, "image_name", "other"]), VALUES, max_size=4))
def test_any_row_gives_a_task_or_an_input_error(row):
    with suppress(InputError):
        assert json.loads(read(**row).to_json())["instance_id"]
