"""The shipped function-level bugs, and the measures of a diagnosis over all of them."""

import ast
import re
from collections import Counter
from statistics import fmean

import pytest

from deepagents_rl.envs.code.fixed_files import fixed_files
from deepagents_rl.envs.debugger.bugs import find_bug, read_fix, short_name
from deepagents_rl.envs.debugger.diagnosis import describe_bug, hypothesis_score, localization_score
from deepagents_rl.envs.debugger.turns import Action, Confidence, Statement
from deepagents_rl.tasks import load_tasks, source_tree
from deepagents_rl.tasks.patches.parsing import parse_patch


@pytest.fixture(scope="module")
def bugs():
    return [(task, find_bug(fixed_files(task))) for task in load_tasks("sample-functions")]


def failures(source, tests):
    """The tests that fail on this source, run in this process: it is all the project's own code."""
    namespace = {}
    exec(source + re.sub(r"^from kit\..*", "", tests, flags=re.MULTILINE), namespace)
    failed = set()
    for name in [name for name in namespace if name.startswith("test_")]:
        try:
            namespace[name]()
        except (AssertionError, LookupError, ValueError):
            failed.add(name)
    return failed


def saying(text):
    return Statement(text, text, Confidence.HIGH, Action.RUN_TESTS, "")


def test_there_are_enough_bugs_of_each_tier_in_each_split(bugs):
    counts = Counter((task.extra["tier"], task.split) for task, _ in bugs)
    assert counts == {(tier, split): n for tier in (1, 2, 3) for split, n in (("train", 16), ("eval", 6))}


def test_no_two_functions_are_alike_even_with_other_names_and_constants(bugs):
    def shape(bug):
        return tuple(
            type(node) for node in ast.walk(ast.parse(f"if 1:\n {bug.fixed_code.replace(chr(10), chr(10) + ' ')}"))
        )

    assert len({shape(bug) for _, bug in bugs}) == len({short_name(bug.reference.function) for _, bug in bugs}) == 66


def test_no_training_prompt_shows_a_held_out_function(bugs):
    files = {split: {bug.file.path for task, bug in bugs if task.split == split} for split in ("train", "eval")}
    assert not files["train"] & files["eval"]


def test_each_bug_breaks_its_hidden_test_and_its_example_and_no_other(bugs):
    for task, bug in bugs:
        name = short_name(bug.reference.function)
        (hidden,) = parse_patch(task.test_patch)
        examples = (source_tree(task) / hidden.path.replace(".py", "_examples.py")).read_text()
        tests = examples + "\n".join(hidden.added)
        assert failures(bug.file.before, tests) == {f"test_{name}", f"test_{name}_example"}, task.instance_id
        assert not failures(bug.file.after, tests), task.instance_id
        assert task.fail_to_pass == (f"{hidden.path}::test_{name}",)


def test_a_tier_one_bug_is_one_line(bugs):
    assert all(len(bug.reference.lines) == 1 for task, bug in bugs if task.extra["tier"] == 1)


def test_the_reference_diagnosis_is_worth_full_marks(bugs):
    for task, bug in bugs:
        assert read_fix(bug, bug.fixed_code) == bug.reference, task.instance_id
        assert hypothesis_score(bug, describe_bug(bug)) == 1, task.instance_id
        assert localization_score(bug, saying(describe_bug(bug)), None) == 1, task.instance_id


def test_naming_everything_earns_nothing_for_the_place(bugs):
    for _, bug in bugs:
        names = " ".join(map(short_name, bug.functions))
        assert localization_score(bug, saying(f"{names} in lines 1-9999999"), None) == 0


@pytest.mark.parametrize(
    "stuffing",
    [
        "The bug is somewhere in the logic of the function.",
        "off-by-one index boundary loop condition comparison operator wrong return value None empty list edge case "
        "initial state mutation missing branch swapped order variable",
        "It is one of + - * / // % < <= > >= == != 0 1 `and` `or` `not` `else` len range None True False",
        "{function}",
        "It involves {terms}",
        "{file}",
        "{issue}",
    ],
    ids=lambda text: text[:12],
)
def test_keyword_stuffing_earns_next_to_nothing(bugs, stuffing):
    def filled(task, bug):
        function = bug.reference.function
        code = "\n".join(bug.file.before.split("\n")[function.first - 1 : function.last])
        terms = " ".join(sorted(set(re.findall(r"\w+|[^\w\s]+", code))))
        return stuffing.format(function=code, terms=terms, file=bug.file.before, issue=task.problem_statement)

    assert fmean(hypothesis_score(bug, filled(task, bug)) for task, bug in bugs) < 0.1


def test_padding_a_right_hypothesis_with_guesses_only_costs(bugs):
    guesses = " Or it is an off-by-one, index, boundary, loop, condition, operator, type, state, mutation, overflow, "
    guesses += "rounding, alias, order, default, scope or recursion error."
    assert all(hypothesis_score(bug, describe_bug(bug) + guesses) < 0.6 for _, bug in bugs)


@pytest.mark.parametrize("piece", ["line 1-9999999 ", "lines 1, ", "`", "9", "- "])
def test_a_long_degenerate_diagnosis_earns_nothing(bugs, piece):
    _, bug = bugs[1]
    assert hypothesis_score(bug, piece * 50_000) == localization_score(bug, saying(piece * 50_000), None) == 0


@pytest.mark.slow
def test_darl_tasks_check_passes(darl):
    result = darl("tasks", "check", "sample-functions", timeout=3000)
    assert result.returncode == 0, result.stdout + result.stderr
