from kit.integers import collatz_step, factorial, fibonacci


def test_factorial_example():
    assert factorial(4) == 24


def test_collatz_step_example():
    assert collatz_step(6) == 3


def test_fibonacci_example():
    assert fibonacci(4) == 3
