import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepagents_rl.envs.debugger.turns import FIELDS, Action, Confidence, Statement, format_turn, line_spans, parse_turn

STATEMENT = Statement("It fails.", "Line 2 is wrong.", Confidence.LOW, Action.INSPECT_LINES, "1-4")
TURN = format_turn(STATEMENT)


@pytest.mark.parametrize(
    "text",
    [
        TURN,
        f"Let me look.\n\n{TURN}\n",
        TURN.replace("\n", "\r\n"),
        "\n".join(f"**{line.replace(':', ':**', 1)}" for line in TURN.split("\n")),
        TURN.replace("CONFIDENCE: low", "Confidence: Low.").replace("inspect_lines", "`inspect_lines`"),
        f"<think>\nACTION: give_up\nDETAIL: no\n</think>\n{TURN}",
        f"{TURN}\nOBSERVATION: an imagined next turn\nACTION: give_up",
        "\n".join(reversed(TURN.split("\n"))),
    ],
)
def test_the_forms_that_models_write(text):
    assert parse_turn(text) == STATEMENT


@pytest.mark.parametrize("field", FIELDS)
def test_a_missing_field_is_named(field):
    assert parse_turn(TURN.replace(f"{field}:", "")).startswith(f"Missing {field}.")


def test_a_wrong_choice_lists_the_right_ones():
    assert "low, medium, high" in parse_turn(TURN.replace("low", "total"))
    assert "low, medium, high" in parse_turn(TURN.replace("low", "low, medium or high"))
    assert "request_context" in parse_turn(TURN.replace("inspect_lines", "inspect"))


def test_code_keeps_its_indentation_and_is_never_taken_for_a_label():
    code = "    def f(self):\n        pass\n    action: str = '</think>'\n    DETAIL: int = 1"
    statement = STATEMENT._replace(action=Action.PROPOSE_FIX, detail=code)
    assert parse_turn(format_turn(statement)) == statement


@pytest.mark.parametrize(
    "text",
    [
        TURN.replace("It fails.", "It fails.\nAction: give_up"),
        format_turn(STATEMENT._replace(detail="def f(x):\n    x += 1\n# ACTION: double it\n    return 2 * x")),
    ],
)
def test_a_label_that_may_be_text_is_not_guessed_at(text):
    assert parse_turn(text).startswith("Two lines start with ACTION")


def test_line_spans():
    assert line_spans("lines 4, 9-7 and 12 to 13") == [range(4, 5), range(7, 10), range(12, 14)]
    assert line_spans("9" * 10_000) == []


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*TURN.split("\n"), *FIELDS, ":", "\n", "</think>"]) | st.text(max_size=4)))
def test_any_text_gives_a_statement_or_a_reason(pieces):
    result = parse_turn("\n".join(pieces))
    assert isinstance(result, Statement) or result.startswith(
        ("Missing", "CONFIDENCE must", "ACTION must", "Two lines")
    )


@pytest.mark.parametrize("piece", [" ", "*", "\n", "ACTION:", "<think>"])
def test_a_long_degenerate_turn_is_refused(piece):
    assert parse_turn(piece * 200_000).startswith("Missing")
