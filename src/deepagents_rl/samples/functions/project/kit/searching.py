"""Finding things in lists."""


def last_index(items, wanted):
    """Where `wanted` occurs last."""
    return len(items) - 1 - items[::-1].index(wanted)


def all_positive(numbers):
    """Whether every number is above zero."""
    for number in numbers:
        if number <= 0:
            return False
    return True


def bisect_find(ordered, wanted):
    """The index of `wanted` in a sorted list, or -1."""
    low, high = 0, len(ordered) - 1
    while low <= high:
        middle = (low + high) // 2
        if ordered[middle] == wanted:
            return middle
        if ordered[middle] < wanted:
            low = middle + 1
        else:
            high = middle - 1
    return -1
