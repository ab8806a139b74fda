from kit.parcels import postage, vans_needed, volume


def test_volume_example():
    assert volume(2, 3, 4) == 24


def test_postage_example():
    assert postage(1, True) == 8


def test_vans_needed_example():
    assert vans_needed([6, 6], 10) == 2
