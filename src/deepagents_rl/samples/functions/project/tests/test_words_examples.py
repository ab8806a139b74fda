from kit.words import plural, tally, word_count


def test_word_count_example():
    assert word_count("a  b") == 2


def test_plural_example():
    assert plural("day") == "days"


def test_tally_example():
    tally(["a"])
    assert tally(["b"]) == {"b": 1}
