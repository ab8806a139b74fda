"""Hours and days."""


def minutes(hours):
    """The minutes in some hours."""
    return hours * 60


def is_morning(hour):
    """Whether an hour, from 0 to 23, is before noon."""
    return hour < 12


def next_hour(hour):
    """The hour after this one, from 0 to 23."""
    return (hour + 1) % 24


def is_weekend(day):
    """Whether a day is Saturday or Sunday."""
    return day == "sat" or day == "sun"
