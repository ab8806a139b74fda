from kit.searching import all_positive, bisect_find, last_index


def test_last_index():
    assert [last_index("abcab", letter) for letter in "abc"] == [3, 4, 2]


def test_all_positive():
    assert all_positive([]) is True
    assert all_positive([1, 2])
    assert not all_positive([1, 2, 0])
    assert not all_positive([-1, 2])


def test_bisect_find():
    assert [bisect_find([2, 4, 6, 8], wanted) for wanted in (2, 4, 6, 8, 5, 9)] == [0, 1, 2, 3, -1, -1]
    assert bisect_find([], 1) == -1
