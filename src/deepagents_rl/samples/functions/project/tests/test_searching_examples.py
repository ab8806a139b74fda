from kit.searching import all_positive, bisect_find, last_index


def test_last_index_example():
    assert last_index([7, 7], 7) == 1


def test_all_positive_example():
    assert not all_positive([3, -1])


def test_bisect_find_example():
    assert bisect_find([5], 5) == 0
