from kit.spans import clamp, contains, merge


def test_contains_example():
    assert not contains(0, 10, 10)


def test_clamp_example():
    assert (clamp(4, 0, 10), clamp(15, 0, 10)) == (4, 10)


def test_merge_example():
    assert merge([(1, 9), (2, 3)]) == [[1, 9]]
