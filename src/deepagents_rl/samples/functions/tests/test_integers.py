from kit.integers import collatz_step, factorial, fibonacci


def test_factorial():
    assert [factorial(n) for n in (0, 1, 2, 5)] == [1, 1, 2, 120]


def test_collatz_step():
    assert [collatz_step(n) for n in (2, 3, 8, 10)] == [1, 10, 4, 5]


def test_fibonacci():
    assert [fibonacci(n) for n in (0, 1, 2, 3, 10)] == [0, 1, 1, 2, 55]
