from kit.nums import add, is_even, larger, square


def test_add():
    assert add(2, 3) == 5
    assert add(-4, 1) == -3
    assert add(7, 0) == 7


def test_is_even():
    assert is_even(4)
    assert is_even(0)
    assert not is_even(7)


def test_square():
    assert square(3) == 9
    assert square(-5) == 25
    assert square(1) == 1


def test_larger():
    assert larger(2, 9) == 9
    assert larger(5, -1) == 5
    assert larger(3, 3) == 3
