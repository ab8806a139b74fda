from kit.paging import batches, page_count, page_links


def test_page_count_example():
    assert page_count(10, 4) == 3


def test_page_links_example():
    assert page_links(2, 5) == ["prev", "next"]


def test_batches_example():
    assert batches([1, 2, 3], 2) == [[1, 2], [3]]
