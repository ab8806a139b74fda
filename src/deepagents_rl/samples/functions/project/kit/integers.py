"""Whole numbers."""


def factorial(n):
    """1 * 2 * ... * n."""
    product = 1
    for factor in range(2, n + 1):
        product *= factor
    return product


def collatz_step(n):
    """Half of an even number, or one more than three times an odd one."""
    if n % 2 == 0:
        n = n // 2
    else:
        n = 3 * n + 1
    return n


def fibonacci(n):
    """Term `n` of 0, 1, 1, 2, 3, 5 and so on, counting from 0."""
    current, following = 0, 1
    for _ in range(n):
        current, following = following, current + following
    return current
