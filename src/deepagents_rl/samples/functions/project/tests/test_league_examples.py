from kit.league import places, points, top_scores


def test_top_scores_example():
    assert top_scores([4, 9, 7], 2) == [9, 7]


def test_points_example():
    assert points(1, 1) == 1


def test_places_example():
    assert places([5, 5, 5]) == [1, 1, 1]
