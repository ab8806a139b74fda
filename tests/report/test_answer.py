import pytest

from deepagents_rl.report.answer import find_answer, score_evaluations
from deepagents_rl.report.charts import time_split
from deepagents_rl.report.run import load_run
from tests.report.runs import episode, group, held_out, step_event, write_run


def answer(folder, episodes, events=()):
    run = load_run(write_run(folder, episodes, events))
    found = find_answer(run, score_evaluations(run))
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
    warm_start = step_event(1, metrics={"sft/demonstrations": 50}, seconds={"total": 90})
    _, headline, notes = answer(tmp_path, held_out(0, 0) + held_out(1, 9) + held_out(8, 10), [warm_start])
    assert "+50.0" in headline and "20 eval tasks resolved by +5.0 points" in notes
    assert time_split(load_run(tmp_path)) == {"Warm start": 90}


def test_an_outage_in_the_last_evaluation_is_no_collapse(tmp_path):
    outage = [episode(f"eval-{i}", None, step=9, split="eval") for i in range(20)]
    tone, _, notes = answer(tmp_path, held_out(0, 2) + held_out(5, 12) + outage)
    assert tone == "better" and "step 9" in notes


def test_without_a_baseline_or_an_evaluation(tmp_path):
    _, headline, notes = answer(tmp_path, held_out(0, 2) + held_out(0, 6))
    assert headline == "Resolved 20.0% of 20 held-out tasks" and "pass@2 is 30.0%" in notes
    assert answer(tmp_path, group(1, [0, 1]))[1] == "No held-out result yet"
