from kit.graphs import edge_count, link, reachable


def test_edge_count():
    assert edge_count({}) == 0
    assert edge_count({"hub": ["x"], "x": []}) == 1


def test_link():
    graph = {}
    for target in "xyx":
        link(graph, "hub", target)
    assert graph == {"hub": ["x", "y"]}


def test_reachable():
    assert reachable({}, 1) == {1}
    assert reachable({1: [2, 3], 3: [4, 3], 4: [1], 5: [1]}, 1) == {1, 2, 3, 4}
