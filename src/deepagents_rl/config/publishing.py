"""Settings for the Hub and Kaggle."""

from deepagents_rl.config.section import Section


class HubConfig(Section):
    repo_id: str | None = None
    """The Hub repository (`owner/name`) that gets checkpoints and resume state. Without it, nothing is pushed."""


class KaggleConfig(Section):
    pass
