from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.envs.code.lines import replace_lines, rewrites, split_lines

LINES = st.lists(st.sampled_from(["a", "b", "", "  c"]), max_size=12)


@given(LINES, LINES)
def test_the_rewrites_turn_one_list_into_the_other(old, new):
    result = list(old)
    for gone, come in reversed(rewrites(old, new)):
        result[gone.start : gone.stop] = new[come.start : come.stop]
    assert result == new


def test_only_a_newline_ends_a_line():
    assert split_lines("a\fb\rc\u2028d\r\ne\n") == ["a\fb\rc\u2028d", "e", ""]


def test_new_lines_end_like_most_and_kept_lines_keep_their_ends():
    assert replace_lines("a\r\nb\nc\r\nd\r\n", range(1, 3), ["b", "new"]) == "a\r\nb\nnew\r\nd\r\n"


def test_a_missing_final_newline_stays_missing():
    assert replace_lines("a\nb", range(1, 2), ["b", "c"]) == "a\nb\nc"
