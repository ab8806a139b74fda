from kit.bank import Account, interest, transfer_fee


def test_interest_example():
    assert interest(200, 5) == 10


def test_transfer_fee_example():
    assert transfer_fee(500, True, True) == 0


def test_withdraw_example():
    account = Account(20)
    account.withdraw(50)
    assert account.balance == 20
