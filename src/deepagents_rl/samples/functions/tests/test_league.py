from kit.league import places, points, top_scores


def test_top_scores():
    assert top_scores([3, 8, 1, 8, 5], 3) == [8, 8, 5]
    assert top_scores([1], 4) == [1]


def test_points():
    assert [points(2, 1), points(0, 0), points(3, 3), points(0, 1)] == [3, 1, 1, 0]


def test_places():
    assert places([8, 6, 6, 6, 2]) == [1, 2, 2, 2, 5]
    assert places([4]) == [1]
    assert places([]) == []
