"""Names of files."""


def extension(name):
    """What follows the last dot."""
    return name.split(".")[-1]


def readable_size(size):
    """A number of bytes in the largest unit that fits."""
    if size >= 1_000_000:
        return f"{size // 1_000_000} MB"
    if size >= 1000:
        return f"{size // 1000} kB"
    return f"{size} B"


def free_name(name, taken):
    """The name, or the first of name-2, name-3 and so on that is free."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
