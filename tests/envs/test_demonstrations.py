import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepagents_rl.envs.demonstrations import replacements
from deepagents_rl.errors import InputError
from deepagents_rl.records import Stop
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.writing import make_patch
from tests.envs.playing import Failing, calc_task, environment, play, sandbox
from tests.tasks.factory import BROKEN, FIXED, make_task

text = st.lists(st.sampled_from(["a\n", "a\n", "b\n", "\n", "  a\n", "a\r\n", "a"]), max_size=12).map("".join)


@settings(max_examples=300)
@given(text.filter(bool), text)
def test_replacements_are_unique_and_rebuild_the_file(before, after):
    for step in replacements(before, after):
        assert before.count(step.old) == 1
        before = before.replace(step.old, step.new)
    assert before == after


def test_a_demonstration_searches_reads_edits_tests_and_finishes(tmp_path):
    task = make_task(tmp_path, {"test_calc.py": "def test_nothing():\n    import calc\n"})
    env = environment()
    [episode] = play(env, [task], [env.demonstrate(task)], Failing())
    search, read, edit, test = (turn.calls[0] for turn in episode.turns[:-1])
    assert (search.arguments, read.name) == ({"pattern": "def add"}, "read_file")
    assert edit.arguments["old_string"] == "    return a - b"
    assert test.name == "execute" and "1 passed" in episode.turns[3].observation


def test_in_a_long_file_a_demonstration_learns_the_line_from_the_outline(tmp_path):
    padding = "class Calculator: ...\n" + "\n" * 200
    patch = make_patch("calc.py", padding + BROKEN, padding + FIXED)
    task = make_task(tmp_path, {"calc.py": padding + BROKEN}, patch=patch, problem_statement="Calculator is wrong.")
    env = environment()
    [episode] = play(env, [task], [env.demonstrate(task)], Failing())
    assert "\n202 def add\n" in episode.turns[1].observation and "203\t    return a - b" in episode.turns[2].observation
    assert episode.reward_parts["read_file"] == 0.05 and episode.reward_parts["read_function"] > 0


@pytest.mark.parametrize(
    ("statement", "max_turns", "expected"),
    [
        ("add in calc.py subtracts", 4, ["grep", "read_file", "edit_file", None]),
        ("add in calc.py subtracts", 3, ["read_file", "edit_file", None]),
        ("add in calc.py subtracts", 2, ["read_file", "edit_file"]),
        ("add subtracts", 3, ["grep", "read_file", "edit_file"]),
    ],
)
def test_with_few_turns_a_demonstration_keeps_what_the_fix_needs(tmp_path, statement, max_turns, expected):
    task = make_task(tmp_path, problem_statement=statement)
    env = environment(f"env.max_turns={max_turns}")
    script = env.demonstrate(task)
    [episode] = play(env, [task], [script], Failing())
    assert len(script.turns) == max_turns
    assert [turn.calls[0].name if turn.calls else None for turn in episode.turns] == expected


@pytest.mark.parametrize("name", ["agent", "shell"])
def test_a_fix_of_many_odd_files_is_rebuilt_within_the_turns(tmp_path, name):
    long = "".join(f"v{n} = {n}\n" for n in range(150))
    files = {
        "long.py": (long, long.replace("0\n", "1\n")),
        "dos é.py": (BROKEN.replace("\n", "\r\n"), FIXED.replace("\n", "\r\n")),
        "marked.py": ("\ufeffx = 1\n", "\ufeffx = 2\n"),
        "new/notes.md": (None, "```\n'$HOME'\nEOF\n```\n"),
        "gone.py": ("x = 1\n", None),
    }
    patch = "".join(make_patch(path, *sides) for path, sides in files.items())
    task = make_task(tmp_path, {path: old for path, (old, _) in files.items() if old}, patch=patch)
    env = environment(f"env.name={name}")
    [episode] = play(env, [task], [env.demonstrate(task)], Failing())
    with sandbox().workspace(task) as workspace:
        apply_patch(workspace.root, patch)
        assert (episode.stop, episode.patch) == (Stop.FINISHED, workspace.diff())


@pytest.mark.parametrize("patch", ["", "diff --git a/calc.py b/b.py\nrename from calc.py\nrename to b.py\n"])
def test_a_fix_that_the_tools_cannot_make_is_refused(tmp_path, patch):
    with pytest.raises(InputError, match="calc-add: no demonstration"):
        environment().demonstrate(calc_task(tmp_path, patch=patch))
