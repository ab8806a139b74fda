import pytest
from kit.caching import Recent, choose_timeout, is_fresh


def test_is_fresh():
    assert [is_fresh(50, now, 10) for now in (50, 59, 60, 99)] == [True, True, False, False]


def test_choose_timeout():
    assert [choose_timeout(given, 9) for given in (None, 0, 0.0, 4)] == [9, 0, 0, 4]
    with pytest.raises(ValueError):
        choose_timeout(-1, 9)


def test_touch():
    recent = Recent(3)
    for key in "abcbdd":
        recent.touch(key)
    assert recent.keys == ["c", "b", "d"]
