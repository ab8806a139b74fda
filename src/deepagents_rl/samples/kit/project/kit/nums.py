"""Small sums."""


def add(a, b):
    """The sum of two numbers."""
    return a + b


def is_even(n):
    """Whether a whole number is even."""
    return n % 2 == 0


def square(n):
    """A number times itself."""
    return n * n


def larger(a, b):
    """The larger of two numbers."""
    return max(a, b)
