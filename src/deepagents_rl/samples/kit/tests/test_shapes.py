from kit.shapes import area, is_square, perimeter, radius


def test_area():
    assert area(3, 4) == 12
    assert area(5, 1) == 5


def test_perimeter():
    assert perimeter(5) == 20
    assert perimeter(1) == 4


def test_radius():
    assert radius(10) == 5
    assert radius(3) == 1.5


def test_is_square():
    assert is_square(2, 2)
    assert not is_square(2, 3)
    assert not is_square(5, 1)
