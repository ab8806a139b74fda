"""The one validated config."""

from deepagents_rl.config.environment import EnvConfig, RewardConfig
from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.publishing import HubConfig, KaggleConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.config.section import Section
from deepagents_rl.config.tracking import LangfuseConfig, WandbConfig
from deepagents_rl.config.training import EvalConfig, ModelConfig, RunConfig, TasksConfig, TrainConfig


class Config(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tasks: TasksConfig = TasksConfig()
    env: EnvConfig = EnvConfig()
    reward: RewardConfig = RewardConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    sandbox: SandboxConfig = SandboxConfig()
    grader: GraderConfig = GraderConfig()
    hub: HubConfig = HubConfig()
    kaggle: KaggleConfig = KaggleConfig()
    wandb: WandbConfig = WandbConfig()
    langfuse: LangfuseConfig = LangfuseConfig()
