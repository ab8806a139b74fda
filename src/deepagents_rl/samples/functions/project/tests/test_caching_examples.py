from kit.caching import Recent, choose_timeout, is_fresh


def test_is_fresh_example():
    assert not is_fresh(0, 3600, 60)


def test_choose_timeout_example():
    assert choose_timeout(0, 30) == 0


def test_touch_example():
    recent = Recent(2)
    for key in "abac":
        recent.touch(key)
    assert recent.keys == ["a", "c"]
