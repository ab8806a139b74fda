from kit.shop import change, cheapest, cost, in_stock


def test_cost():
    assert cost(5, 3) == 15
    assert cost(4, 0) == 0
    assert cost(7, 1) == 7


def test_change():
    assert change(10, 7) == 3
    assert change(5, 5) == 0


def test_in_stock():
    assert not in_stock(0)
    assert in_stock(1)
    assert in_stock(12)


def test_cheapest():
    assert cheapest([4, 2, 9]) == 2
    assert cheapest([1, 8]) == 1
