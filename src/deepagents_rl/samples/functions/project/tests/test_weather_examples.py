from kit.weather import precipitation, to_fahrenheit, warmest


def test_to_fahrenheit_example():
    assert to_fahrenheit(100) == 212


def test_precipitation_example():
    assert precipitation(0, -3) == "dry"


def test_warmest_example():
    assert warmest([-5, -2, -8]) == -2
