"""Working with lists."""


def last(items):
    """The last item."""
    return items[-1]


def mean(items):
    """The average of some numbers."""
    return sum(items) / len(items)


def take(items, n):
    """The first n items."""
    return items[:n]


def has(items, x):
    """Whether x is one of the items."""
    return x in items
