"""The policy that runs a model in this process."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager

from deepagents_rl.agent.policy import Conversation, EpisodeJob
from deepagents_rl.config import Config, with_values
from deepagents_rl.envs.base import Prompt
from deepagents_rl.model.decode.engine import decode_together
from deepagents_rl.model.decode.runner import decoding
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.model.hardware import find_hardware
from deepagents_rl.model.load import LocalModel, load_model
from deepagents_rl.model.locate import DEFAULT_MODELS, locate
from deepagents_rl.model.memory import describe, plan_memory


class LocalPolicy:
    """Plays episodes with a loaded model, and keeps their token ids for training."""

    def __init__(self, local: LocalModel) -> None:
        self.local = local
        self.batch_size, self.merge = local.plan.batch_size, local.plan.merge
        self.context_length: int | None = getattr(local.model.config, "max_position_embeddings", None)
        self.seconds: dict[str, float] = defaultdict(float)
        """Time spent in `prefill`, in `decode` and waiting for `tools`. The caller may clear it."""
        # On a CPU, tools use the cores that decoding would, so waiting for them costs little.
        self.patience_s = 0.05 if local.device.type == "cuda" else 2.0

    def count(self, text: str) -> int:
        return len(self.local.chat.encode(text))

    def measure(self, prompt: Prompt) -> int:
        return len(self.local.chat.opening(prompt))

    def sampler(self, job: EpisodeJob) -> Sampler:
        return Sampler(self.local.device, job.seed, job.temperature, job.top_p)

    def shrink(self) -> bool:
        """Use less memory from now on, if that is still possible."""
        if self.batch_size == 1 and not self.merge:
            return False
        self.batch_size, self.merge = max(self.batch_size // 2, 1), self.merge and self.batch_size > 4
        return True

    def converse(self, jobs: Sequence[EpisodeJob]) -> AbstractContextManager[Sequence[Conversation]]:
        samplers = map(self.sampler, jobs)
        return decode_together(self.local, samplers, merge=self.merge, patience_s=self.patience_s, seconds=self.seconds)

    def decoding(self) -> AbstractContextManager[None]:
        """The model as the decoder runs it."""
        return decoding(self.local.model, self.merge)


def open_local_policy(config: Config, adapter: str | None = None, token: str | None = None) -> LocalPolicy:
    """A policy for `adapter` (a folder or `owner/name@revision`, which names its own base), or for `model.id`."""
    hardware = find_hardware()
    config = hardware.settle(with_values(config, {"model.id": adapter}) if adapter else config)
    return LocalPolicy(load_model(config, hardware, token))


def describe_plan(config: Config, token: str | None = None) -> list[str]:
    """What a run would use of this machine, from the model's config alone."""
    hardware = find_hardware()
    config = hardware.settle(config)
    found = locate(config.model.id or DEFAULT_MODELS[0], token)
    return describe(plan_memory(found.config, config, hardware), hardware)
