from kit.graphs import edge_count, link, reachable


def test_edge_count_example():
    assert edge_count({"a": ["b", "c", "d"]}) == 3


def test_link_example():
    graph = {}
    link(graph, "a", "b")
    assert graph == {"a": ["b"]}


def test_reachable_example():
    assert reachable({"a": ["b", "a"]}, "a") == {"a", "b"}
