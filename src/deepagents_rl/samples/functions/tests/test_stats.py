from kit.stats import median, moving_sums, spread


def test_spread():
    assert spread([5]) == 0
    assert spread([3, 10, -2]) == 12


def test_median():
    assert median([9, 1, 5]) == 5
    assert median([8, 2]) == 5
    assert median([7, 1, 3, 100]) == 5


def test_moving_sums():
    assert moving_sums([4, 5], 1) == [4, 5]
    assert moving_sums([1, 0, 2, 5, 1], 3) == [3, 7, 8]
    assert moving_sums([1], 2) == []
