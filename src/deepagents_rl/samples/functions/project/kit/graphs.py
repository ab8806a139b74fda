"""Graphs, as a map from each node to the nodes that it points to."""


def edge_count(graph):
    """The number of arrows."""
    return sum(len(targets) for targets in graph.values())


def link(graph, source, target):
    """Add an arrow, unless it is there already."""
    if source not in graph:
        graph[source] = [target]
    elif target not in graph[source]:
        graph[source].append(target)


def reachable(graph, start):
    """The nodes that can be reached from `start`, itself included."""
    seen, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        waiting.extend(graph.get(node, []))
    return seen
