"""The one validated config."""

from deepagents_rl.config.environment import EnvConfig, RewardConfig
from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.publishing import HubConfig, KaggleConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.config.section import Section
from deepagents_rl.config.tracking import LangfuseConfig, WandbConfig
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


class Config(Section):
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
