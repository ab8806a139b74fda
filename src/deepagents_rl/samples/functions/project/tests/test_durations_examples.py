from kit.durations import shift_hours, stopwatch, twelve_hour


def test_stopwatch_example():
    assert stopwatch(65) == "1:05"


def test_twelve_hour_example():
    assert twelve_hour(0) == "12am"


def test_shift_hours_example():
    assert shift_hours(22, 6) == 8
