from kit.codes import from_binary, rotate, run_lengths


def test_from_binary():
    assert [from_binary(digits) for digits in ("0", "10", "11111")] == [0, 2, 31]


def test_rotate():
    assert [rotate(char, 3) for char in "ayAY!"] == ["d", "b", "D", "B", "!"]


def test_run_lengths():
    assert run_lengths("") == []
    assert run_lengths("xxyyyx") == [["x", 2], ["y", 3], ["x", 1]]
