"""Settings for confined commands."""

from typing import Literal

from pydantic import PositiveFloat

from deepagents_rl.config.section import Section


class SandboxConfig(Section):
    tier: Literal["auto", "bubblewrap", "jail", "seatbelt", "unconfined"] = "auto"
    """How commands are confined. `auto` takes the first tier that passes the probe, and never `unconfined`."""
    command_timeout_s: PositiveFloat = 60
    """Seconds that one command of the model's may run."""
