"""A current account."""


def interest(balance, percent):
    """A year's simple interest."""
    return balance * percent / 100


def transfer_fee(amount, premium, abroad):
    """Premium customers pay nothing. Others pay 1, or 2% abroad."""
    if premium:
        return 0
    if abroad:
        return amount / 50
    return 1


class Account:
    def __init__(self, balance):
        self.balance = balance

    def withdraw(self, amount):
        """Take money out if there is enough, and say whether there was."""
        if amount > self.balance:
            return False
        self.balance -= amount
        return True
