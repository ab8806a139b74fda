"""Marks and attendance."""


def mean_mark(marks):
    """The exact mean of one or more marks."""
    return sum(marks) / len(marks)


def result(exam, coursework):
    """Both parts must reach 40. A pass with a total of 140 is a merit."""
    if exam < 40 or coursework < 40:
        return "fail"
    if exam + coursework >= 140:
        return "merit"
    return "pass"


def longest_streak(present):
    """The most days in a row that a pupil was present."""
    best = streak = 0
    for day in present:
        if day:
            streak += 1
            best = max(best, streak)
        else:
            streak = 0
    return best
