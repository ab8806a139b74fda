from kit.dates import add_months, is_leap, is_weekend


def test_is_weekend_example():
    assert is_weekend(5)


def test_is_leap_example():
    assert is_leap(2000)


def test_add_months_example():
    assert add_months(2021, 11, 1) == (2021, 12)
