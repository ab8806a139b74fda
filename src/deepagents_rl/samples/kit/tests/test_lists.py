from kit.lists import has, last, mean, take


def test_last():
    assert last([1, 2, 3]) == 3
    assert last(["a", "b"]) == "b"


def test_mean():
    assert mean([2, 4]) == 3
    assert mean([1, 2]) == 1.5
    assert mean([5]) == 5


def test_take():
    assert take([1, 2, 3], 2) == [1, 2]
    assert take([4, 5], 0) == []
    assert take([6], 3) == [6]


def test_has():
    assert has([1, 2], 2)
    assert not has([1, 2], 3)
    assert not has([], 0)
