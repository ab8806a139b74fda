"""Settings for grading."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from deepagents_rl.config.section import Section


class GraderConfig(Section):
    url: str | None = None
    """The home grader's address. Without it, patches are graded on this machine."""
    patience_s: NonNegativeFloat = 900
    """Seconds to wait out an outage before episodes become faults."""
    timeout_s: PositiveFloat = 900
    """Seconds that one patch's tests may run."""
    workers: PositiveInt = 2
    """Patches graded at once on this machine."""
