from functools import reduce

import pytest

from deepagents_rl.config import Config
from deepagents_rl.records import Turn, Verdict
from deepagents_rl.report.diagnoses import CHECKS, diagnose
from deepagents_rl.report.run import load_run
from tests.report.runs import TURNS, group, held_out, learning_run, step_event, write_run

MIXED = [0, 0.2, 1, 0]
UNREAD = Turn(text="<tool_call>{", observation="That is not JSON.")
TAMPERED = Verdict.failed("task", "").replace(tampering=("conftest.py",))


def steps(rewards=lambda step: MIXED, **fields):
    return [episode for step in range(1, 13) for episode in group(step, rewards(step), **fields)]


def events(metrics=lambda step: {}, seconds=None):
    return [step_event(step, metrics=metrics(step), seconds=seconds) for step in range(1, 13)]


CREDIT_ONLY = steps(lambda step: [0, step / 25])
SICK = [
    ("No learning signal", "too hard", steps(lambda step: [0, 0, None, 0] if step == 1 else [0] * 4), []),
    ("No learning signal", "already solves", steps(lambda step: [1] * 4), []),
    ("Format failures", "48 of the last 48", steps(turns=(UNREAD, *TURNS)), []),
    ("Format failures", "100%", steps(turns=(Turn(text="I would fix it."),)), []),
    ("Format failures", "100%", steps(env="search_replace", failure="no_think_tags"), []),
    ("Cut-off answers", "100%", steps(turns=(UNREAD.replace(cut_off=True),), failure="length_cutoff"), []),
    ("Episodes run out of room", "100%", steps(stop="max_tokens"), []),
    ("Entropy collapse", "fell from", steps(), events(lambda step: {"train/entropy": 2 / step**2})),
    ("Reward rises, resolution does not", "0% to 0%", CREDIT_ONLY, []),
    ("Attempts to tamper with the tests", "In 2 of 50", steps() + group(13, [0, 0.1], verdict=TAMPERED), []),
    ("Slow grader", "60%", steps(), events(seconds={"total": 100, "grading": 60})),
    ("Many faults", "tunnel down", steps(lambda step: [0, 1, None], error="tunnel down"), []),
    ("Skipped steps", "6 of 12", steps(), events(lambda step: {"train/skipped_steps": step // 2})),
]


@pytest.mark.parametrize(("title", "evidence", "episodes", "log"), SICK, ids=[case[0] for case in SICK])
def test_each_trouble_gets_its_own_diagnosis_and_no_other(title, evidence, episodes, log, tmp_path):
    [(check, found)] = diagnose(load_run(write_run(tmp_path, episodes, log)))
    assert check.title == title
    assert evidence in found


def test_every_check_has_a_case_above():
    assert {check.title for check in CHECKS} == {case[0] for case in SICK}


def test_a_healthy_run_gets_none(tmp_path):
    assert diagnose(load_run(learning_run(tmp_path))) == []


def test_trouble_that_the_run_grew_out_of_is_not_reported(tmp_path):
    later = [episode for step in range(13, 40) for episode in group(step, MIXED)]
    assert diagnose(load_run(write_run(tmp_path, steps(turns=(UNREAD,)) + later))) == []


def test_a_held_out_gain_shows_that_the_reward_was_not_hollow(tmp_path):
    assert diagnose(load_run(write_run(tmp_path, held_out(0, 0) + CREDIT_ONLY + held_out(12, 10)))) == []


def test_a_change_of_stage_is_no_rise_in_reward(tmp_path):
    first = [episode for step in range(1, 7) for episode in group(step, [0, 0.1], env="localize")]
    second = [episode for step in range(7, 13) for episode in group(step, [0.3, 0.5])]
    assert diagnose(load_run(write_run(tmp_path, first + second))) == []


@pytest.mark.parametrize("key", sorted({key for check in CHECKS for key in check.advice}))
def test_the_advice_names_real_settings(key):
    *tables, name = key.split(".")
    assert name in type(reduce(getattr, tables, Config())).model_fields
