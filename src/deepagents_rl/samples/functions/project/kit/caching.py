"""Remembering results."""


def is_fresh(stored_at, now, lifetime):
    """Whether an entry is younger than its lifetime."""
    return now - stored_at < lifetime


def choose_timeout(given, default):
    """The given timeout, where 0 means no wait. None takes the default."""
    if given is None:
        return default
    if given < 0:
        raise ValueError("negative timeout")
    return given


class Recent:
    def __init__(self, size):
        self.size = size
        self.keys = []

    def touch(self, key):
        """Make `key` the newest, and forget the oldest if there are too many."""
        if key in self.keys:
            self.keys.remove(key)
        self.keys.append(key)
        if len(self.keys) > self.size:
            self.keys.pop(0)
