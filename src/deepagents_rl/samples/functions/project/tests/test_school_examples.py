from kit.school import longest_streak, mean_mark, result


def test_mean_mark_example():
    assert mean_mark([70, 71]) == 70.5


def test_result_example():
    assert result(20, 80) == "fail"


def test_longest_streak_example():
    assert longest_streak([True, False, True]) == 1
