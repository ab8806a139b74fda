from kit.bank import Account, interest, transfer_fee


def test_interest():
    assert interest(50, 10) == 5
    assert interest(1000, 0) == 0


def test_transfer_fee():
    assert [transfer_fee(200, True, abroad) for abroad in (False, True)] == [0, 0]
    assert [transfer_fee(200, False, abroad) for abroad in (False, True)] == [1, 4]


def test_withdraw():
    account = Account(30)
    assert [account.withdraw(amount) for amount in (31, 10, 25, 20)] == [False, True, False, True]
    assert account.balance == 0
