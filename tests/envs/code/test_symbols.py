import pytest

from deepagents_rl.envs.code.symbols import MODULE, changed_functions, outline

SOURCE = """\
LIMIT = 3
class Box:
    @property
    def size(self):
        def inner():
            return 1
        return inner()
    class Lid:
        async def lift(self): ...
if LIMIT:
    def free(x=1):
        return x
"""


def test_lines_belong_to_their_outermost_function():
    assert outline(SOURCE).functions == (("Box.size", 3, 7), ("Box.Lid.lift", 9, 9), ("free", 11, 12))


@pytest.mark.parametrize("source", ["def f(:", "print 'x'", "\0", "(" * 500, "x = " + "1+" * 9000 + "1"], ids=range(5))
def test_a_source_that_does_not_parse_has_no_functions(source):
    assert outline(source) is None


def test_a_byte_order_mark_crlf_and_latin_1_bytes_are_borne():
    assert outline("\ufeff# coding: latin-1\r\ndef f():\r\n    return '\udce9\\d'\r\n").functions == (("f", 2, 3),)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("return 1", "return 2", {"Box.size"}),
        ("x=1", "x=2", {"free"}),
        ("LIMIT = 3", "LIMIT = 4", {MODULE}),
        ("return x", "'doc'; return (x)  # note", set()),
        ("return x", "return x +", None),
    ],
)
def test_changed_functions(old, new, changed):
    assert changed_functions(SOURCE, SOURCE.replace(old, new)) == changed
