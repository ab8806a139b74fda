"""Keeping score."""


def lose_life(lives):
    """The lives left after losing one."""
    return lives - 1


def wins(mine, theirs):
    """Whether my score beats theirs."""
    return mine > theirs


def ranking(scores):
    """The scores from highest to lowest."""
    return sorted(scores, reverse=True)


def total(scores):
    """All the scores added up."""
    return sum(scores)
