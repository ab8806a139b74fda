from kit.stock import after_delivery, on_hand, reorder


def test_on_hand_example():
    assert on_hand({}, "bolt") == 0


def test_reorder_example():
    assert reorder(12, 10, False) == 0


def test_after_delivery_example():
    stock = {"nut": 1}
    after_delivery(stock, {"nut": 5})
    assert stock == {"nut": 1}
