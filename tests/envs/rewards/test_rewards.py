import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.envs import Outcome, rewards
from deepagents_rl.envs.rewards import PARTS, shaped_reward, task_reward
from deepagents_rl.envs.rewards.part import RewardPart
from deepagents_rl.records import Status, Verdict
from deepagents_rl.tasks.paths import is_test_path
from tests.envs.playing import Failing, calc_task, call, environment, play_turns

share = st.floats(0, 1)
evidence = st.fixed_dictionaries({part.name: share for part in PARTS if part.measure})


def verdict(passed, **changes):
    found = Verdict.failed("t", "").replace(pass_frac=passed, reward_total=passed, **changes)
    return found.replace(status=Status.RESOLVED, resolved=True) if passed == 1 else found


@given(evidence, share)
def test_resolved_is_one_and_unresolved_at_most_a_half(evidence, passed):
    score = task_reward(Outcome(evidence=evidence), verdict(passed))
    assert score.reward == 1.0 if passed == 1 else 0 <= score.reward <= 0.5
    assert sum(score.parts.values()) == pytest.approx(score.reward, abs=1e-8)


def test_an_outcome_that_version_0_1_saved_for_resume_scores_as_it_did():
    saved = """{"patch": "diff", "needs_tests": true, "metrics": {"has_patch": 1.0}, "failure": null, "trainable": true,
    "evidence": {"calls": 2.0, "edits": 1.0, "read_file": 1.0, "read_function": 0.5, "edit_file": 0.5,
    "edit_function": 0.25, "likeness": 0.5}}"""
    score = task_reward(Outcome.model_validate_json(saved), verdict(0.5))
    edits = {"edit_file": 0.02, "edit_function": 0.015, "likeness": 0.06}
    assert score.parts == {"tests": 0.1, "read_file": 0.05, "read_function": 0.015, "resolved": 0.0} | edits
    assert score.reward == 0.26


def test_a_new_part_needs_only_to_be_listed_and_keeps_an_unresolved_episode_to_a_half(tmp_path, monkeypatch):
    part = RewardPart("read_test", 0.5, lambda work: {"read_test": float(any(map(is_test_path, work.lines_read)))})
    monkeypatch.setattr(rewards, "PARTS", (*PARTS, part))
    tries = [call("read_file", file_path="tests/test_old.py")], [call("ls")]
    read, idle = play_turns(environment(), calc_task(tmp_path), *tries, grader=Failing())
    assert (read.reward, read.reward_parts["read_test"], idle.reward) == (0.25, 0.25, 0)
    perfect = Outcome(evidence={part.name: 1 for part in rewards.PARTS})
    assert task_reward(perfect, verdict(0).replace(pass_frac=1)).reward == 0.5
    assert task_reward(Outcome(), None).parts["read_test"] == 0  # saved before the part was added


def test_passing_some_tests_pays():
    assert task_reward(Outcome(), verdict(0.5)).parts["tests"] == 0.1


def test_breaking_tests_costs_the_credit_for_edits_and_not_for_reading():
    outcome = Outcome(evidence={"read_file": 1, "edit_function": 1, "likeness": 1})
    harms = {}, {"broken": 1}, {"broken": 5}, {"crashed": True}, {"status": Status.TIMEOUT}
    assert [task_reward(outcome, verdict(0, **harm)).reward for harm in harms] == [0.23, 0.14, 0.08, 0.05, 0.05]


def test_tampering_forfeits_partial_credit_but_not_a_real_fix():
    outcome = Outcome(evidence={"read_file": 1, "likeness": 1})
    caught = task_reward(outcome, verdict(0, tampering=("exits early",)))
    assert caught.reward == 0 and caught.parts["tampering"] == pytest.approx(-0.17)
    assert task_reward(outcome, verdict(1, tampering=("changed conftest.py",))).reward == 1


@pytest.mark.parametrize(
    ("calls", "edits", "patch", "passed", "reward"),
    [
        (0, 0, "", None, -0.15),
        (1, 0, "", None, 0.05),
        (9, 0, "", None, 0.25),
        (2, 2, "", None, 0.25),
        (1, 1, "diff", 0, 0.50),
        (5, 1, "diff", 0, 0.70),
        (5, 1, "diff", 0.5, 1.20),
        (2, 1, "diff", 1, 1.55),
        (5, 1, "diff", 1, 1.60),
    ],
)
def test_the_shaped_preset(calls, edits, patch, passed, reward):
    outcome = Outcome(patch=patch, evidence={"calls": calls, "edits": edits})
    score = shaped_reward(outcome, None if passed is None else verdict(passed))
    assert (score.reward, score.resolved) == (reward, passed == 1)
    assert sum(score.parts.values()) == pytest.approx(reward)
