"""Rules for accounts."""


def is_adult(age):
    """Whether someone is 18 or older."""
    return age >= 18


def full_name(first, last):
    """The first name, then the last."""
    return first + " " + last


def can_edit(active, admin):
    """Only an active admin may edit."""
    return active and admin


def domain(email):
    """The part of an address after the @."""
    return email.split("@")[1]
