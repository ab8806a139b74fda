from kit.codes import from_binary, rotate, run_lengths


def test_from_binary_example():
    assert from_binary("101") == 5


def test_rotate_example():
    assert rotate("B", 1) == "C"


def test_run_lengths_example():
    assert run_lengths("a") == [["a", 1]]
