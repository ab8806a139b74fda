import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from deepagents_rl.records import Message, ToolCall, Turn, Verdict
from tests.report.commands import call
from tests.report.runs import PATCH, PROMPT, READ, TOOLS, TURNS, episode, group, held_out, turn, write_lines, write_run

EXAMPLE = (
    Message(role="user", content="An example bug."),
    Message(role="assistant", content="", calls=(READ,)),
    Message(role="tool", content="example source"),
    Message(role="assistant", content="Example fixed."),
)
FORCED = turn(ToolCall(name="ls", arguments={"path": "/"}), "shop.py", forced=True)
HALF_READ = Turn(text="two tries", calls=(READ,), observation="bad\ncaf\udce9", replies=(3, 4))


@pytest.fixture
def run(tmp_path):
    train = {"step": 1, "split": "train"}
    last = {"step": 5, "split": "eval"}
    episodes = [
        *held_out(0, 3, n=3, patch="old"),
        *group(1, [1, 1, 0.3, None]),
        episode("shown", 1, prompt=(PROMPT[0], *EXAMPLE, PROMPT[1]), turns=(FORCED, HALF_READ, *TURNS[:2]), **train),
        episode("recorded", 1, env="pivot", prompt=EXAMPLE[:3], turns=TURNS[2:], tools=(), **train),
        episode("cheat", 1, verdict=Verdict.failed("cheat", "").replace(tampering=("conftest.py",)), **train),
        episode("eval-0", 0, **last),
        episode("eval-0", 1, patch="a better second try", **last),
        episode("eval-1", None, patch="ungraded", **last),
        episode("../eval-2", None, **last),
    ]
    return write_run(tmp_path / "run", episodes)


def export(*arguments):
    done = call("export", *arguments)
    assert done.status == 0, done.err
    return done.out.strip()


@pytest.mark.parametrize("name", ["patches.jsonl", "patches.json"])
def test_the_official_loader_reads_the_first_try_at_each_task(name, run, tmp_path):
    from swebench.harness.utils import get_predictions_from_file

    rows = get_predictions_from_file(export(run, "--format", "predictions", "--out", tmp_path / name), "", "")
    assert rows == [
        {"instance_id": task, "model_name_or_path": "deepagents-rl__run", "model_patch": patch}
        for task, patch in (("eval-0", PATCH), ("eval-1", "ungraded"))
    ]
    rows = get_predictions_from_file(export(f"{run}@0", "--format", "predictions"), "", "")
    assert [row["model_patch"] for row in rows] == ["old"] * 3


def test_datasets_loads_the_distinct_honest_training_successes(run, tmp_path):
    from datasets import Dataset

    dataset = Dataset.from_json(export(run, "--format", "sft"), cache_dir=str(tmp_path / "cache"))
    plain, shown, recorded = dataset
    assert [row["instance_id"] for row in dataset] == ["train-1", "shown", "recorded"]
    assert [m["content"] for m in plain["messages"] if m["role"] == "assistant"] == [t.text for t in TURNS]
    assert json.loads(plain["tools"]) == list(TOOLS)
    roles = ["system", "user", "assistant", "tool", "tool", "assistant", "tool", "assistant"]
    assert [message["role"] for message in shown["messages"]] == roles
    assert shown["messages"][1]["content"] == 'total(2, 3) gives 5.\n\nResult of ls({"path": "/"}):\n\nshop.py'
    assert recorded["messages"][1]["tool_calls"][0]["function"] == READ.model_dump()


def test_held_out_successes_are_exported_only_on_request(tmp_path):
    run = write_run(tmp_path, held_out(0, 2) + group(1, [0, 0]))
    done = call("export", run, "--format", "sft")
    assert done.status == 1 and "--split" in done.err and not (run / "export").exists()
    export(run, "--format", "sft", "--split", "eval")
    assert (run / "export" / "sft.jsonl").read_text().count("\n") == 2


def test_a_trajectory_keeps_calls_results_and_who_wrote_what(run):
    export(run, "--format", "atif")
    assert len(list((run / "export" / "atif").iterdir())) == 14
    trajectory = json.loads((run / "export" / "atif" / "000008-shown.json").read_text())
    steps = trajectory["steps"]
    assert [bool(step.get("is_copied_context")) for step in steps[:6]] == [False, True, True, True, False, False]
    assert [step["llm_call_count"] for step in steps[5:]] == [0, 1, 1, 1]
    assert [result["source_call_id"] for result in steps[6]["observation"]["results"]] == [None, None]
    [made], [result] = steps[8]["tool_calls"], steps[8]["observation"]["results"]
    assert made["function_name"] == "edit_file"
    assert result == {"source_call_id": made["tool_call_id"], "content": "Edited shop.py"}
    assert (trajectory["extra"]["reward"], trajectory["final_metrics"]["total_completion_tokens"]) == (1, 55)


def test_harbors_own_validator_accepts_every_trajectory(run):
    python = os.environ.get("HARBOR_PYTHON") or (find_spec("harbor") and sys.executable)
    if not python:
        pytest.skip("needs the harbor package (Python 3.12 or later): set HARBOR_PYTHON to a Python that has it")
    check = (
        "import pathlib, sys; from harbor.utils.trajectory_validator import TrajectoryValidator\n"
        "for path in pathlib.Path(sys.argv[1]).iterdir(): v = TrajectoryValidator(); print(v.validate(path), v.errors)"
    )
    done = subprocess.run([python, "-c", check, export(run, "--format", "atif")], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["True []"] * 14, done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing", "--format", "sft"], "does not exist"),
        (["run", "--format", "sft", "--out", "run/episodes.jsonl"], "run's own files"),
        (["run", "--format", "predictions", "--out", "patches.txt"], "ends in .jsonl"),
        (["run", "--format", "predictions", "--split", "test"], "no evaluation of test tasks"),
        (["run@7", "--format", "atif"], "no episode of that split and step"),
        (["run", "--format", "atif", "--out", "run/run.json"], "is a file"),
        (["run", "--format", "merged", "--split", "test"], "Leave it out"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(arguments, words, run, monkeypatch):
    monkeypatch.chdir(run.parent)
    before = {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")}
    done = call("export", *arguments)
    assert done.status == 2 and words in done.err
    assert {path: path.is_file() and path.read_bytes() for path in run.parent.rglob("*")} == before


def test_a_plain_episode_file_can_be_exported(tmp_path):
    path = write_lines(tmp_path / "replayed.jsonl", [episode("x", 1)])
    assert export(path, "--format", "sft") == str(tmp_path / "export" / "sft.jsonl")


def test_a_new_format_is_one_module_and_one_entry(tmp_path):
    (tmp_path / "task_ids.py").write_text(
        "import json\n"
        "def write(request):\n"
        "    return request.write_records([json.dumps(e.instance_id) for _, e in request.source.episodes()])\n"
    )
    program = (
        "from deepagents_rl.export.formats import FORMATS, ExportFormat\n"
        "FORMATS['ids'] = ExportFormat('task_ids', 'identifiers', '.jsonl')\n"
        "from deepagents_rl.cli.main import main\n"
        "main()"
    )

    def darl(*arguments):
        command = [sys.executable, "-c", program, "export", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    run = write_run(tmp_path / "run", held_out(0, 1, n=2))
    assert "identifiers" in darl("--help")
    darl("run", "--format", "ids")
    assert (run / "export" / "ids.jsonl").read_text().split() == ['"eval-0"', '"eval-1"']
