from kit.logins import Lockout, may_edit, same_email


def test_same_email():
    assert same_email("BO@x.test", "bo@X.test")
    assert not same_email("bo@x.test", "al@x.test")


def test_may_edit():
    assert may_edit("admin", False, True)
    assert may_edit("user", True, False)
    assert not may_edit("user", True, True)
    assert not may_edit("user", False, False)


def test_attempt():
    lockout = Lockout()
    assert sum(lockout.attempt(correct) for correct in [False, False, True] * 3) == 3
    assert not any(lockout.attempt(correct) for correct in [False, False, False, True])
