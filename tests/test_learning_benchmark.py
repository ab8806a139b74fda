from pathlib import Path

import pytest

from deepagents_rl.train.grpo.groups import Sample
from deepagents_rl.train.grpo.trl_adapter import Grpo

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_the_results_page_shows_what_the_kept_outcomes_give():
    from learning_report import Outcomes, tables

    page = (ROOT / "docs/results.md").read_text()
    assert [table for table in tables(Outcomes(ROOT / "benchmarks/outcomes")) if table not in page] == []


def test_no_run_trained_on_a_held_out_function():
    from learning_report import Outcomes

    outcomes = [outcome for run in Outcomes(ROOT / "benchmarks/outcomes").runs.values() for outcome in run]
    train, held_out, test = ({o.function for o in outcomes if o.split == split} for split in ("train", "eval", "test"))
    assert train and test
    assert train.isdisjoint(held_out | test) and held_out.isdisjoint(test)


@pytest.mark.parametrize(
    ("a", "b", "p"),
    [
        ([0.1, 0.2, 0.3], [0.4, 0.5, 0.6], 2 / 20),
        ([0.4, 0.5, 0.6], [0.1, 0.2, 0.3], 2 / 20),
        ([0.1, 0.2, 0.4], [0.3, 0.5, 0.6], 4 / 20),
        ([0.08, 0.08], [0.08, 0.08], 1),
    ],
)
def test_runs_are_compared_over_every_way_to_deal_them(a, b, p):
    from learning_report import permutation_p

    assert permutation_p(a, b) == pytest.approx(p)


def test_the_control_moves_rewards_only_within_a_group(monkeypatch):
    from learning import shuffled_rewards

    monkeypatch.setattr(Grpo, "compute_gradients", lambda self, groups, *, step, stale: groups)
    groups = [[Sample(f"{g}/{n}", 10.0 * g + n) for n in range(8)] + [Sample(None, None)] for g in range(2)]
    with shuffled_rewards(seed=0):
        mixed = Grpo.compute_gradients(None, groups, step=1, stale=False)
    for before, after in zip(groups, mixed, strict=True):
        assert [sample.tokens for sample in after] == [sample.tokens for sample in before]
        assert after[-1] == Sample(None, None)
        assert sorted(s.reward for s in after[:-1]) == [s.reward for s in before[:-1]] != [s.reward for s in after[:-1]]


def test_a_function_that_repeats_another_is_left_out():
    from short_functions import distinct_problems, mbpp_row

    codes = [
        "def double(x):\r\n\ty = x*2\r\n\treturn y",
        "def twice(n):\n    m = n * 2\n    return m",
        "def Double(x):\n    return x + x",
        "def triple(x):\n    y = x * 3\n    return y",
    ]
    rows = [{"task_id": number, "code": code, "test_list": ["assert f(1) "]} for number, code in enumerate(codes)]
    seen = set()
    assert [problem.function for problem in distinct_problems(map(mbpp_row, rows), seen)] == ["double", "triple"]
    assert list(distinct_problems(map(mbpp_row, rows), seen)) == []


def test_a_humaneval_function_loses_its_docstring_and_keeps_the_asserts_that_stand_alone():
    from short_functions import Problem, distinct_problems, humaneval_row

    checks = [
        "assert candidate(2) == 4, 'even'",
        "assert True",
        "n = 3",
        "assert candidate(n)",
        "assert abs(candidate(0)) < 1",
    ]
    row = {
        "task_id": "HumanEval/7",
        "entry_point": "double",
        "prompt": 'def double(x):\n    """Gives x * 2."""\n',
        "canonical_solution": "    return x * 2\n",
        "test": "def check(candidate):\n" + "".join(f"    {line}\n" for line in checks),
    }
    asserts = ["assert double(2) == 4", "assert abs(double(0)) < 1"]
    expected = Problem("h7", "double", "def double(x):\n    return x * 2\n", asserts)
    assert list(distinct_problems([humaneval_row(row)], set())) == [expected]
