from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, multinomial

from deepagents_rl.runs.scores.intervals import mean_difference, mean_interval


def outcomes(wins, losses, ties):
    return [1.0] * wins + [-1.0] * losses + [0.0] * ties


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (6, 0), (1, 9), (15, 5), (7, 7), (140, 110)])
def test_one_sample_a_task_gives_mcnemars_exact_test(wins, losses):
    assert mean_difference(outcomes(wins, losses, 30)).p_value == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_averaged_samples_give_the_count_over_all_signs():
    differences = np.array([3, 1, -1, 2, 2, 0, 4, -2, 1, 3])
    sums = np.array([np.dot(signs, differences) for signs in product((1, -1), repeat=10)])
    assert mean_difference(differences / 7).p_value == pytest.approx(np.mean(abs(sums) >= differences.sum()))


def test_over_all_signs_of_continuous_differences_false_alarms_are_at_most_one_in_twenty():
    sizes = np.random.default_rng(0).random(8)
    alarms = sum(mean_difference(sizes * signs).p_value < 0.05 for signs in product((1, -1), repeat=8))
    assert alarms == 12  # of 256; 14 would be too many


@pytest.mark.parametrize("n", [1, 5, 16, 100])
def test_no_success_on_either_side_still_leaves_room_for_a_difference(n):
    result = mean_difference([0.0] * n)
    assert (result.difference, result.p_value) == (0, 1)
    assert result.ci_high == -result.ci_low == pytest.approx(1 - 0.025 ** (1 / n))


@pytest.mark.parametrize(("solved", "n"), [(0, 1), (0, 16), (3, 16), (16, 16), (41, 100)])
def test_one_evaluation_gets_the_clopper_pearson_interval(solved, n):
    assert mean_interval(outcomes(solved, 0, n - solved)) == pytest.approx(binomtest(solved, n).proportion_ci())


@given(
    st.lists(st.sampled_from([0, 0.25, 1, 1 / 3, -0.25, -1]) | st.floats(-0.2, 1) | st.floats(0, 1e-3), min_size=1),
    st.integers(1, 4),
)
def test_the_interval_and_the_test_agree_whatever_the_order_or_side(differences, copies):
    differences = differences * copies
    result = mean_difference(differences)
    assert -1 <= result.ci_low <= result.difference <= result.ci_high <= 1
    assert result.ci_low < result.ci_high
    assert (result.ci_low > 0 or result.ci_high < 0) == (result.p_value < 0.05)
    assert mean_difference(differences[::-1]) == result
    swapped = mean_difference([-difference for difference in differences])
    assert (-swapped.ci_high, -swapped.ci_low, swapped.p_value) == pytest.approx(
        (result.ci_low, result.ci_high, result.p_value)
    )


@pytest.mark.parametrize("n", [3, 16])
def test_coverage_of_resolved_or_not_is_never_below_95_percent(n):
    tables = [(wins, losses, n - wins - losses) for wins in range(n + 1) for losses in range(n + 1 - wins)]
    results = [mean_difference(outcomes(*table)) for table in tables]
    for win, loss in product(np.arange(0, 41) / 40, repeat=2):
        if win + loss < 1:
            covered = [result.ci_low <= win - loss <= result.ci_high for result in results]
            assert multinomial.pmf(tables, n, [win, loss, 1 - win - loss]) @ covered >= 0.95


def averaged(rng, n, gain):
    ease = rng.beta(0.5, 2, n) * (1 - gain)
    return (rng.binomial(4, ease + gain) - rng.binomial(4, ease)) / 4, gain


def rewards(rng, n, gain):
    """Mostly a little partial credit, and now and then the full reward."""
    a, b = (np.where(rng.random(n) < share, 1, rng.beta(1, 4, n) / 2) for share in (0.03, 0.03 + gain))
    return b - a, 0.9 * gain


def small_shift(rng, n, gain):
    return rng.normal(gain / 5, 0.03, n), gain / 5


def simulate(draw, n, gain, trials):
    rng = np.random.default_rng(0)
    results = [
        (mean_difference(differences), truth) for differences, truth in (draw(rng, n, gain) for _ in range(trials))
    ]
    coverage = np.mean([result.ci_low <= truth <= result.ci_high for result, truth in results])
    return coverage, np.mean([result.p_value < 0.05 for result, _ in results])


@pytest.mark.parametrize("trials", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("n", [8, 30, 100])
@pytest.mark.parametrize("draw", [averaged, rewards, small_shift])
def test_simulated_coverage_and_size(draw, n, trials):
    noise = 3 * (0.05 * 0.95 / trials) ** 0.5  # three standard errors, as there are eighteen figures
    size, coverage = simulate(draw, n, 0.0, trials)[1], simulate(draw, n, 0.15, trials)[0]
    print(f"{draw.__name__}, {n} tasks: false alarms {size:.1%}, coverage {coverage:.1%}")
    assert size <= 0.05 + noise
    assert coverage >= 0.95 - noise


def test_a_hundred_rewards_give_an_interval_near_students():
    differences = np.random.default_rng(0).normal(0.08, 0.25, 100)
    result = mean_difference(differences)
    assert result.ci_low > 0
    assert result.ci_high - result.ci_low < 1.35 * 2 * 1.98 * differences.std(ddof=1) / 10


def test_small_steady_gains_are_found():
    assert mean_difference(np.random.default_rng(0).normal(0.02, 0.02, 100)).ci_low > 0.01
