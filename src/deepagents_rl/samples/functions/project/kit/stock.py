"""A warehouse. Stock maps each product to how many are held."""


def on_hand(stock, product):
    """How many are held: 0 for a product that we do not know."""
    return stock.get(product, 0)


def reorder(held, minimum, discontinued):
    """How many to buy to reach the minimum. Never negative."""
    if discontinued or held >= minimum:
        return 0
    return minimum - held


def after_delivery(stock, delivery):
    """The stock as it will be. `stock` itself stays as it is."""
    future = dict(stock)
    for product, count in delivery.items():
        future[product] = future.get(product, 0) + count
    return future
