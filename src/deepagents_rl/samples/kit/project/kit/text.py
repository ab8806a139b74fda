"""Working with strings."""


def shout(s):
    """The text in capitals."""
    return s.upper()


def initial(name):
    """The first letter of a name."""
    return name[0]


def is_blank(s):
    """Whether the text has nothing but spaces."""
    return s.strip() == ""


def trim(s):
    """The text without spaces at either end."""
    return s.strip()
