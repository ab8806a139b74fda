from kit.dates import add_months, is_leap, is_weekend


def test_is_weekend():
    assert [day for day in range(7) if is_weekend(day)] == [5, 6]


def test_is_leap():
    assert [year for year in (1600, 1900, 2023, 2024, 2100, 2400) if is_leap(year)] == [1600, 2024, 2400]


def test_add_months():
    assert add_months(2020, 12, 0) == (2020, 12)
    assert add_months(2020, 12, 1) == (2021, 1)
    assert add_months(2020, 1, -1) == (2019, 12)
    assert add_months(2020, 6, 30) == (2022, 12)
