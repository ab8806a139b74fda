from kit.grid import board, move, steps_between


def test_steps_between():
    assert steps_between(1, 1, 4, 5) == steps_between(4, 5, 1, 1) == 7


def test_move():
    assert [move(3, 7, heading) for heading in "NSEW"] == [(3, 8), (3, 6), (4, 7), (2, 7)]


def test_board():
    assert board(3, 2, [(2, 1)]) == [[0, 0, 0], [0, 0, 1]]
    assert board(1, 2, []) == [[0], [0]]
