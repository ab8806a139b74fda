import json

import pytest

from deepagents_rl.agent.budget import estimate_prompt
from deepagents_rl.envs.code.fixed_files import fixed_files
from deepagents_rl.envs.search_replace.blocks import EditBlock, Failure, format_blocks
from deepagents_rl.errors import InputError
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.applying import apply_patch
from deepagents_rl.tasks.patches.writing import make_patch
from tests.envs.answering import outcome_of, prompt_of
from tests.envs.playing import environment, play_turns
from tests.tasks.factory import BROKEN, FIXED, make_task, write_files, write_tasks

OLD = "    return a - b"


def edit(*new, old=OLD):
    return "<think>Hm.</think>\n" + format_blocks([EditBlock("calc.py", (old,), new)])


def oracle_row(**changes):
    """As swebench's `make_datasets` writes one."""

    def listing(path, text):
        lines = (f"{number} {line}" for number, line in enumerate(text.split("\n"), 1))
        return "\n".join([f"[start of {path}]", *lines, f"[end of {path}]"])

    issue = f"add subtracts.\n{listing('calc.py', 'quoted in the issue')}"
    code = f"{listing('README.md', 'Read me.')}\n{listing('calc.py', BROKEN)}"
    return {
        "instance_id": "calc-1",
        "repo": "nobody/no-such-repository",
        "base_commit": "0" * 40,
        "text": f"A premise.\n<issue>\n{issue}\n</issue>\n\n<code>\n{code}\n</code>\n\n<patch>\nan example\n</patch>\n",
        "patch": f"<patch>\n{make_patch('calc.py', BROKEN, FIXED)}\n</patch>",
    } | changes


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return make_task(tmp_path_factory.mktemp("task"))


@pytest.fixture
def env():
    return environment("env.name=search_replace")


def test_the_reference_beats_a_near_miss_which_beats_junk_and_nothing(env, task):
    scripts = [env.demonstrate(task).turns, [edit("    return a + b + 1")], [edit("    # fixed", OLD)], ["junk"], []]
    reference, near, comment, junk, nothing = play_turns(env, task, *scripts)
    assert (reference.reward, reference.resolved, reference.patch) == (1.0, True, task.patch)
    assert 1 > near.reward > 0.1 >= comment.reward
    assert junk.reward == nothing.reward == 0
    assert not near.resolved


def test_a_bad_format_earns_the_penalty_and_a_label(task):
    env = environment("env.name=search_replace", "reward.format_penalty=-0.5")
    episodes = play_turns(env, task, ["junk"], ["more junk"], [edit("x", old="not there")], [edit("    return a + b")])
    assert [episode.reward for episode in episodes] == [-0.5, -0.5, -0.5, 1.0]
    counts = dict.fromkeys(Failure, 0) | {"no_think_tags": 2, "search_not_found": 1}
    rates = dict.fromkeys(["format_accuracy", "similarity", "exact_match"], 0.25)
    assert env.summarize(episodes) == rates | {f"failures/{label}": count for label, count in counts.items()}
    assert len(env.summarize([])) == len(Failure)


@pytest.mark.parametrize("trained", [True, False])
def test_a_cut_off_answer_is_a_bad_format_even_if_it_parses(task, trained):
    env = environment("env.name=search_replace", f"env.search_replace.train_on_cutoffs={str(trained).lower()}")
    outcome = outcome_of(env, task, edit("    return a + b"), cut_off=True)
    assert (outcome.failure, outcome.trainable, outcome.patch) == ("length_cutoff", trained, "")
    assert outcome_of(env, task, "junk").trainable


def test_thinking_need_not_be_required(task):
    env = environment("env.name=search_replace", "env.search_replace.require_think=false")
    assert "<think>" not in str(prompt_of(env, task)) + env.demonstrate(task).turns[0]
    assert play_turns(env, task, env.demonstrate(task).turns)[0].reward == 1


def test_with_tests_any_fix_that_works_earns_one(task):
    env = environment("env.name=search_replace", "env.search_replace.run_tests=true")
    other, near, junk = play_turns(
        env, task, [edit("    return sum([b, a])")], [edit("    return a + b + 1")], ["junk"]
    )
    assert (other.reward, other.resolved) == (1.0, True)
    assert 0 < near.reward <= 0.5
    assert (junk.reward, junk.verdict) == (0, None)


def test_the_example_stays_until_the_format_is_learnt_and_resumes_so(env, task):
    good, bad = play_turns(env, task, [edit("    return 0")], ["junk"])
    with_example = prompt_of(env, task)
    env.learn([good] * 4)
    env.learn([bad] * 28)
    assert prompt_of(env, task) == with_example

    resumed = environment("env.name=search_replace")
    resumed.restore(json.loads(json.dumps(env.state())))
    resumed.learn([good] * 7)
    assert [message.role for message in prompt_of(resumed, task).messages] == ["system", "user"]
    resumed.learn([bad] * 64)
    env.restore(resumed.state())
    assert len(prompt_of(env, task).messages) == 2


def test_the_example_is_a_valid_answer_to_its_own_question(env, tmp_path):
    source = "def area(width, height):\n    return width + height\n"
    task = make_task(tmp_path, {"shapes.py": source}, patch=make_patch("shapes.py", source, source.replace("+", "*")))
    assert play_turns(env, task, [prompt_of(env, task).messages[2].content])[0].reward == 1


def test_a_long_file_and_a_long_issue_still_show_each_place_to_fix(tmp_path):
    source = "".join(f"value_{number} = {number}\n" for number in range(5000))
    fixed = source.replace("= 1234\n", "= 0\n").replace("= 4321\n", "= 0\n")
    task = make_task(
        tmp_path, {"big.py": source}, patch=make_patch("big.py", source, fixed), problem_statement="word " * 9000
    )
    env = environment("env.name=search_replace", "env.max_prompt_tokens=1200")
    (episode,) = play_turns(env, task, env.demonstrate(task).turns)
    assert "value_1234 = 1234\n" in episode.prompt[-1].content
    assert "value_4321 = 4321\n" in episode.prompt[-1].content
    assert estimate_prompt(prompt_of(env, task).replace(messages=episode.prompt)) <= 1200
    assert episode.reward == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a = 1\r\nb = 2\r\n", b"a = 1\r\nb = 3\r\n"),
        (b"# caf\xe9\nname = '\xe9'\n", b"# caf\xe9\nname = '\xe9\xe8'\n"),
        (b"\xef\xbb\xbfa = 1\n", b"\xef\xbb\xbfa = 2\n"),
        (b"a = 1\nb = 2", b"a = 1\nb = 3"),
        (None, b"a = 1\n"),
        (b"a = 1\n", None),
    ],
    ids=["crlf", "latin-1", "byte-order mark", "no final newline", "new", "deleted"],
)
def test_the_patch_of_an_answer_gives_the_exact_bytes(env, tmp_path, before, after):
    path, texts = "é dir/a b.py", [side and side.decode(errors="surrogateescape") for side in (before, after)]
    task = make_task(tmp_path, {path: before} if before else {}, patch=make_patch(path, *texts))
    (episode,) = play_turns(env, task, env.demonstrate(task).turns)
    assert episode.reward == 1
    assert episode.prompt[-1].content.encode()
    copy = write_files(tmp_path / "copy", {path: before} if before else {})
    apply_patch(copy, episode.patch)
    assert ((copy / path).read_bytes() if (copy / path).exists() else None) == after


def test_an_oracle_row_needs_no_checkout(env, tmp_path):
    (task,) = env.load_tasks(str(write_tasks(tmp_path / "rows.jsonl", [oracle_row()])))
    env.prepare(task)
    (episode,) = play_turns(env, task, [edit("    return a + b")])
    assert episode.reward == 1
    assert episode.prompt[-1].content.startswith("Issue: add subtracts.")
    assert episode.prompt[-1].content.endswith(f"### calc.py\n{BROKEN.rstrip()}")
    assert "Read me" not in episode.prompt[-1].content


def test_columns_can_have_other_names(tmp_path):
    row = oracle_row()
    row = {"instance_id": "a", "code": row["text"], "gold": row["patch"], "ticket": "It is wrong."}
    spec = str(write_tasks(tmp_path / "rows.jsonl", [row]))
    columns = [f"env.search_replace.{key}" for key in ("files_column=code", "patch_column=gold", "issue_column=ticket")]
    env = environment("env.name=search_replace", *columns)
    (episode,) = play_turns(env, env.load_tasks(spec)[0], [edit("    return a + b")])
    assert episode.reward == 1
    assert "It is wrong." in episode.prompt[-1].content
    with pytest.raises(InputError, match=r"field 'glod'.*patch_column.*gold"):
        environment("env.name=search_replace", "env.search_replace.patch_column=glod").load_tasks(spec)


def test_a_row_whose_fix_does_not_fit_its_listing_is_left_out_aloud(env, tmp_path, caplog):
    rows = [oracle_row(instance_id="stale", patch=make_patch("calc.py", "other\n", "text\n")), oracle_row()]
    assert [task.instance_id for task in env.load_tasks(str(write_tasks(tmp_path / "r.jsonl", rows)))] == ["calc-1"]
    assert "stale" in caplog.text


def test_a_task_without_a_fix_is_refused_before_training(env, task):
    with pytest.raises(InputError, match=r"calc-add.*reference fix"):
        env.prepare(task.replace(patch=""))


@pytest.mark.parametrize("index", range(4))
def test_real_fixes_survive_being_written_as_blocks(env, shared_data, tmp_path, index):
    task = load_tasks(shared_data / "swebench-runnable.jsonl")[index]
    (episode,) = play_turns(env, task, env.demonstrate(task).turns)
    assert (episode.reward, episode.resolved) == (1.0, True)
    (file,) = fixed_files(task)
    for name, patch in (("ours", episode.patch), ("theirs", task.patch)):
        apply_patch(write_files(tmp_path / name, {file.path: file.before}), patch)
    assert (tmp_path / "ours" / file.path).read_bytes() == (tmp_path / "theirs" / file.path).read_bytes()
    removed = [line[1:] for line in task.patch.split("\n") if line.startswith("-") and not line.startswith("--- ")]
    assert all(line in episode.prompt[-1].content for line in removed)


SHOP = """RATE = 2


def price(count):
    return count


class Cart:
    def total(self, count):
        '''What the cart costs.

        Tax is included.
        '''
        self.check()
        return count

    def check(self):
        pass
"""


def shop_task(folder, old, new):
    fixed = new.join(SHOP.rsplit(old, 1))
    return make_task(folder, {"shop.py": SHOP}, patch=make_patch("shop.py", SHOP, fixed))


def test_functions_only_shows_the_faulty_function_without_its_docstring(tmp_path):
    env = environment("env.name=search_replace", "env.search_replace.functions_only=true")
    task = shop_task(tmp_path, "return count", "return count * RATE")
    listing = prompt_of(env, task).messages[-1].content.partition("### shop.py\n")[2]
    shown = [
        "    def total(self, count):",
        "[... 4 lines not shown ...]",
        "        self.check()",
        "        return count",
    ]
    assert listing.splitlines() == shown
    (episode,) = play_turns(env, task, env.demonstrate(task).turns)
    assert (episode.resolved, episode.patch) == (True, task.patch)


@pytest.mark.parametrize(
    ("old", "new"),
    [("RATE = 2", "RATE = 3"), ("class Cart", "def tax():\n    return 1\n\n\nclass Cart"), ("Tax", "VAT")],
)
def test_a_fix_that_is_not_in_a_functions_code_is_shown_in_its_file(env, tmp_path, old, new):
    task = shop_task(tmp_path, old, new)
    narrow = environment("env.name=search_replace", "env.search_replace.functions_only=true")
    assert prompt_of(narrow, task) == prompt_of(env, task) and SHOP.strip() in prompt_of(env, task).messages[-1].content
