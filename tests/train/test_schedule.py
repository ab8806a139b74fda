from deepagents_rl.config import Config, with_values
from deepagents_rl.train import health
from deepagents_rl.train.schedule import Schedule
from deepagents_rl.train.state import RunState


def test_unscheduled_evaluations_take_a_tenth_of_the_time_at_most():
    schedule = Schedule(Config(), 400)
    state = RunState(identity={}, checkpointed=0, evaluation_seconds=300, last_seconds={"eval": 300})
    taken = 0
    for step in range(1, 400):
        state = state.replace(step=step, training_seconds=60.0 * step)
        if schedule.checkpoint_due(state):
            state, taken = (
                state.replace(checkpointed=step, evaluation_seconds=state.evaluation_seconds + 300),
                taken + 1,
            )
    evaluating = state.evaluation_seconds + 300
    assert evaluating <= 0.1 * (evaluating + 60 * 400)
    assert taken == 6


def test_measured_time_is_reserved_for_the_last_checkpoint():
    schedule = Schedule(with_values(Config(), {"run.time_limit_s": 100_000}), 10)
    state = RunState(identity={}, step=3, step_seconds=(100.0,), last_seconds={"eval": 100, "test": 90_000})
    assert schedule.has_time_for_step(state)
    assert not schedule.has_time_for_step(state.replace(step=9))
    assert not schedule.has_time_for_step(state.replace(last_seconds={"eval": 40_000, "push": 40_000}))


def test_grading_is_slow_when_it_outlasts_the_rollout():
    assert not health.grading_is_slow({"total": 100, "grading": 30, "backward": 20}, overlap=False)
    assert health.grading_is_slow({"total": 100, "grading": 50, "backward": 20}, overlap=False)
    assert health.grading_is_slow({"total": 100, "grading": 30, "backward": 20}, overlap=True)
