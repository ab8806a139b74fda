import json

import pytest

from deepagents_rl.runs.conditions import Conditions
from deepagents_rl.runs.summary import evaluation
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


RULES = {"env.name": "agent", "env.max_turns": 8, "env.worked_example": True, "reward.preset": "task"}
RULES |= {"sampling": "greedy", "grading.version": 3, "resolved_by": "the hidden tests", "model.quantize": "nf4"}
TASKS = {f"eval-{number}": "content" for number in range(20)}


def evaluated(step, solved, run_id, rules=(), tasks=(), **fields):
    episodes = held_out(step, solved)
    conditions = Conditions(run_id=run_id, rules=RULES | dict(rules), tasks=TASKS | dict(tasks), **fields)
    return episodes, [evaluation(step, "eval", episodes, conditions)]


@pytest.fixture
def versus(tmp_path):
    """Compare a model that resolves nothing with one that resolves half, under conditions that differ as given."""

    def compare(*flags, **differences):
        first = write_run(tmp_path / "a", *evaluated(0, 0, "a", model="base"))
        second = write_run(tmp_path / "b", *evaluated(0, 10, "b", model="tuned", **differences))
        return call("compare", first, second, *flags)

    return compare


def test_two_models_under_the_same_rules_are_compared_and_named(versus):
    done = versus()
    assert [line.split()[0] for line in done.out.splitlines()] == ["Resolved", "Reward"]
    assert done.out.count("better") == 2 and "played by base" in done.err and "played by tuned" in done.err


@pytest.mark.parametrize(
    "rules", [{"env.max_turns": 16}, {"sampling": "temperature 0.8"}, {"grading.version": 4}, {"env.name": "shell"}]
)
def test_other_rules_are_refused_unless_they_are_what_is_measured(versus, rules):
    (rule,) = rules
    done = versus(rules=rules)
    assert (done.status, done.out) == (2, "") and f"--vary {rule}" in done.err
    assert versus("--vary", "sandbox", rules=rules).status == 2
    out = versus("--vary", rule, rules=rules).out
    assert "better" in out and f"The result includes the effect of {rule} (" in out
    assert ("Reward 0" in out) == (rule != "env.name")


def test_scores_that_mean_different_things_are_never_compared(versus):
    done = versus("--vary", "env", "--vary", "resolved_by", rules={"env.name": "localize", "resolved_by": "the answer"})
    assert (done.status, done.out) == (2, "") and "--vary" not in done.err


def test_another_reward_leaves_only_the_share_resolved(versus):
    result = json.loads(versus("--json", "--vary", "reward", rules={"reward.preset": "shaped"}).out)
    assert (result["difference"], result["reward"]) == (0.5, None)
    assert 'reward.preset ("task" -> "shaped")' in result["notes"][0]


@pytest.mark.parametrize("rules", [{"env.worked_example": False}, {"model.quantize": "none"}])
def test_another_prompt_or_precision_is_compared_and_labelled(versus, rules):
    out = versus(rules=rules).out
    assert out.count("better") == 2 and f"includes the effect of {next(iter(rules))}" in out


def test_within_a_run_training_gets_no_credit_for_another_prompt(tmp_path):
    (start, first), (end, last) = evaluated(0, 0, "a"), evaluated(5, 10, "a", {"env.worked_example": False})
    run = write_run(tmp_path, start + end, first + last)
    assert call("compare", f"{run}@0", run).status == 2


def test_tasks_are_paired_only_if_their_content_is_the_same(versus):
    result = json.loads(versus("--json", tasks={f"eval-{number}": "edited" for number in range(10)}).out)
    assert (result["n"], result["difference"]) == (10, 0)
    assert result["notes"] == ["Tasks left out because their content differs: 10."]
    done = versus(tasks=dict.fromkeys(TASKS, "edited"))
    assert (done.status, done.out) == (2, "") and "differ in content" in done.err


def test_a_score_over_a_subset_says_so(versus):
    assert "on 20 of 77 tasks (57 cannot be graded here)" in versus(left_out={"cannot be graded here": 57}).out


def test_episodes_with_no_record_still_show_their_reward_and_environment(tmp_path):
    shaped = held_out(0, 0, reward_parts={"clamp": 0.0})
    run = write_run(tmp_path, shaped + held_out(4, 0) + held_out(8, 20, env="localize"))
    out = call("compare", f"{run}@0", f"{run}@4").out
    assert "Rewards are not compared" in out and "no full record" in out
    assert call("compare", f"{run}@4", f"{run}@8").status == 2


@pytest.mark.parametrize("parts", [{"clamp": 0.0}, {"own": 0.0}], ids=["another preset", "the user's function"])
def test_a_run_that_0_1_0_resumed_under_another_reward_is_compared_on_the_share_resolved(parts, tmp_path):
    before = held_out(0, 0, reward_parts=parts)
    run = write_run(tmp_path, before + held_out(4, 10), reward={"preset": "task"})  # only the last config is kept
    result = json.loads(call("compare", f"{run}@0", run, "--json").out)
    assert (result["difference"], result["reward"]) == (0.5, None)
    assert call("report", run).status == 0
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "<h3>Tasks resolved</h3>" in page and "<h3>Mean reward</h3>" not in page
