"""Signing in."""


def same_email(first, second):
    """Addresses are compared without regard to case."""
    return first.lower() == second.lower()


def may_edit(role, is_owner, locked):
    """Admins always may. Owners may unless the page is locked."""
    if role == "admin":
        return True
    if locked:
        return False
    return is_owner


class Lockout:
    def __init__(self):
        self.failures = 0

    def attempt(self, correct):
        """Whether the user gets in. Three failures in a row lock them out."""
        if self.failures >= 3:
            return False
        if correct:
            self.failures = 0
        else:
            self.failures += 1
        return correct
