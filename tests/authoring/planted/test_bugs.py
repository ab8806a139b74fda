import ast
from collections import Counter, defaultdict

import pytest

from deepagents_rl.authoring.planted.bugs import paired_bugs, single_bugs, split_of
from deepagents_rl.authoring.planted.mutations import KINDS
from deepagents_rl.authoring.planted.python_files import read_python
from deepagents_rl.tasks.patches.applying import apply_patch
from tests.tasks.factory import write_files

EXAMPLES = [
    ("flipped_comparison", "return a is not b", "return a is b"),
    ("wrong_boundary", "return a<b", "return a<=b"),
    ("wrong_operator", "a += b", "a -= b"),
    ("swapped_and_or", "return a or b", "return a and b"),
    ("negated_condition", "return (not\n        a)", "return (a)"),
    ("negated_condition", "return a if b else 0", "return a if not b else 0"),
    ("dropped_condition", "return a and b", "return b"),
    ("off_by_one", "return a[1]", "return a[0]"),
    ("flipped_constant", "return True", "return False"),
    ("wrong_function", "return a.startswith(b)", "return a.endswith(b)"),
    ("swapped_arguments", "return g(a, b, c=1)", "return g(b, a, c=1)"),
    ("dropped_argument", "return g(a, key=b)", "return g(a)"),
    ("dropped_call", "return a.strip()", "return a"),
    ("swapped_branches", "return a if g else b", "return b if g else a"),
    ("swapped_break_continue", "for x in a:\n        break", "for x in a:\n        continue"),
    ("dropped_branch", "if a:\n        return b\n    return a", "return a"),
    ("dropped_branch", "if a:\n        return b\n    else:\n        return a", "if a:\n        return b"),
    ("dropped_statement", "a.sort()\n    return a", "return a"),
]
CLASS = '''\
LIMIT = 1 + 1


class Shop:
    @cached(size=3)
    def cost(self, count: Literal[1] = 2):
        """Café prices."""
        def tax(x):
            return x * 2
        if count > 5:
            return (count
                    - 1)
        return tax(count) + 1

    def untested(self):
        return 1 + 1'''


def bugs_in(folder, source, lines=range(1, 100), seed=0):
    file = read_python(write_files(folder, {"a.py": source}), "a.py")
    return list(single_bugs([(file, dict.fromkeys(lines, (0,)))], seed))


@pytest.mark.parametrize(("kind", "right", "wrong"), EXAMPLES)
def test_each_kind(tmp_path, kind, right, wrong):
    bugs = bugs_in(tmp_path, f"def f(a, b):\n    {right}\n")
    assert f"def f(a, b):\n    {wrong}\n" in [bug.file.edited(bug.edits) for bug in bugs if bug.kinds == (kind,)]


def test_no_kind_lacks_an_example():
    assert {kind for kind, *_ in EXAMPLES} == set(KINDS)


@pytest.mark.parametrize("body", ["return a == a and a == a", "g(a, a)", "if a:\n        g()"])
def test_no_bug_repeats_another_or_the_right_code_or_leaves_a_mark(tmp_path, body):
    source = f"def f(a):\n    {body}\n"
    texts = [source, *(bug.file.edited(bug.edits) for bug in bugs_in(tmp_path, source))]
    assert len({ast.dump(ast.parse(text)) for text in texts}) == len(texts)
    assert not any("pass" in text for text in texts)


def test_only_the_tested_lines_of_function_bodies_change(tmp_path):
    bugs = bugs_in(tmp_path, CLASS, lines=[1, 5, 6, 8, 9, 10, 13])
    assert {bug.edits[0].start + 1 for bug in bugs} == {9, 10, 13}
    assert {bug.functions for bug in bugs} == {("Shop.cost",)}
    assert ("dropped_branch",) not in {bug.kinds for bug in bugs}


@pytest.mark.parametrize(
    "data",
    [
        CLASS.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n{CLASS}".replace("    ", "\t").encode("latin-1"),
    ],
    ids=["windows", "latin-1"],
)
def test_a_fix_gives_back_every_byte(tmp_path, data):
    singles = bugs_in(tmp_path, data)
    for bug in singles[:6] + list(paired_bugs(singles, 0))[:2]:
        plant, fix = bug.file.patches(bug.edits)
        apply_patch(tmp_path, plant)
        planted = (tmp_path / "a.py").read_bytes()
        assert ast.dump(ast.parse(planted)) != ast.dump(ast.parse(data))
        assert planted.count(b"\r") in (0, planted.count(b"\n"))
        apply_patch(tmp_path, fix)
        assert (tmp_path / "a.py").read_bytes() == data


def test_the_seed_sets_the_order_and_functions_take_turns(tmp_path):
    first, again, other = (bugs_in(tmp_path, CLASS, seed=seed) for seed in (1, 1, 2))
    assert [bug.key for bug in first] == [bug.key for bug in again] != [bug.key for bug in other]
    assert first[0].functions != first[1].functions


def test_no_function_is_in_two_splits(tmp_path):
    singles = bugs_in(tmp_path, "".join(f"def f{number}(a):\n    return a + 1\n\n" for number in range(20)))
    pairs = list(paired_bugs(singles, 0))
    splits = defaultdict(set)
    for bug in singles + pairs:
        for function in bug.functions:
            splits[function].add(bug.split)
    assert pairs
    assert all(len(found) == 1 for found in splits.values())
    shares = Counter(split_of("a.py", f"f{number}") for number in range(2000))
    assert [round(shares[split] / 200) for split in ("train", "eval", "test")] == [7, 1, 2]
