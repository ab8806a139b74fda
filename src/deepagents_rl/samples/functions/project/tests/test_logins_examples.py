from kit.logins import Lockout, may_edit, same_email


def test_same_email_example():
    assert same_email("ann@x.test", "Ann@x.test")


def test_may_edit_example():
    assert not may_edit("user", False, False)


def test_attempt_example():
    lockout = Lockout()
    for correct in [False, True, False, True, False]:
        lockout.attempt(correct)
    assert lockout.attempt(True)
