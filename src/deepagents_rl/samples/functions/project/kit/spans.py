"""Spans of numbers, from `start` up to but not including `end`."""


def contains(start, end, point):
    """Whether the point lies in the span."""
    return start <= point < end


def clamp(value, low, high):
    """The nearest number to `value` from `low` to `high`."""
    if value < low:
        return low
    if value > high:
        return high
    return value


def merge(spans):
    """Sorted spans, with those that touch or overlap joined."""
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
