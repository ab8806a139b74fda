from kit.playlists import credit, drop_short, next_track


def test_next_track():
    assert [next_track(index, 4) for index in range(4)] == [1, 2, 3, 0]


def test_credit():
    assert [credit(list(names)) for names in ("", "X", "XY", "XYZ")] == ["Unknown", "X", "X and Y", "X, Y and Z"]


def test_drop_short():
    lengths = [1, 2, 3, 60, 4, 4]
    drop_short(lengths, 60)
    assert lengths == [60]
