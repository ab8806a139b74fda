from kit.durations import shift_hours, stopwatch, twelve_hour


def test_stopwatch():
    assert [stopwatch(seconds) for seconds in (0, 59, 609)] == ["0:00", "0:59", "10:09"]


def test_twelve_hour():
    assert [twelve_hour(hour) for hour in (0, 1, 11, 12, 13, 23)] == ["12am", "1am", "11am", "12pm", "1pm", "11pm"]


def test_shift_hours():
    assert [shift_hours(9, 17), shift_hours(23, 0), shift_hours(18, 3), shift_hours(5, 5)] == [8, 1, 9, 0]
