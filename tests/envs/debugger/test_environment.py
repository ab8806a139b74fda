import pytest

from deepagents_rl.envs.debugger.turns import Statement, format_turn
from deepagents_rl.errors import InputError
from deepagents_rl.tasks import load_tasks
from deepagents_rl.tasks.patches.writing import make_patch
from tests.envs.answering import outcome_of, prompt_of
from tests.envs.playing import environment, play_turns
from tests.tasks.factory import BROKEN, make_task, write_tasks

HYPOTHESIS = "Line 11 uses `and` where it needs `or`, so only failing both exam and coursework fails."


def turn(action, detail="", hypothesis=HYPOTHESIS, confidence="high"):
    return format_turn(Statement("A failed exam passes.", hypothesis, confidence, action, detail))


def proposal(condition, **fields):
    code = f"""def result(exam, coursework):
    if {condition}:
        return "fail"
    if exam + coursework >= 140:
        return "merit"
    return "pass\""""
    return turn("propose_fix", code, **fields)


RIGHT, NEAR = proposal("exam < 40 or coursework < 40"), proposal("exam <= 40 or coursework < 40")
WRONG = proposal("exam < 0")
LOOK, GIVE_UP = turn("inspect_lines", "9-15"), turn("give_up")


@pytest.fixture(scope="module")
def env():
    return environment("env.name=debugger")


@pytest.fixture(scope="module")
def task():
    return next(task for task in load_tasks("sample-functions") if task.instance_id == "school-result")


@pytest.fixture(scope="module")
def played(env, task):
    scripts = {
        "reference": env.demonstrate(task).turns,
        "right": [RIGHT],
        "slow": [turn("run_tests"), turn("request_context", "result"), LOOK, RIGHT],
        "reads first": [turn("request_context", "result"), LOOK, RIGHT],
        "guts": [turn("propose_fix", "def result(exam, coursework):\n    pass")],
        "near": [NEAR],
        "wrong": [WRONG],
        "backs down": [WRONG, turn("inspect_lines", "1", confidence="low"), GIVE_UP],
        "second try": [WRONG, RIGHT],
        "look": [LOOK],
        "humble": [turn("inspect_lines", "9-15", confidence="low")],
        "repeats": [LOOK] * 4,
        "wanders": [turn("inspect_lines", str(line)) for line in range(1, 7)],
        "junk": ["It is broken."] * 2,
        "nothing": [],
        "gives up": [GIVE_UP, RIGHT],
    }
    return dict(zip(scripts, play_turns(env, task, *scripts.values()), strict=True))


def test_the_reference_beats_a_near_miss_which_beats_junk_and_nothing(played):
    weights = {"format": 0.1, "hypothesis": 0.2, "localization": 0.15, "fix": 0.35, "likeness": 0.1, "efficiency": 0.1}
    assert played["reference"].reward_parts == weights
    assert played["reference"].reward == 1 > played["near"].reward > played["wrong"].reward > 0
    assert played["junk"].reward == played["nothing"].reward == 0
    assert (played["right"].resolved, played["near"].resolved) == (True, False)


def test_giving_up_at_once_earns_nothing_however_well_it_is_argued(played):
    assert (played["gives up"].reward, len(played["gives up"].turns)) == (0, 1)


def test_repeating_a_turn_costs(played):
    assert played["repeats"].reward < played["look"].reward
    assert played["repeats"].n_tool_calls == 1
    assert "already" in played["repeats"].turns[1].observation


def test_extra_turns_earn_nothing(played):
    assert played["wanders"].reward == played["look"].reward
    assert played["backs down"].reward == played["wrong"].reward
    assert played["right"].reward > played["second try"].reward == played["slow"].reward > played["near"].reward


def test_reading_is_free_and_gutting_is_no_similarity(played):
    assert played["reads first"].reward == played["right"].reward
    assert played["guts"].reward_parts["likeness"] == 0 and played["guts"].reward <= played["look"].reward


def test_a_failed_try_earns_no_less_than_not_trying(played):
    assert played["wrong"].reward >= played["look"].reward


def test_confidence_must_fit(played):
    assert played["humble"].reward > played["look"].reward


def test_what_the_actions_show(played):
    tests, context, lines, fix = (turn.observation for turn in played["slow"].turns)
    assert "test_result_example" in tests
    assert "1 failed, 2 passed" in tests
    assert "kit/school.py" in context
    assert lines.startswith("9|def result(exam, coursework):\n")
    assert fix == "Applied."
    assert played["second try"].turns[0].observation.startswith("Applied, but tests fail")


def test_a_proposal_finds_no_hidden_test_and_no_fix(env, task):
    search = "grep -rs -e 'result(39, 10[0])' -e '40 o[r] coursework' . ; git log --all -p | grep '40 o[r] coursework'"
    code = f'def result(exam, coursework):\n    import os\n    assert 0, "<" + os.popen({search!r}).read() + ">"'
    with env.open(task) as session:
        (probed,) = session.step(turn("propose_fix", code)).observations
        (looked_up,) = session.step(turn("request_context", "result(39")).observations
    assert "AssertionError: <>" in probed
    assert "test_school" not in looked_up


def test_solve_rate_is_logged_by_tier(env, played):
    figures = env.summarize([played["right"], played["junk"]])
    assert figures == {"solve_rate_tier2": 0.5, "format_accuracy": 0.5}


@pytest.mark.parametrize(("step", "tiers"), [(0, {1}), (149, {1}), (150, {1, 2}), (349, {1, 2}), (350, {1, 2, 3})])
def test_tiers_join_at_their_steps(env, task, step, tiers):
    assert {tier for tier in (1, 2, 3) if env.admits(task.replace(extra={"tier": tier}), step)} == tiers
    assert env.admits(task.replace(extra={}), step)


def test_a_cut_off_fix_is_not_applied(env, task):
    outcome = outcome_of(env, task, RIGHT, cut_off=True)
    assert (outcome.patch, outcome.failure) == ("", "no_valid_turn")


def test_the_example_is_a_good_turn_on_its_own_bug(env, tmp_path):
    source = "def area(width, height):\n    return width + height\n"
    patch = make_patch("shapes.py", source, source.replace("+", "*"))
    task = make_task(tmp_path, {"shapes.py": source}, patch=patch, test_cmd=None)
    assert set(outcome_of(env, task, prompt_of(env, task).messages[2].content).evidence.values()) == {1}


def test_it_plays_the_main_sample_whose_tests_are_all_hidden(env):
    tasks = env.load_tasks("sample:train")
    assert len(tasks) == len(load_tasks("sample:train"))
    (episode,) = play_turns(env, tasks[0], [turn("run_tests"), *env.demonstrate(tasks[0]).turns])
    assert "no tests" in episode.turns[0].observation
    assert episode.resolved


def test_tasks_that_do_not_suit_are_left_out_aloud(env, tmp_path, caplog):
    good = make_task(tmp_path)
    wide = good.replace(instance_id="wide", patch=make_patch("calc.py", BROKEN, BROKEN.replace("return", "return 1 +")))
    assert env.load_tasks(str(write_tasks(tmp_path / "both.jsonl", [wide, good])), limit=1) == [good]
    assert "wide" in caplog.text
    with pytest.raises(InputError, match="one Python function"):
        env.load_tasks(str(write_tasks(tmp_path / "wide.jsonl", [wide])))
    with pytest.raises(InputError, match="calc-add, field 'tier'"):
        env.load_tasks(str(write_tasks(tmp_path / "tier.jsonl", [good.replace(extra={"tier": "hard"})])))


@pytest.mark.slow
def test_the_demonstration_resolves_real_bugs(shared_data):
    env = environment("env.name=debugger")
    tasks = env.load_tasks(str(shared_data / "swebench-runnable.jsonl"))
    assert len(tasks) == 4
    for task in tasks:
        (episode,) = play_turns(env, task, env.demonstrate(task).turns)
        assert episode.resolved, episode
        assert episode.reward > 0.95, episode.reward_parts
