"""Splitting a list of results into pages."""


def page_count(total, size):
    """The pages needed for `total` items."""
    return (total + size - 1) // size


def page_links(current, last):
    """The buttons to show under a page."""
    links = []
    if current > 1:
        links.append("prev")
    if current < last:
        links.append("next")
    return links


def batches(items, size):
    """Lists of `size` items in order. The last may be shorter."""
    result, batch = [], []
    for item in items:
        batch.append(item)
        if len(batch) == size:
            result.append(batch)
            batch = []
    if batch:
        result.append(batch)
    return result
