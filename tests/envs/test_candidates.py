import pytest

from deepagents_rl.envs.code.ranking import FileSearch
from deepagents_rl.envs.localize.candidates import find_candidates
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.patches.writing import make_patch
from tests.envs.playing import calc_task, environment, play_turns

FILES = {
    "shop/cart.py": b"class Cart:\n    def run(self):\n        return sum(self.prices)\n",
    "shop/taxes/__init__.py": b"def addSalesTax(x): ...\ndef round_up(x): ...\ndef run(): ...\n",
    **{f"shop/{name}.py": b"def run():\n    pass\n\n\ndef __init__():\n    pass\n" for name in "abcdef"},
}
CHOOSING = ("env.name=localize", "env.localize.candidates=2", "env.max_turns=1")


def listed(issue, count=1):
    return list(map(str, find_candidates(issue, FileSearch(issue, FILES, FILES.get), count)))


@pytest.mark.parametrize(
    ("issue", "line"),
    [
        ("Wrong\nThe prices are off", "[] shop/cart.py"),
        ("The prices are off", "[fits title] shop/cart.py"),
        ("A cart is empty", "[in title, fits title] shop/cart.py"),
        ("Wrong\r\nFile C:\\site\\shop\\cart.py, line 3", "[named] shop/cart.py"),
        ("Wrong\nimport shop.taxes", "[named] shop/taxes/__init__.py"),
        ("Wrong\nin workshop/cart.py", "[] shop/cart.py"),
        ("Wrong\nCart().run() and __init__", "[defines Cart] shop/cart.py"),
        ("round_up\naddSalesTax", "[fits title, defines round_up, defines addSalesTax] shop/taxes/__init__.py"),
    ],
)
def test_a_file_is_listed_after_its_clues(issue, line):
    assert listed(issue) == [line]


def test_only_the_best_match_for_the_title_fits_it():
    assert listed("prices\nSalesTax SalesTax", 2) == ["[] shop/taxes/__init__.py", "[fits title] shop/cart.py"]


def test_a_search_is_made_once_for_an_issue_and_a_source(tmp_path, monkeypatch):
    task = calc_task(tmp_path).replace(problem_statement="add is wrong")
    first = environment(*CHOOSING).candidates(task)
    with monkeypatch.context() as patch:
        patch.delattr(FileSearch, "best")
        assert environment(*CHOOSING).candidates(task) == first
    assert environment(*CHOOSING).candidates(task.replace(problem_statement="two is wrong")) != first
    planted = task.replace(setup_patch=make_patch("add.py", None, "add = add\n"))
    assert environment(*CHOOSING).candidates(planted)[0].path == "add.py" != first[0].path


def test_choosing_copies_no_repository(tmp_path, monkeypatch):
    monkeypatch.delattr(Sandbox, "workspace")
    task = calc_task(tmp_path).replace(problem_statement="add is wrong")
    answers = ("calc.py", "calc.py\npkg/one.py", "pkg/one.py", "I cannot tell")
    rewards = [play_turns(environment(*CHOOSING), task, [answer])[0].reward for answer in answers]
    assert rewards == pytest.approx([1, 2 / 3, 0, 0])
