from kit.school import longest_streak, mean_mark, result


def test_mean_mark():
    assert mean_mark([1, 2, 2, 2]) == 1.75
    assert mean_mark([60]) == 60


def test_result():
    assert [result(39, 100), result(100, 39), result(10, 10)] == ["fail"] * 3
    assert [result(40, 40), result(70, 70)] == ["pass", "merit"]


def test_longest_streak():
    assert longest_streak([]) == 0
    assert longest_streak([1, 1, 1, 0, 1, 1]) == 3
    assert longest_streak([1, 0, 0, 1, 1]) == 2
