"""Settings for grading."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from deepagents_rl.config.section import Section


class GraderConfig(Section):
    """`[grader]`: where hidden tests run, and with what limits."""

    url: str | None = None
    """The home grader's address. Without it, patches are graded on this machine."""
    send: Literal["all", "needed"] = "all"
    """What the home grader gets: every patch, or only those of the tasks that this machine cannot grade."""
    runtime: Literal["auto", "sandbox", "docker"] = "auto"
    """Where an official SWE-bench row's tests run. `auto` takes Docker if an engine answers, and else the sandbox."""
    patience_s: NonNegativeFloat = 900
    """Seconds to wait out an outage before episodes become faults."""
    timeout_s: PositiveFloat = 900
    """The most seconds that one patch's tests may run; less where the reference fix's tests are quick."""
    workers: PositiveInt = 2
    """Patches graded at once on this machine."""
    disk_gb: PositiveFloat = 60
    """Gigabytes of Docker images to keep. Only images that the grader pulled are ever removed."""
    memory_gb: PositiveFloat = 8
    """Gigabytes of memory for one Docker container."""
    cpus: PositiveFloat = 2
    """Processor cores for one Docker container."""
