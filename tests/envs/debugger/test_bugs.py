import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepagents_rl.envs.code.fixed_files import FixedFile
from deepagents_rl.envs.debugger.bugs import Fix, find_bug, read_fix

SOURCE = """\
LIMIT = 3


class Square:
    def area(self):
        return self.side**2


class Box:
    @property
    def area(self):
        width = self.width
        return width + self.height
"""
FIXED = SOURCE.replace("width + self", "width * self")
METHOD = "def area(self):\n    width = self.width\n    return width * self.height"
BUG = find_bug((FixedFile("a.py", SOURCE, FIXED),))


def test_of_two_functions_neither_is_taken():
    assert "more than one function" in read_fix(BUG, f"{METHOD.replace('*', '-')}\nNo, rather:\n{METHOD}")


def test_the_bug_is_placed():
    assert (BUG.reference.function.name, BUG.reference.lines, BUG.reference.source) == ("Box.area", {13}, FIXED)


@pytest.mark.parametrize(
    "after",
    [
        SOURCE.replace("3", "4"),
        FIXED.replace("3", "4"),
        FIXED.replace("**2", "**3"),
        FIXED + "\n\ndef helper():\n    return 1\n",
        SOURCE + "# a comment\n",
        "def (",
    ],
)
def test_a_fix_that_is_not_in_one_function_is_no_bug_of_ours(after):
    assert find_bug((FixedFile("a.py", SOURCE, after),)) is None


@pytest.mark.parametrize(
    "detail",
    [
        METHOD,
        textwrap.indent(METHOD, "    "),
        f"@property\n{METHOD}",
        f"Here it is:\n```python\n{METHOD}\n```\nThat multiplies.",
        f"{METHOD}\n\nprint(area(1))",
        "\n".join(f"{number}|    {line}" for number, line in enumerate(METHOD.split("\n"), 11)),
    ],
)
def test_a_function_replaces_the_namesake_that_it_resembles(detail):
    assert read_fix(BUG, detail).source == FIXED


def test_line_ends_are_kept():
    before, after = (text.replace("\n", "\r\n") for text in (SOURCE, FIXED))
    assert read_fix(find_bug((FixedFile("a.py", before, after),)), METHOD).source == after


@pytest.mark.parametrize(
    ("detail", "reason"),
    [
        ("use a star", "complete fixed function"),
        (METHOD + "\n    x = 1" * 2000, "at most"),
        (METHOD.replace("area", "volume"), "no function named volume"),
        (METHOD + " *", "not valid Python"),
        (METHOD + "(" * 5000, "not valid Python"),
        (METHOD.replace("*", "+") + "  # fixed", "unchanged"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_useless_proposal_is_explained(detail, reason):
    assert reason in read_fix(BUG, detail)


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*METHOD.split("\n"), "@x", '"""', ")", "", "\0", "\r"]) | st.text(max_size=4)))
def test_any_detail_gives_a_reason_or_leaves_the_rest_of_the_file_alone(lines):
    fix = read_fix(BUG, "\n".join(lines))
    assert fix.source.startswith("LIMIT = 3\n") if isinstance(fix, Fix) else fix.endswith(".")
