from kit.stats import median, moving_sums, spread


def test_spread_example():
    assert spread([4, 1, 9]) == 8


def test_median_example():
    assert median([1, 2, 3]) == median([1, 3]) == 2


def test_moving_sums_example():
    assert moving_sums([1, 1, 1], 2) == [2, 2]
