"""Readings from a weather station."""


def to_fahrenheit(celsius):
    """A Celsius temperature in Fahrenheit."""
    return celsius * 9 / 5 + 32


def precipitation(millimetres, celsius):
    """What is falling. Nothing is "dry", however cold."""
    if millimetres == 0:
        return "dry"
    if celsius <= 0:
        return "snow"
    return "rain"


def warmest(readings):
    """The highest of one or more temperatures."""
    best = readings[0]
    for reading in readings:
        if reading > best:
            best = reading
    return best
