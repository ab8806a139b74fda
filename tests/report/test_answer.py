import pytest

from deepagents_rl.report.answer import find_answer, rank
from deepagents_rl.report.charts import time_split
from deepagents_rl.report.page import render
from deepagents_rl.runs.run import load_run
from deepagents_rl.runs.scores.stats import compare
from tests.report.runs import episode, evaluated, group, held_out, step_event, write_run

WARM_START = step_event(1, metrics={"sft/demonstrations": 50}, seconds={"total": 90})
TEST_GAIN = held_out(0, 2, split="test") + held_out(5, 12, split="test")


def others(folder):
    """The points gained in each further comparison."""
    run = load_run(folder)
    found = find_answer(run).others
    return {where: c.comparison and round(100 * c.comparison.difference) for where, c in found}


def answer(folder, episodes, events=()):
    run = load_run(write_run(folder, episodes, events))
    found = find_answer(run)
    return found.tone, found.headline, " ".join(found.notes)


@pytest.mark.parametrize(
    ("before", "after", "tone", "words"),
    [(2, 12, "better", "+50.0 points"), (12, 2, "worse", "-50.0 points"), (0, 3, "unclear", "No clear difference")],
)
def test_the_headline_follows_the_interval(before, after, tone, words, tmp_path):
    found, headline, notes = answer(tmp_path, held_out(0, before) + held_out(5, after))
    assert found == tone and words in headline
    assert "eval split" in notes and "which this run does not have" in notes
    assert ("With 20 tasks, a gain under" in notes) == (tone == "unclear")


def test_the_claim_rests_on_test_even_when_eval_looks_better(tmp_path):
    episodes = held_out(0, 4, split="test") + held_out(0, 0) + held_out(5, 4, split="test") + held_out(5, 20)
    tone, _, notes = answer(tmp_path, episodes)
    assert tone == "unclear" and "test split" in notes


def test_until_test_has_run_twice_the_claim_rests_on_the_last_eval_not_the_best(tmp_path):
    tone, _, notes = answer(tmp_path, held_out(0, 4, split="test") + held_out(0, 0) + held_out(5, 20) + held_out(9, 1))
    assert tone == "unclear" and "Step 9 against step 0" in notes and "no score yet" in notes


def test_more_reward_alone_is_not_called_better(tmp_path):
    tone, headline, _ = answer(tmp_path, held_out(0, 0) + [e.replace(reward=0.3) for e in held_out(5, 0)])
    assert tone == "unclear" and headline.startswith("Higher reward")


def test_what_the_warm_start_taught_is_not_credited_to_grpo(tmp_path):
    tone, headline, notes = answer(tmp_path, held_out(0, 0) + held_out(1, 9) + held_out(8, 10), [WARM_START])
    assert tone == "better" and "+50.0" in headline and "includes the warm start" in notes
    assert others(tmp_path) == {"on the eval tasks from the warm start to step 8": 5}
    assert time_split(load_run(tmp_path)) == {"Warm start": 90}


@pytest.mark.parametrize(
    ("episodes", "where", "points"),
    [
        (TEST_GAIN + held_out(0, 15) + held_out(5, 3), "on the eval tasks from step 0 to step 5", -60),
        (TEST_GAIN + held_out(0, 9) + held_out(5, 9) + held_out(9, 0), "on the eval tasks from step 0 to step 9", -45),
        (TEST_GAIN + held_out(0, 2) + held_out(5, 15) + held_out(9, 3), "on the eval tasks from step 5 to step 9", -60),
        (held_out(0, 0) + held_out(1, 19) + held_out(5, 10), "on the eval tasks from the warm start to step 5", -45),
        (
            TEST_GAIN + held_out(0, 0) + held_out(1, 19) + held_out(5, 10),
            "on the eval tasks from the warm start to step 5",
            -45,
        ),
    ],
    ids=["other set", "later step", "gain since lost", "warm start", "warm start on the other set"],
)
def test_a_clear_loss_elsewhere_is_in_the_headline(episodes, where, points, tmp_path):
    tone, headline, _ = answer(tmp_path, episodes, [WARM_START])
    assert tone == "mixed" and headline.startswith("Mixed result: +50.0 points")
    assert headline.endswith(f"but a clear loss {where}")
    assert others(tmp_path)[where] == points


def test_a_loss_elsewhere_is_not_hidden_behind_no_clear_difference(tmp_path):
    level = held_out(0, 4, split="test") + held_out(5, 4, split="test")
    headline = answer(tmp_path, level + held_out(0, 15) + held_out(5, 3))[1]
    assert headline.startswith("No clear change in test tasks resolved, and a clear loss on the eval tasks")


def test_a_loss_of_reward_alone_is_called_that(tmp_path):
    episodes = TEST_GAIN + [e.replace(reward=0.3) for e in held_out(0, 0)] + held_out(5, 0)
    assert "but clearly lower reward on the eval tasks" in answer(tmp_path, episodes)[1]


def test_chance_dips_and_a_lucky_checkpoint_do_not_spoil_a_gain(tmp_path):
    assert answer(tmp_path, TEST_GAIN + held_out(0, 5) + held_out(3, 15) + held_out(5, 3))[0] == "better"
    assert others(tmp_path) == {"on the eval tasks from step 0 to step 5": -10}


def test_a_lone_score_says_what_it_covers_and_why_it_stands_alone(tmp_path):
    before, after = held_out(0, 2), held_out(5, 12)
    events = [evaluated(0, before, {"env.max_turns": 8}), evaluated(5, after, {"env.max_turns": 30})]
    run = load_run(write_run(tmp_path, before + held_out(0, 1, split="test") + after[:15], events))
    found = find_answer(run)
    assert (found.tone, found.headline) == ("none", "Resolved 80.0% of 15 held-out tasks")
    assert "on 15 of 20 tasks (unfinished" in found.caveats[0] and "env.max_turns (8 -> 30)" in found.caveats[1]


def test_an_outage_in_the_last_evaluation_is_no_collapse(tmp_path):
    outage = [episode(f"eval-{i}", None, step=9, split="eval") for i in range(20)]
    tone, _, notes = answer(tmp_path, held_out(0, 2) + held_out(5, 12) + outage)
    assert tone == "better" and "step 9" in notes


def test_without_a_baseline_or_an_evaluation(tmp_path):
    _, headline, notes = answer(tmp_path, held_out(0, 2) + held_out(0, 6))
    assert headline == "Resolved 20.0% of 20 held-out tasks" and "pass@2 is 30.0%" in notes
    assert answer(tmp_path, group(1, [0, 1]))[1] == "No held-out result yet"


OUTAGE = [episode(f"eval-{i}", None, step=9, split="eval") for i in range(20)]
CASES = [
    (held_out(5, 3), held_out(5, 15), "b is better than a, by 60.0 points", "b resolves 75.0% and a 15.0%"),
    (held_out(5, 15), held_out(5, 3), "a is better than b, by 60.0 points", "p < 0.001"),
    (held_out(5, 3), held_out(5, 15) + OUTAGE, "b is better than a", "Of 20 eval tasks"),
    (held_out(5, 3), held_out(5, 5), "No clear difference between b and a on 20 eval tasks", "easily missed"),
    (held_out(5, 0), [e.replace(reward=0.3) for e in held_out(5, 0)], "b earns more reward than a, but", "0.0%"),
    (
        held_out(5, 3) + held_out(5, 15, split="test"),
        held_out(5, 15) + held_out(5, 3, split="test"),
        "Mixed result",
        "Of 20 test tasks",
    ),
    (held_out(5, 3), held_out(5, 15, env="localize"), "b and a cannot be compared", "localize"),
    (held_out(5, 3), held_out(5, 15, split="test"), "b and a cannot be compared", "task"),
    (held_out(5, 3), [], "b and a cannot be compared", "b has no held-out score yet"),
]


@pytest.mark.parametrize(("a", "b", "headline", "note"), CASES)
def test_an_overlay_says_which_run_is_better_or_why_it_cannot(a, b, headline, note, tmp_path):
    ranking = rank("a", load_run(write_run(tmp_path / "a", a)), "b", load_run(write_run(tmp_path / "b", b)))
    assert ranking.headline.startswith(headline) and note in ranking.note
    assert bool(ranking.contrasts) == ("cannot be compared" not in headline)


@pytest.mark.parametrize(
    ("blind", "tone", "ending"),
    [(1, "better", "resolved"), (11, "mixed", "not clearly better than a method that learns nothing")],
)
def test_a_gain_is_held_to_the_method_that_learns_nothing(blind, tone, ending, tmp_path):
    after = held_out(5, 12)
    against = {"bm25": compare(held_out(0, 1), after), "blind": compare(held_out(0, blind), after)}
    event = evaluated(5, after).replace(versus_trivial=against)
    found, headline, _ = answer(tmp_path, held_out(0, 2) + after, [evaluated(0, held_out(0, 2)), event])
    assert found == tone and headline.endswith(ending)
    first_screen = render([tmp_path]).partition('<section id="curves">')[0]
    assert all(f"Against {name}, which learns nothing" in first_screen for name in against)
