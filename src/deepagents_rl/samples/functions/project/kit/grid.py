"""Points and cells on a grid."""


def steps_between(x1, y1, x2, y2):
    """Steps between two points, with no diagonal moves."""
    return abs(x1 - x2) + abs(y1 - y2)


def move(x, y, heading):
    """One step. North adds to y, and east adds to x."""
    if heading == "N":
        return x, y + 1
    if heading == "S":
        return x, y - 1
    if heading == "E":
        return x + 1, y
    return x - 1, y


def board(width, height, marks):
    """Rows of zeros, with a 1 at each (x, y) in `marks`."""
    rows = [[0] * width for _ in range(height)]
    for x, y in marks:
        rows[y][x] = 1
    return rows
