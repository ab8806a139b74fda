from kit.parcels import postage, vans_needed, volume


def test_volume():
    assert volume(1, 5, 7) == 35
    assert volume(6, 2, 1) == 12


def test_postage():
    assert [postage(kilos, False) for kilos in (2, 3)] == [4, 9]
    assert [postage(kilos, True) for kilos in (2, 3)] == [8, 18]


def test_vans_needed():
    assert vans_needed([], 5) == 0
    assert vans_needed([2, 3], 5) == 1
    assert vans_needed([4, 2, 3, 5, 1], 5) == 4
