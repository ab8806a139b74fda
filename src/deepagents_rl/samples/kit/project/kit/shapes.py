"""Sizes of shapes."""


def area(width, height):
    """The area of a rectangle."""
    return width * height


def perimeter(side):
    """The length round a square."""
    return 4 * side


def radius(diameter):
    """The radius of a circle."""
    return diameter / 2


def is_square(width, height):
    """Whether a rectangle has equal sides."""
    return width == height
