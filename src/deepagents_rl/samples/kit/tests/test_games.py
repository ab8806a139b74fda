from kit.games import lose_life, ranking, total, wins


def test_lose_life():
    assert lose_life(3) == 2
    assert lose_life(1) == 0


def test_wins():
    assert wins(5, 2)
    assert not wins(1, 4)
    assert not wins(3, 3)


def test_ranking():
    assert ranking([1, 3, 2]) == [3, 2, 1]
    assert ranking([4, 9]) == [9, 4]


def test_total():
    assert total([5, 10]) == 15
    assert total([7]) == 7
    assert total([]) == 0
