import json

import pytest

from deepagents_rl.agent.evaluating import evaluate_into
from deepagents_rl.agent.local import open_local_policy
from deepagents_rl.config import with_values
from deepagents_rl.errors import DarlError, Fault, InputError
from deepagents_rl.secrets import Secrets
from tests.training import Vowels, game_config, write_game_tasks


@pytest.fixture
def config(tiny_model, tmp_path):
    return game_config(tiny_model, write_game_tasks(tmp_path / "tasks.jsonl"), eval__samples=2)


def evaluate(config, folder, open_policy=None):
    return list(
        evaluate_into(folder, config, Secrets(), "m", open_policy or (lambda: open_local_policy(config)), "eval")
    )


def outcomes(folder):
    episodes = map(json.loads, (folder / "episodes.jsonl").read_text().splitlines())
    return sorted((e["instance_id"], e["sample"], e["turns"][0]["text"]) for e in episodes)


def test_an_evaluation_resumes_after_a_cut_line_and_retries_faults(config, tmp_path, monkeypatch):
    assert evaluate(config, tmp_path / "whole")[1:] == ["pass@1 0.000", "pass@2 0.000"]
    real = Vowels.open

    def flaky(env, task):
        if task.instance_id == "h1":
            raise Fault("No workspace.")
        return real(env, task)

    with monkeypatch.context() as patch, pytest.raises(DarlError, match="2 episodes were faults: No workspace"):
        patch.setattr(Vowels, "open", flaky)
        evaluate(config, tmp_path / "broken")
    path = tmp_path / "broken" / "episodes.jsonl"
    path.write_bytes(path.read_bytes()[:-40])
    evaluate(config, tmp_path / "broken")
    assert outcomes(tmp_path / "broken") == outcomes(tmp_path / "whole")
    assert len({text for _, _, text in outcomes(tmp_path / "whole")}) == 6
    evaluate(config, tmp_path / "broken", lambda: pytest.fail("a finished evaluation loads no model"))


def test_another_evaluation_is_not_mixed_in(config, tmp_path):
    evaluate(config, tmp_path / "out")
    with pytest.raises(InputError, match="other env"):
        evaluate(with_values(config, {"env.max_turns": 9}), tmp_path / "out")
    (tmp_path / "out" / "eval.json").unlink()
    with pytest.raises(InputError, match="not an evaluation's"):
        evaluate(config, tmp_path / "out")
