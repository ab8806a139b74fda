"""Settings of the environments that score a written answer."""

from deepagents_rl.config.section import Section


class SearchReplaceConfig(Section):
    pass


class DebuggerConfig(Section):
    pass


class PivotConfig(Section):
    pass
