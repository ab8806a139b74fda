import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from deepagents_rl.envs.search_replace.blocks import (
    MAX_BLOCKS,
    EditBlock,
    Failure,
    apply_blocks,
    blocks_between,
    format_blocks,
    parse_answer,
)

THINK = "<think>It subtracts.</think>\n"
BLOCK = "### calc.py\n<<<<<<< SEARCH\n    return a - b\n=======\n    return a + b\n>>>>>>> REPLACE"
PARSED = EditBlock("calc.py", ("    return a - b",), ("    return a + b",))
MARKUP = ["<<<<<<< SEARCH", "=======", "========", ">>>>>>> REPLACE", "### a.py", "```", "<think>", "</think>"]
LINE = st.sampled_from([*MARKUP, "", " ", "\tx", "    x", "x", "x  ", "é\f"]) | st.text("ab =<>", max_size=9)


@pytest.mark.parametrize(
    "text",
    [
        THINK + BLOCK,
        f"{THINK}```python\n{BLOCK}\n```\nThat fixes it.",
        THINK + BLOCK.replace("calc.py\n", "`./calc.py`\n```\n") + "\n```",
        f"Sure.\n{THINK}<solution>\n{BLOCK}\n</solution>",
        (THINK + BLOCK).replace("\n", "\r\n"),
        THINK.strip() + BLOCK.replace("SEARCH", "SEARCH  "),
        f"<think>A draft:\n{BLOCK.replace('a + b', 'a * b')}\n</think>\n{BLOCK}",
    ],
)
def test_the_forms_that_models_write(text):
    assert parse_answer(text, require_think=True) == [PARSED]


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        (BLOCK, Failure.NO_THINK_TAGS),
        ("", Failure.NO_THINK_TAGS),
        (f"<think>never closed\n{BLOCK}", Failure.MALFORMED_THINK_TAGS),
        (f"never opened</think>\n{BLOCK}", Failure.MALFORMED_THINK_TAGS),
        (f"<think> </think>\n{BLOCK}", Failure.MALFORMED_THINK_TAGS),
        (THINK + THINK + BLOCK, Failure.MALFORMED_THINK_TAGS),
        (f"{BLOCK}\n{THINK}", Failure.MALFORMED_THINK_TAGS),
        (THINK + "Use a plus.", Failure.NO_PATCH_CONTENT),
        (f"<think>\n{BLOCK}\n</think>", Failure.NO_PATCH_CONTENT),
        (THINK + BLOCK.replace("=======\n", ""), Failure.PATCH_PARSING_FAILED),
        (THINK + BLOCK.replace("a - b\n", "a - b\n=======\nunder a title\n"), Failure.AMBIGUOUS_DIVIDER),
        (THINK + BLOCK.replace(">>>>>>>", "=======\n>>>>>>>"), Failure.AMBIGUOUS_DIVIDER),
        (THINK + BLOCK.removesuffix(">>>>>>> REPLACE"), Failure.PATCH_PARSING_FAILED),
        (THINK + BLOCK.removeprefix("### calc.py\n"), Failure.PATCH_PARSING_FAILED),
        (THINK + BLOCK.replace("<<<<<<<", "<<<<"), Failure.PATCH_PARSING_FAILED),
        (THINK + f"{BLOCK}\n" * (MAX_BLOCKS + 1), Failure.PATCH_PARSING_FAILED),
    ],
    ids=lambda value: value[:30],
)
def test_each_bad_format_gets_its_label(text, failure):
    assert parse_answer(text, require_think=True) is failure


@pytest.mark.parametrize("start", ["", THINK, "the template opened it</think>\n"])
def test_thinking_can_be_optional(start):
    assert parse_answer(start + BLOCK, require_think=False) == [PARSED]


def test_a_header_serves_the_blocks_after_it():
    assert parse_answer(f"{BLOCK}\n{BLOCK.partition('py')[2]}", require_think=False) == [PARSED, PARSED]


@pytest.mark.parametrize(
    "block",
    [
        EditBlock("a.py", ("x = 1",), ("x = 2",)),
        EditBlock("a.py", ("    x =",), ("    y =",)),
        EditBlock("a.py", (), ("x = 2",)),
        EditBlock("../a.py", ("    x = 1",), ("    x = 2",)),
    ],
)
def test_a_search_is_whole_lines_of_a_shown_file_with_their_indentation(block):
    assert apply_blocks({"a.py": "if y:\n    x = 1\n"}, [block]) is Failure.SEARCH_NOT_FOUND


def test_blocks_that_change_nothing_are_no_patch():
    assert apply_blocks({"a": "x\n"}, [EditBlock("a", ("x",), ("x",))]) is Failure.NO_PATCH_CONTENT


def test_of_several_matches_the_shown_one_is_taken_even_after_lines_have_moved():
    blocks = [EditBlock("a", ("top",), ("1", "2", "3", "4")), EditBlock("a", ("x",), ("y",))]
    shown = {"a": [range(1), range(3, 4)]}
    assert apply_blocks({"a": "top\nx\n-\nx\n"}, blocks, shown) == {"a": "1\n2\n3\n4\nx\n-\ny\n"}


@st.composite
def edited_file(draw):
    lines = draw(st.lists(LINE, max_size=25))
    edited = list(lines)
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, len(edited)))
        edited[start : start + draw(st.integers(0, 3))] = draw(st.lists(LINE, max_size=3))
    ending = draw(st.sampled_from(["\n", "\r\n"])) if len(lines) > 1 else "\n"
    before, after = ending.join(lines), ending.join(edited)
    return before, after


@settings(max_examples=400)
@given(st.dictionaries(st.sampled_from(["a.py", "docs/b c.rst", "é.txt"]), edited_file(), min_size=1), st.booleans())
@example({"a.py": ("a\r\nb", "b\r\nc")}, False)
def test_random_edits_survive_being_written_as_blocks(files, fenced):
    before, after = ({path: sides[side] for path, sides in files.items()} for side in (0, 1))
    text = format_blocks([block for path in files for block in blocks_between(path, before[path], after[path])])
    blocks = parse_answer(THINK + (f"```\n{text}\n```" if fenced else text), require_think=True)
    if before == after:
        assert blocks is Failure.NO_PATCH_CONTENT
    else:
        assert apply_blocks(before, blocks) == after


@settings(max_examples=400)
@given(edited_file(), st.sets(st.integers(0, 25), max_size=6))
def test_so_do_edits_that_are_written_for_a_reader_of_some_lines(sides, edges):
    (before, after), edges = sides, sorted(edge for edge in edges if edge <= sides[0].count("\n") + 1)
    shown = list(map(range, edges[::2], edges[1::2]))
    edited = apply_blocks({"a.py": before}, blocks_between("a.py", before, after, shown), {"a.py": shown})
    assert edited == (Failure.NO_PATCH_CONTENT if before == after else {"a.py": after})


def test_a_block_quotes_no_line_that_was_not_shown():
    before, after = "a\nx\nb\nx\nc", "a\nx\nb\ny\nc"
    assert blocks_between("f", before, after) == [EditBlock("f", ("b", "x"), ("b", "y"))]
    assert blocks_between("f", before, after, [range(3, 5)]) == [EditBlock("f", ("x",), ("y",))]
    assert blocks_between("f", before, "a\nx\nb\nnew\nx\nc", [range(3, 5)]) == [EditBlock("f", ("x",), ("new", "x"))]


@settings(max_examples=300)
@given(st.lists(LINE | st.text(max_size=5), max_size=20), st.booleans())
def test_any_text_gives_files_or_a_label(lines, require_think):
    result = parse_answer("\n".join(lines), require_think=require_think)
    if not isinstance(result, Failure):
        result = apply_blocks({"a.py": "x\n"}, result)
    assert isinstance(result, Failure) or result.keys() == {"a.py"}


@pytest.mark.parametrize("piece", ["<", " ", "<think>", "\n", "### ", "<<<<<<< SEARCH\n", "=======\n"])
def test_a_long_degenerate_answer_is_refused(piece):
    assert isinstance(parse_answer(THINK + piece * 200_000, require_think=True), Failure)
