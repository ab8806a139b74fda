from kit.filenames import extension, free_name, readable_size


def test_extension_example():
    assert extension("data.tar.gz") == "gz"


def test_readable_size_example():
    assert readable_size(3_000_000) == "3 MB"


def test_free_name_example():
    assert free_name("log", {"log", "log-2"}) == "log-3"
