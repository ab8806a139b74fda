from kit.playlists import credit, drop_short, next_track


def test_next_track_example():
    assert next_track(2, 3) == 0


def test_credit_example():
    assert credit(["Mo"]) == "Mo"


def test_drop_short_example():
    lengths = [5, 6, 200]
    drop_short(lengths, 30)
    assert lengths == [200]
