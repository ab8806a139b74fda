from deepagents_rl.envs.code.ranking import FileSearch

FILES = {
    "shop/cart.py": b"class Cart:\n    def total(self):\n        return sum(self.prices)\n",
    "shop/taxes.py": b"def addSalesTax(total):\n    return total * 1.2\n\n\ndef total(self):\n    return 0\n",
    "shop/long.py": b"def tax(self):\n" + b"    return self.filler\n" * 500,
    "shop/latin.py": b"# caf\xe9\n",
    "tests/test_taxes.py": b"sales tax sales tax addSalesTax",
    "docs/taxes.py": b"sales tax",
}


def ranked(issue, count=9, files=FILES):
    return FileSearch(issue, files, files.get).best(count)


def test_words_inside_names_match_and_tests_and_documents_are_left_out():
    assert ranked("the sales tax is wrong") == [
        "shop/taxes.py",
        "shop/long.py",
        "shop/cart.py",
        "shop/latin.py",
    ]


def test_a_repository_with_no_source_or_no_match_still_gives_an_answer():
    assert ranked("", files={"notes.txt": b""}) == ["notes.txt"]
    assert ranked("anything", files={}) == []
