"""The one validated config."""

from typing import NamedTuple

from deepagents_rl.config.environment import EnvConfig, RewardConfig
from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.config.section import Section
from deepagents_rl.config.services import HubConfig, KaggleConfig, LangfuseConfig, WandbConfig
from deepagents_rl.config.training import (
    CurriculumConfig,
    EvalConfig,
    ModelConfig,
    RunConfig,
    SftConfig,
    StageConfig,
    TasksConfig,
    TrainConfig,
)


class ResolvedStage(NamedTuple):
    """A stage with its defaults filled in."""

    env: str
    tasks: str
    ends: StageConfig | None
    """None for the last, which is `env.name` on `tasks.train`."""


class Config(Section):
    """Every setting. `load_config` builds it once, and it is then passed down unchanged."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tasks: TasksConfig = TasksConfig()
    env: EnvConfig = EnvConfig()
    reward: RewardConfig = RewardConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    sft: SftConfig = SftConfig()
    curriculum: CurriculumConfig = CurriculumConfig()
    stages: tuple[StageConfig, ...] = ()
    """Easier stages to train through, in order, before `env.name` on `tasks.train`."""
    sandbox: SandboxConfig = SandboxConfig()
    grader: GraderConfig = GraderConfig()
    hub: HubConfig = HubConfig()
    kaggle: KaggleConfig = KaggleConfig()
    wandb: WandbConfig = WandbConfig()
    langfuse: LangfuseConfig = LangfuseConfig()

    def all_stages(self) -> list[ResolvedStage]:
        """What a run trains through, in order."""
        early = [
            ResolvedStage(stage.env or self.env.name, stage.train or self.tasks.train, stage) for stage in self.stages
        ]
        return [*early, ResolvedStage(self.env.name, self.tasks.train, None)]

    def task_specs(self) -> list[str]:
        """Every set of tasks that a run reads."""
        return [*(stage.tasks for stage in self.all_stages()), *filter(None, (self.tasks.eval, self.tasks.test))]
