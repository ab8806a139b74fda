"""Working with words."""


def word_count(text):
    """The words in a text, however they are spaced."""
    return len(text.split())


def plural(noun):
    """The plural of a regular English noun."""
    if noun.endswith(("s", "x", "ch", "sh")):
        return noun + "es"
    if noun.endswith("y") and noun[-2] not in "aeiou":
        return noun[:-1] + "ies"
    return noun + "s"


def tally(words, counts=None):
    """Count the words, on top of earlier counts if they are given."""
    if counts is None:
        counts = {}
    for word in words:
        counts[word] = counts.get(word, 0) + 1
    return counts
