from kit.users import can_edit, domain, full_name, is_adult


def test_is_adult():
    assert is_adult(18)
    assert is_adult(40)
    assert not is_adult(17)


def test_full_name():
    assert full_name("Jo", "Li") == "Jo Li"
    assert full_name("A", "B") == "A B"


def test_can_edit():
    assert not can_edit(True, False)
    assert not can_edit(False, True)
    assert can_edit(True, True)


def test_domain():
    assert domain("jo@a.test") == "a.test"
    assert domain("x@b.test") == "b.test"
