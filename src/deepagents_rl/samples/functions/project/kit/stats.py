"""Summaries of lists of numbers."""


def spread(values):
    """The distance from the smallest value to the largest."""
    return max(values) - min(values)


def median(values):
    """The middle value, or the mean of the two middle values."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2


def moving_sums(values, width):
    """The sum of each run of `width` neighbours."""
    sums, total = [], 0
    for index, value in enumerate(values):
        total += value
        if index >= width:
            total -= values[index - width]
        if index >= width - 1:
            sums.append(total)
    return sums
