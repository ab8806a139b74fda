import pytest

from deepagents_rl.demos.scripted import scripted_demonstrations
from deepagents_rl.envs.localize.answers import named_places
from deepagents_rl.errors import InputError
from deepagents_rl.records import Stop
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.writing import make_patch
from deepagents_rl.tools.toolbox import READ_ONLY_TOOLS
from tests.envs.playing import calc_task, call, environment, play, play_turns


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """It has no tests, as localize needs none."""
    return calc_task(tmp_path_factory.mktemp("calc"), test_cmd=None, test_patch="", fail_to_pass=(), pass_to_pass=())


def rewards(task, *answers, settings=()):
    env = environment("env.name=localize", *settings)
    return [episode.reward for episode in play_turns(env, task, *([answer] for answer in answers))]


def test_the_reference_beats_a_near_miss_which_beats_junk_and_nothing(task):
    answers = [
        "calc.py",
        "calc.py\ncalc.py",
        "calc.py\npkg/one.py",
        "calc.py\na.py\nb.py",
        "pkg/one.py",
        "No idea.",
        "",
    ]
    assert rewards(task, *answers) == pytest.approx([1, 1, 2 / 3, 1 / 2, 0, 0, 0])


def test_functions_count_when_named_or_required(task):
    answers = ["calc.py::add", "calc.py::add\ncalc.py::double", "calc.py::double", "calc.py"]
    assert rewards(task, *answers) == pytest.approx([1, 0.75 + 0.25 * 2 / 3, 0.75, 1])
    assert rewards(task, *answers[::3], settings=["env.localize.require_functions=true"]) == [1, 0.75]


def test_the_fix_s_new_files_and_tests_neither_earn_nor_cost(task):
    extra = make_patch("new.py", None, "x = 1\n") + make_patch("tests/test_old.py", "import calc\n", "pass\n")
    wider = task.replace(patch=task.patch + extra)
    assert rewards(wider, "calc.py", "calc.py\nnew.py\ntests/test_old.py", "new.py") == [1, 1, 0]


@pytest.mark.parametrize(
    ("answer", "places"),
    [
        ("The files are:\n```\n/testbed/a/b.py\n```\nDone.", {("a/b.py", "")}),
        ("1. `./a/b.py` - it has the bug\r\n- **a/b.py::C::f()**", {("a/b.py", ""), ("a/b.py", "C.f")}),
        (
            'a/b.py:12\n"my file.py",\nMakefile\n.ci/x.sh',
            {(p, "") for p in ("a/b.py", "my file.py", "Makefile", ".ci/x.sh")},
        ),
        ("<think>\nx.py\n</think>\na\\b.py", {("a/b.py", "")}),
        ("a/b.py::f, Makefile and my file.py", {("a/b.py", "f"), ("Makefile", ""), ("my file.py", "")}),
        ("a/b.py, a/b.py::f\nold (1).py", {("a/b.py", ""), ("a/b.py", "f"), ("old (1).py", "")}),
        ("<think>\na/b.py", set()),
        ("It is not in a/b.py.", set()),
    ],
)
def test_answers_as_models_write_them(answer, places):
    assert named_places(answer, frozenset({"a/b.py", "my file.py", "Makefile", "old (1).py"})) == places


def test_the_tools_only_read_and_the_last_turn_is_announced(task):
    env = environment("env.name=localize", "env.max_turns=3", "reward.format_penalty=-0.1")
    turns = [call("write_file", file_path="a", content=""), call("ls"), call("read_file", file_path="calc.py")]
    [episode] = play_turns(env, task, turns)
    assert not env.needs_grader and [tool["function"]["name"] for tool in episode.tools] == list(READ_ONLY_TOOLS)
    assert episode.turns[0].calls == ()
    assert ["your last.] Answer with the files" in turn.observation for turn in episode.turns] == [False, True, False]
    assert (episode.stop, episode.failure, episode.reward) == (Stop.MAX_TURNS, "no_answer", -0.1)


def test_a_cut_off_list_is_not_an_answer(task):
    with environment("env.name=localize").open(task) as session:
        assert not session.step("calc.py", cut_off=True).done
        assert session.finish().failure == "no_answer"


def test_a_task_without_a_fix_is_refused(task):
    with pytest.raises(InputError, match="`patch` holds none"):
        environment("env.name=localize").prepare(task.replace(patch=""))


@pytest.mark.parametrize("functions", ["true", "false"])
@pytest.mark.parametrize("real", [False, True], ids=["sample", "real issues"])
def test_demonstrations_earn_one(request, real, functions):
    env = environment("env.name=localize", f"env.localize.require_functions={functions}")
    spec = request.getfixturevalue("shared_data") / "swebench-runnable.jsonl" if real else "sample"
    tasks = load_tasks(str(spec), limit=2)
    episodes = play(env, tasks, [env.demonstrate(task) for task in tasks])
    assert [(episode.reward, episode.resolved) for episode in episodes] == [(1, True)] * 2


def test_classes_count_beside_files_and_functions(task):
    before = (
        "class Cart:\n    rate = 1\n\n    def total(self):\n        return 0\n\n    def size(self):\n        return 0\n"
    )
    planted = task.replace(setup_patch=make_patch("cart.py", None, before))
    in_method = planted.replace(patch=make_patch("cart.py", before, before.replace("0", "1", 1)))
    answers = [
        "cart.py::Cart.total",
        "cart.py::total",
        "cart.py::Cart.size",
        "cart.py::Cart",
        "cart.py::Box.x",
        "cart.py",
    ]
    exact = ["env.localize.require_functions=true"]
    assert rewards(in_method, *answers, settings=exact) == pytest.approx([1, 1, 0.75, 0.75, 0.6, 0.6])
    in_body = planted.replace(patch=make_patch("cart.py", before, before.replace("1", "2")))
    assert rewards(in_body, "cart.py::Cart", "cart.py", settings=exact) == pytest.approx([1, 0.85])
    assert environment("env.name=localize", *exact).answer(in_body) == "cart.py::Cart"


def test_candidates_follow_the_issue_and_one_turn_needs_no_tools(task):
    posed, listed = task.replace(problem_statement="add is wrong"), ("env.name=localize", "env.localize.candidates=2")
    [searching] = play_turns(environment(*listed), posed, ["calc.py"])
    [choosing] = play_turns(env := environment(*listed, "env.max_turns=1"), posed, ["calc.py"])
    for episode in (searching, choosing):
        assert episode.prompt[-1].content.endswith("The files that match it best:\n[fits title] calc.py\n[] pkg/one.py")
    assert searching.tools and not choosing.tools and len(choosing.prompt) == 2

    beyond = posed.replace(instance_id="beyond", problem_statement="two and three are wrong")
    [shown] = scripted_demonstrations(env, [posed, beyond], skipped=(skipped := {}))
    assert shown.messages[-1].content == "calc.py" and skipped == {
        "beyond": "no file of the fix is among the candidates"
    }
