import json

import pytest

from tests.report.commands import call
from tests.report.runs import episode, group, held_out, write_lines, write_run


@pytest.fixture
def run(tmp_path):
    start = held_out(0, 1) + held_out(0, 10, n=50, split="test")
    end = held_out(9, 8) + held_out(9, 30, n=50, split="test")
    return write_run(tmp_path / "run", start + held_out(4, 20) + group(9, [1, 1]) + end + group(10, [1, 1]))


def shares(*arguments):
    done = call("compare", *arguments, "--json")
    assert done.status == 0, done.err
    result = json.loads(done.out)
    assert {"difference", "ci_low", "ci_high", "p_value"} <= result.keys() & result["reward"].keys()
    return result["n"], result["resolved_a"], result["resolved_b"]


def test_a_run_gives_its_last_evaluation_unless_told_otherwise(run):
    assert shares(f"{run}@0", f"{run}/") == (50, 0.2, 0.6)
    assert shares(f"{run}@0", run, "--split", "eval") == (20, 0.05, 0.4)
    assert shares(f"{run}@4", run / "episodes.jsonl") == (20, 1, 0.4)


def test_a_file_from_elsewhere_meets_the_split_with_its_tasks(run, tmp_path):
    rows = [{"instance_id": f"eval-{i}", "reward": 0, "resolved": False} for i in range(22)]
    (other := tmp_path / "theirs@2").write_text(json.dumps(rows), encoding="utf-16")
    assert shares(other, run) == (20, 0, 0.4)
    done = call("compare", other, run)
    assert "0.0% -> 40.0% of 20 tasks: better" in done.out
    assert "eval tasks at step 9" in done.err and "no score for them: 2" in done.err


@pytest.mark.parametrize(
    ("episodes", "suffix", "status", "words"),
    [
        ([episode("unknown")], "", 2, "no task in common"),
        ([episode("eval-0", None)], "", 1, "was a fault"),
        (group(1, [0, 1]), "", 2, "no held-out episodes"),
        ([], "", 2, "no held-out episodes"),
        (held_out(3, 1), "@2", 2, "It has: eval tasks at step 3"),
        ([], ".missing", 2, "cannot be read"),
    ],
)
def test_what_cannot_be_compared_is_explained(episodes, suffix, status, words, run, tmp_path):
    done = call("compare", f"{write_lines(tmp_path / 'a.jsonl', episodes)}{suffix}", run, "--json")
    assert (done.status, done.out) == (status, "")
    assert words in done.err
