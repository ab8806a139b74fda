"""The Hub client's process-wide settings: no telemetry, and no waiting for good on a connection that goes silent."""

import os
from functools import cache

import httpx2
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

SILENCE_S = 120.0
"""How long one request may go without a byte moving."""


def configure_hub_client() -> None:
    """Call before the first request."""
    _limit_silence()
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL, transformers and Xet go by it too
    if "HF_HUB_DISABLE_XET" not in os.environ:
        # Xet moves large files with a client of its own, which our time-outs miss.
        constants.HF_HUB_DISABLE_XET = True


@cache
def _limit_silence() -> None:
    """Give a time-out to each request that has none. A client default would not do: some calls pass None."""

    def limit(request: httpx2.Request) -> None:
        request.extensions["timeout"] = {
            key: value or SILENCE_S for key, value in request.extensions["timeout"].items()
        }

    def client() -> httpx2.Client:
        made = default_client_factory()
        made.event_hooks["request"].append(limit)
        return made

    set_client_factory(client)
