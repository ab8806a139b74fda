"""A football league."""


def top_scores(scores, count):
    """The highest scores, best first."""
    return sorted(scores, reverse=True)[:count]


def points(scored, conceded):
    """3 for a win, 1 for a draw and 0 for a loss."""
    if scored > conceded:
        return 3
    if scored == conceded:
        return 1
    return 0


def places(totals):
    """The place of each total, given best first. Equal totals share one."""
    result = []
    for index, total in enumerate(totals):
        if index > 0 and total == totals[index - 1]:
            result.append(result[-1])
        else:
            result.append(index + 1)
    return result
