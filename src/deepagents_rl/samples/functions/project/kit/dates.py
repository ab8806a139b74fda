"""Calendar sums."""


def is_weekend(day):
    """Days run from 0 (Monday) to 6 (Sunday)."""
    return day >= 5


def is_leap(year):
    """Whether February has 29 days."""
    if year % 400 == 0:
        return True
    if year % 100 == 0:
        return False
    return year % 4 == 0


def add_months(year, month, count):
    """The year and month (1 to 12) that come `count` months later."""
    years, index = divmod(month - 1 + count, 12)
    return year + years, index + 1
