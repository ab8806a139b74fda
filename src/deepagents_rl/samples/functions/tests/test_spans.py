from kit.spans import clamp, contains, merge


def test_contains():
    assert [point for point in range(9) if contains(2, 5, point)] == [2, 3, 4]


def test_clamp():
    assert [clamp(value, 3, 6) for value in (0, 3, 4, 6, 9)] == [3, 3, 4, 6, 6]


def test_merge():
    assert merge([(5, 6), (1, 2)]) == [[1, 2], [5, 6]]
    assert merge([(0, 8), (1, 2), (7, 9), (9, 10)]) == [[0, 10]]
