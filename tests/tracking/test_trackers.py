import pytest

from deepagents_rl.errors import InputError
from deepagents_rl.runs.summary import evaluation
from tests.standins.langfuse_server import LangfuseStandIn
from tests.standins.wandb_server import WandbStandIn
from tests.tracking.tracked_run import episode, started, trackers_for


def test_without_keys_nothing_is_on(tmp_path):
    with trackers_for({}, tmp_path) as trackers:
        trackers.emit(evaluation(0, "eval", [episode()]), [episode()])
        assert (trackers.flush(), trackers.problems()) == (None, [])
    assert list(tmp_path.iterdir()) == []


def test_switched_on_without_keys_names_them_all(tmp_path):
    missing = "(?s)WANDB_API_KEY.*LANGFUSE_PUBLIC_KEY.*LANGFUSE_SECRET_KEY"
    with pytest.raises(InputError, match=missing), trackers_for({}, tmp_path, "wandb.enabled=1", "langfuse.enabled=1"):
        pass


def test_switched_off_sends_nothing_despite_keys(tmp_path):
    with WandbStandIn() as wandb, LangfuseStandIn() as langfuse:
        variables = wandb.env | langfuse.env | {"DARL_WANDB": "0", "DARL_LANGFUSE": "0"}
        with trackers_for(variables, tmp_path) as trackers:
            trackers.emit(started())
            trackers.emit(evaluation(0, "eval", [episode()]), [episode()])
    assert wandb.requests == langfuse.requests == []


def test_an_episode_that_cannot_be_traced_is_a_problem_and_no_error(tmp_path):
    with LangfuseStandIn() as langfuse, trackers_for(langfuse.env, tmp_path) as trackers:
        trackers.emit(evaluation(0, "eval", [episode()]), [episode().replace(started_at=float("nan"))])
        assert trackers.flush() is None
        assert "was not sent" in trackers.problems()[0]
