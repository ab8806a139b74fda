from kit.stock import after_delivery, on_hand, reorder


def test_on_hand():
    assert [on_hand({"nut": 4}, product) for product in ("nut", "pin")] == [4, 0]


def test_reorder():
    assert [reorder(held, 5, False) for held in (0, 4, 5, 9)] == [5, 1, 0, 0]
    assert [reorder(held, 5, True) for held in (0, 9)] == [0, 0]


def test_after_delivery():
    stock = {"pin": 2}
    assert after_delivery(stock, {"pin": 3, "cog": 1}) == {"pin": 5, "cog": 1}
    assert stock == {"pin": 2}
