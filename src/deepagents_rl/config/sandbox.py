"""Settings for confined commands."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from deepagents_rl.config.section import Section


class SandboxConfig(Section):
    """`[sandbox]`: how commands are confined, and what they may use."""

    tier: Literal["auto", "bubblewrap", "jail", "seatbelt", "unconfined"] = "auto"
    """How commands are confined. `auto` takes the first tier that passes the probe, and never `unconfined`."""
    command_timeout_s: PositiveFloat = 60
    """Seconds that one command of the model's may run."""
    memory_mb: PositiveInt = 4096
    """Megabytes of memory that one command or test run may hold, in all of its processes."""
    disk_mb: PositiveInt = 1024
    """Megabytes that commands may add to one workspace. One file may take a quarter of it."""
    max_processes: PositiveInt = 256
    """Processes and threads that one command or test run may have at once."""
