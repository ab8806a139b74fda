import json
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.envs.code.changes import FileChange
from deepagents_rl.envs.code.similarity import change_similarity
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.parsing import parse_patch

SOURCE = "def mean(xs):\n    if not xs:\n        return 0\n    total = sum(xs)\n    return total / (len(xs) + 1)\n"
BUG = "(len(xs) + 1)"


def patch(old, new, path="a.py", source=SOURCE):
    assert old in source
    return [FileChange(path, source, source.replace(old, new))]


def hunks(diff):
    """Each hunk as a little file of its own, for rows whose source is not at hand."""
    return [
        FileChange(file.path, *("\n".join(line[1:] for line in hunk.lines if line[0] != other) for other in "+-"))
        for file in parse_patch(diff)
        for hunk in file.hunks
    ]


FIX = patch(BUG, "len(xs)")


def test_nearer_edits_score_higher():
    tries = [
        FIX,
        patch(BUG, "(len(xs) - 1)"),
        patch(f"total / {BUG}", "total"),
        patch("return 0", "return None"),
        [],
    ]
    scores = [change_similarity(attempt, FIX) for attempt in tries]
    assert scores == sorted(set(scores), reverse=True) and (scores[0], scores[-1]) == (1, 0)


@pytest.mark.parametrize("junk", ["pass", "raise Unknown", "return None", f"return 0\n    return total / {BUG}", ""])
def test_removing_the_sound_code_with_the_bug_scores_nothing(junk):
    assert change_similarity(patch(f"return total / {BUG}", junk), FIX) == 0


def test_a_name_that_the_fix_only_moves_or_thins_out_is_sound_code():
    source = "def f(a, b):\n    return a - b - a\n"
    for fixed in ("b - a - a", "a - b"):
        fix = patch("a - b - a", fixed, source=source)
        assert change_similarity(patch("a - b - a", "None", source=source), fix) == 0


def test_comments_and_spacing_do_not_spoil_the_fix():
    assert change_similarity(patch(f" / {BUG}", "/len( xs )  # no +1\n\n    # done"), FIX) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BUG, f"{BUG}  # len(xs)"),
        ("    return total", "    # return total / len(xs)\n    return total"),
        ("    return total", '    """return total / len(xs)"""\n    return total'),
        (BUG, "( len(xs)+1 )  "),
        ("    return total", "        return total"),
    ],
)
def test_comments_and_layout_alone_score_nothing(old, new):
    assert change_similarity(patch(old, new), FIX) == 0


def test_comments_are_known_by_language():
    source = 'x = a // b; s = "# //";\n'
    for path, comment in (("a.py", " # c"), ("a.js", " // c"), ("a.c", " /* c */")):
        fix = patch("x = a", "x = c", path, source)
        assert change_similarity(patch(";\n", f";{comment}\n", path, source), fix) == 0
    in_a_string = patch('"# //"', '"# ok"', source=source)
    assert change_similarity(patch('"# //"', '"# no"', source=source), in_a_string) < 1


def test_files_are_compared_one_by_one():
    elsewhere = patch(BUG, "len(xs)", "b.py")
    assert change_similarity(elsewhere, FIX) == 0
    assert change_similarity(FIX + elsewhere, FIX) == change_similarity(FIX, FIX + elsewhere) == 0.5


@pytest.mark.parametrize("fix", [patch("    total", "        total"), patch("def", "# note\ndef")])
def test_a_fix_of_only_indentation_or_comments_still_matches_itself(fix):
    assert (change_similarity(fix, fix), change_similarity([], fix)) == (1, 0)


def test_the_sample_fixes_match_only_themselves():
    fixes = [hunks(task.patch) for task in load_tasks("sample")]
    assert all(change_similarity(fix, fix) == 1 for fix in fixes)
    assert all(change_similarity(one, other) < 1 for one, other in permutations(fixes, 2))


def test_real_fixes_match_only_themselves(shared_data):
    rows = (shared_data / "swebench-lite-dev.jsonl").read_text().splitlines()
    fixes = [hunks(json.loads(row)["patch"]) for row in rows]
    for fix, other in zip(fixes, [*fixes[1:], fixes[0]], strict=True):
        assert change_similarity(fix, fix) == 1 and change_similarity(other, fix) < 0.4


def test_a_small_fix_in_a_huge_file_and_a_huge_answer_are_bounded():
    before = "".join(f"row {n}\n" for n in range(25_000))
    fix = [FileChange("a.txt", before, before.replace("row 777\n", "row x\n"))]
    assert 0.5 < change_similarity([FileChange("a.txt", before, before.replace("row 777\n", "row y\n"))], fix) < 1
    assert change_similarity([FileChange("a.txt", before, "row x\n" * 25_000)], fix) < 0.01


@given(st.text("ab#'\"( \n", max_size=30), st.text("ab#'\"( \n", max_size=30), st.text(max_size=30))
def test_any_change_matches_itself_and_no_other_better(before, after, other):
    fix = [FileChange("a.py", before, after)]
    assert change_similarity(fix, fix) == (before != after)
    assert 0 <= change_similarity([FileChange("a.py", before, other)], fix) <= 1
