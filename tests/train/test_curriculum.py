import random
from collections import Counter

from deepagents_rl.config.training import CurriculumConfig
from deepagents_rl.train.curriculum import Curriculum
from deepagents_rl.train.grpo.groups import Sample, has_signal

IDS = [f"t{n}" for n in range(200)]


def simulate(chances, sampling, steps=150):
    """Each draw, and whether its group of 8 was mixed, for a model that solves task `t` with `chances[t]`."""
    luck, curriculum, log = random.Random(0), Curriculum(), []
    for step in range(steps):
        drawn, curriculum = curriculum.draw(IDS, 2, CurriculumConfig(sampling=sampling), 0, str(step))
        assert len(set(drawn)) == 2
        for task in drawn:
            group = [Sample(None, float(luck.random() < chances[task])) for _ in range(8)]
            curriculum = Curriculum.model_validate_json(curriculum.after(task, group).to_json())
            log.append((task, has_signal(group)))
    return log


def test_mixed_tasks_are_favoured_and_the_rest_still_visited():
    chances = {task: 0.3 if n % 10 == 0 else 0.0 for n, task in enumerate(IDS)}
    uniform, mixed = (simulate(chances, sampling) for sampling in ("uniform", "mixed"))
    assert sum(signal for _, signal in mixed) > 2 * sum(signal for _, signal in uniform)
    assert sum(chances[task] == 0 for task, _ in mixed[-100:]) >= 10


def test_draws_stay_spread_out_when_every_task_teaches():
    drawn = Counter(task for task, _ in simulate(dict.fromkeys(IDS, 0.5), "mixed", steps=100))
    assert len(drawn) > 110
    assert max(drawn.values()) <= 6


def test_uniform_sampling_makes_whole_passes():
    assert sorted(task for task, _ in simulate(dict.fromkeys(IDS, 0.5), "uniform", steps=100)) == sorted(IDS)


def test_a_pool_smaller_than_a_step_repeats():
    drawn, _ = Curriculum().draw(["a", "b"], 5, CurriculumConfig(), 0, "1")
    assert (len(drawn), set(drawn)) == (5, {"a", "b"})


def test_faults_leave_no_record():
    assert Curriculum().after("a", [Sample(None, 1.0), Sample(None, None)]) == Curriculum()
