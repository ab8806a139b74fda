from kit.clock import is_morning, is_weekend, minutes, next_hour


def test_minutes():
    assert minutes(3) == 180
    assert minutes(0.5) == 30


def test_is_morning():
    assert is_morning(9)
    assert is_morning(11)
    assert not is_morning(12)
    assert not is_morning(20)


def test_next_hour():
    assert next_hour(5) == 6
    assert next_hour(23) == 0


def test_is_weekend():
    assert is_weekend("sun")
    assert is_weekend("sat")
    assert not is_weekend("mon")
