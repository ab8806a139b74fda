"""A music player."""


def next_track(index, count):
    """The track after `index`. The first follows the last."""
    return (index + 1) % count


def credit(artists):
    """Names as "A", "A and B" or "A, B and C"."""
    if not artists:
        return "Unknown"
    if len(artists) == 1:
        return artists[0]
    return ", ".join(artists[:-1]) + " and " + artists[-1]


def drop_short(lengths, minimum):
    """Remove, in place, the tracks that are shorter than `minimum`."""
    for length in list(lengths):
        if length < minimum:
            lengths.remove(length)
