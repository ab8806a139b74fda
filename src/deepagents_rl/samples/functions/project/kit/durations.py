"""Times of day and lengths of time."""


def stopwatch(seconds):
    """Minutes and seconds, such as 2:05."""
    return f"{seconds // 60}:{seconds % 60:02d}"


def twelve_hour(hour):
    """An hour from 0 to 23 as 12am, 1am and so on to 11pm."""
    suffix = "am" if hour < 12 else "pm"
    if hour > 12:
        hour -= 12
    elif hour == 0:
        hour = 12
    return f"{hour}{suffix}"


def shift_hours(start, end):
    """The length of a shift of under a day, from two hours of the clock."""
    if end < start:
        end += 24
    return end - start
