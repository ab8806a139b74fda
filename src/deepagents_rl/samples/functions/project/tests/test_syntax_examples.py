from kit.syntax import balanced, literal, setting


def test_setting_example():
    assert setting("query=a=b") == ("query", "a=b")


def test_literal_example():
    assert literal("false") is False


def test_balanced_example():
    assert not balanced(")(")
