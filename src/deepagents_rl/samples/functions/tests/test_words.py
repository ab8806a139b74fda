from kit.words import plural, tally, word_count


def test_word_count():
    assert [word_count(text) for text in ("", " one ", "a\tb\nc")] == [0, 1, 3]


def test_plural():
    assert [plural(noun) for noun in ("key", "boy", "city", "box", "cat")] == [
        "keys",
        "boys",
        "cities",
        "boxes",
        "cats",
    ]


def test_tally():
    assert tally(["x", "x"]) == {"x": 2}
    assert tally(["y"]) == {"y": 1}
    assert tally(["y"], {"y": 4}) == {"y": 5}
