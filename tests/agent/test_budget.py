import re

from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.agent.budget import cut, cut_together, estimate_prompt, estimate_tokens, fit_prompt
from deepagents_rl.envs import Prompt
from deepagents_rl.records import Message

MARKER = re.compile(r"\n\[\.\.\. (\d+) characters cut \.\.\.\]\n")
counters = st.sampled_from([estimate_tokens, lambda text: len(text.split()), lambda text: len(text.encode()) // 2])
texts = st.builds(lambda word, times: word * times, st.text("ab é漢\n", min_size=1, max_size=6), st.integers(0, 3000))


def prompt(*passages, fixed="Fix it."):
    messages = [Message(role="system", content=fixed), *(Message(role="user", content=f"<{p}>") for p in passages)]
    return Prompt(messages=messages, cuttable=passages)


def fit(opening, budget):
    return fit_prompt(opening, budget, estimate_tokens, estimate_prompt)


@given(texts, st.integers(24, 500), counters)
def test_a_cut_text_fits_and_its_marker_counts_what_is_gone(text, budget, count):
    shorter = cut(text, budget, count)
    assert count(shorter) <= budget
    if shorter != text:
        head, gone, tail = MARKER.split(shorter)
        assert text.startswith(head) and text.endswith(tail) and len(head) + int(gone) + len(tail) == len(text)


def test_a_text_that_fits_is_whole_and_one_that_does_not_uses_its_budget():
    text = "start " + "x" * 1000 + " error"
    assert cut(text, estimate_tokens(text), estimate_tokens) == text
    shorter = cut(text, 100, estimate_tokens)
    assert shorter.startswith("start") and shorter.endswith("error") and estimate_tokens(shorter) > 90


def test_no_budget_leaves_the_marker_alone():
    assert MARKER.fullmatch(cut("x" * 100, 0, estimate_tokens))


@given(st.lists(texts, max_size=6), st.integers(150, 2000), counters)
def test_texts_cut_together_fit_together(parts, budget, count):
    shorter = cut_together(parts, budget, count)
    assert len(shorter) == len(parts) and sum(map(count, shorter)) <= budget


def test_short_texts_stay_whole_and_long_ones_share_the_rest():
    first, short, last = cut_together(["a" * 9000, "short", "b" * 5000], 400, estimate_tokens)
    assert short == "short" and 180 < estimate_tokens(first) < 220 and 180 < estimate_tokens(last) < 220


@given(st.integers(0, 20_000), st.integers(0, 20_000), st.integers(100, 3000))
def test_a_prompt_is_cut_to_fit_and_only_where_it_may_be(one, other, budget):
    opening = prompt("y" * one, "z" * other)
    fitted = fit(opening, budget)
    assert estimate_prompt(fitted) <= budget
    assert (fitted == opening) == (estimate_prompt(opening) <= budget)
    assert fitted.messages[0] == opening.messages[0]
    assert all(message.content[0] + message.content[-1] == "<>" for message in fitted.messages[1:])


def test_a_prompt_that_cannot_fit_keeps_a_little_of_each_passage():
    fitted = fit(prompt("issue " * 1000, fixed="rules " * 1000), 100)
    assert fitted.messages[0].content == "rules " * 1000
    assert fitted.messages[1].content.startswith("<issue") and MARKER.search(fitted.messages[1].content)
