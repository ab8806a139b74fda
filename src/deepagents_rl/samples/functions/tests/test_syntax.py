from kit.syntax import balanced, literal, setting


def test_setting():
    assert setting("a=1") == ("a", "1")
    assert setting("key=x==") == ("key", "x==")


def test_literal():
    assert literal("false") is False
    assert literal("true") is True
    assert [literal("12"), literal("yes")] == [12, "yes"]


def test_balanced():
    assert [balanced(text) for text in ("", "(a(b))()", "(", "())(()")] == [True, True, False, False]
