from kit.filenames import extension, free_name, readable_size


def test_extension():
    assert extension("notes.txt") == "txt"
    assert extension("a.b.c.json") == "json"


def test_readable_size():
    assert [readable_size(size) for size in (999, 1000, 999_999)] == ["999 B", "1 kB", "999 kB"]
    assert readable_size(1_000_000) == "1 MB"


def test_free_name():
    assert free_name("x", set()) == "x"
    assert free_name("x", {"x", "x-3"}) == "x-2"
    assert free_name("x", {"x", "x-2", "x-3", "x-4"}) == "x-5"
