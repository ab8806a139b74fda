from kit.weather import precipitation, to_fahrenheit, warmest


def test_to_fahrenheit():
    assert [to_fahrenheit(celsius) for celsius in (-40, 0, 25)] == [-40, 32, 77]


def test_precipitation():
    assert [precipitation(0, celsius) for celsius in (-9, 0, 20)] == ["dry"] * 3
    assert [precipitation(2, celsius) for celsius in (-9, 0, 20)] == ["snow", "snow", "rain"]


def test_warmest():
    assert warmest([-7]) == -7
    assert warmest([-300, -200, -250]) == -200
    assert warmest([4, 9, 2]) == 9
