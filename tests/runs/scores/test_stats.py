from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from deepagents_rl.runs.scores.intervals import mean_difference
from deepagents_rl.runs.scores.stats import CHURN, compare, describe, detectable_gain, pass_at_k, power
from tests.report.runs import episode, held_out


def test_tasks_are_paired_and_their_samples_averaged():
    a = [episode("x", 1), episode("x", 0), episode("x", 0), episode("x", 0), episode("y", 0.5), episode("only-a", 1)]
    b = [episode("y", 1), episode("x", 1), episode("x", 0.2), episode("only-b", 0)]
    result = compare(a, b)
    assert (result.n, result.resolved_a, result.resolved_b, result.difference) == (2, 0.125, 0.75, 0.625)
    assert (result.reward.reward_a, result.reward.reward_b) == pytest.approx((0.375, 0.8))


def test_a_fault_is_counted_apart_and_is_no_zero():
    result = compare([episode("x", 1), episode("y", 1)], [episode("x", 1), episode("x", None), episode("y", None)])
    assert (result.n, result.resolved_b, result.faults_a, result.faults_b) == (1, 1, 0, 2)
    assert compare([episode("x", 1)], [episode("x", None)]) is None


def test_rewards_beyond_zero_to_one_widen_the_interval():
    result = compare([episode("x", -1), episode("y", 9)], [episode("x", 9), episode("y", 9)]).reward
    assert result.difference == 5
    assert result.ci_low < -1 < 9 < result.ci_high


def test_the_description_says_which_way():
    assert "10.0% -> 60.0% of 20 tasks: better (+50.0 points" in describe(compare(held_out(0, 2), held_out(1, 12)))
    assert ": worse" in describe(compare(held_out(0, 12), held_out(1, 2)))
    assert ": no clear change" in describe(compare(held_out(0, 0), held_out(1, 5)))


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_all_choices_of_k(k):
    tries = {"x": [1, 0, 0, 1, 0], "y": [0] * 5, "z": [0] * 6 + [1]}
    episodes = [episode(task, reward) for task, rewards in tries.items() for reward in [*rewards, None]]
    assert pass_at_k(episodes, k) == pytest.approx(fmean(fmean(map(max, combinations(t, k))) for t in tries.values()))
    assert pass_at_k(episodes, 8) is None


def test_the_detectable_gain_is_found_four_times_in_five():
    gain, rng = detectable_gain(100), np.random.default_rng(0)
    draws = rng.choice([1, -1, 0], (300, 100), p=[gain + CHURN, CHURN, 1 - gain - 2 * CHURN])
    assert fmean(mean_difference(draw).ci_low > 0 for draw in draws) == pytest.approx(0.8, abs=0.06)
    assert power(100, 0.1) == pytest.approx(0.5, abs=0.06)
    assert 1 == detectable_gain(0) == detectable_gain(5) > detectable_gain(6) > gain > detectable_gain(500)
