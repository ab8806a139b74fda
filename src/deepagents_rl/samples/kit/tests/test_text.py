from kit.text import initial, is_blank, shout, trim


def test_shout():
    assert shout("Hi") == "HI"
    assert shout("a b") == "A B"


def test_initial():
    assert initial("Ada") == "A"
    assert initial("x") == "x"


def test_is_blank():
    assert is_blank("  ")
    assert is_blank("")
    assert not is_blank(" a ")


def test_trim():
    assert trim(" a ") == "a"
    assert trim("b c  ") == "b c"
