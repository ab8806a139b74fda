from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.envs.prompts.excerpts import choose_windows, excerpt, token_bound

LINES = [f"value_{number} = compute({number})" for number in range(2000)]


@given(st.lists(st.integers(0, 1999), min_size=1, max_size=4), st.integers(0, 3000), st.text(max_size=4))
def test_needed_lines_are_always_shown_and_the_rest_fits(needed, budget, seed):
    spans = {"a": [range(line, line + 1) for line in needed]}
    windows = choose_windows({"a": LINES}, spans, budget, seed)["a"]
    assert all(any(line in window for window in windows) for line in needed)
    least = choose_windows({"a": LINES}, spans, 0, seed)["a"]
    assert windows == least or token_bound(excerpt(LINES, windows)) <= budget


def test_the_needed_line_lies_anywhere_in_its_window():
    depths = []
    for seed in range(60):
        (window,) = choose_windows({"a": LINES}, {"a": [range(1000, 1001)]}, 2000, str(seed))["a"]
        depths.append((1000 - window.start) / len(window))
    assert {int(depth * 5) for depth in depths} == {0, 1, 2, 3, 4}


def test_a_short_file_is_whole_and_leaves_its_room_to_a_long_one():
    needed = {"short": [range(5, 6)], "long": [range(500, 501)]}
    windows = choose_windows({"short": LINES[:10], "long": LINES}, needed, 2000, "seed")
    assert windows["short"] == [range(10)]
    assert len(windows["long"][0]) > 100


def test_gaps_are_marked():
    assert excerpt(list("abcdef"), [range(2, 3)]) == "[... 2 lines not shown ...]\nc\n[... 3 lines not shown ...]"
