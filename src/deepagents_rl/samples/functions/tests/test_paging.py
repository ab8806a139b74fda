from kit.paging import batches, page_count, page_links


def test_page_count():
    assert [page_count(total, 10) for total in (0, 1, 10, 11, 20)] == [0, 1, 1, 2, 2]
    assert page_count(7, 3) == 3


def test_page_links():
    assert page_links(1, 1) == []
    assert page_links(1, 4) == ["next"]
    assert page_links(3, 4) == ["prev", "next"]
    assert page_links(4, 4) == ["prev"]


def test_batches():
    assert batches([], 3) == []
    assert batches("abcd", 3) == [["a", "b", "c"], ["d"]]
    assert batches("abcd", 2) == [["a", "b"], ["c", "d"]]
