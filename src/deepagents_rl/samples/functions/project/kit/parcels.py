"""Sending parcels."""


def volume(length, width, height):
    """The space that a box takes."""
    return length * width * height


def postage(kilos, express):
    """4 up to 2 kg and 9 above that. Express doubles either."""
    if kilos <= 2:
        price = 4
    else:
        price = 9
    if express:
        price *= 2
    return price


def vans_needed(weights, limit):
    """Vans to carry the parcels, loaded in order up to `limit` each."""
    vans, room = 0, 0
    for weight in weights:
        if weight > room:
            vans += 1
            room = limit
        room -= weight
    return vans
