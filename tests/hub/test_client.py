import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _telemetry

from deepagents_rl.train.distributed.ranks import Ranks
from deepagents_rl.train.grpo.trl_adapter import Grpo
from tests.standins.hub import HubStandIn
from tests.training import game_config, load_tiny


@pytest.mark.parametrize("asked_for", [False, True])
def test_trl_sends_telemetry_only_if_the_user_asks_for_it(tiny_model, tmp_path, monkeypatch, asked_for):
    with HubStandIn() as hub:
        hub.aim(monkeypatch)
        for name in ("CI", "HF_HUB_DISABLE_TELEMETRY"):  # TRL sends none from a CI
            monkeypatch.delenv(name, raising=False)
        if asked_for:
            monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "0")
        for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
            monkeypatch.setattr(constants, name, False)
        config = game_config(tiny_model)
        Grpo(load_tiny(config), config, Ranks(), tmp_path)
        _telemetry._TELEMETRY_QUEUE.join()
    assert any("/api/telemetry/trl" in request.path for request in hub.requests) == asked_for
    assert bool(hub.requests) == asked_for
