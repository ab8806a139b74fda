from kit.grid import board, move, steps_between


def test_steps_between_example():
    assert steps_between(0, 0, 0, 3) == 3


def test_move_example():
    assert move(0, 0, "S") == (0, -1)


def test_board_example():
    assert board(2, 2, [(0, 0)]) == [[1, 0], [0, 0]]
