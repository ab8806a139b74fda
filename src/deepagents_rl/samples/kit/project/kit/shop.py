"""Prices and stock."""


def cost(price, count):
    """The price of several of one thing."""
    return price * count


def change(paid, price):
    """The money to hand back."""
    return paid - price


def in_stock(count):
    """Whether any are left."""
    return count > 0


def cheapest(prices):
    """The lowest price."""
    return min(prices)
