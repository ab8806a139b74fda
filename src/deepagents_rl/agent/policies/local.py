"""The policy that runs a model in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from deepagents_rl.agent.policy import Conversation, EpisodeJob
from deepagents_rl.config import Config, with_values
from deepagents_rl.envs.base import Prompt
from deepagents_rl.model.chat import ChatFormat
from deepagents_rl.model.decode import sequence
from deepagents_rl.model.decode.runner import ModelRunner, decoding
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.model.decode.scheduler import Scheduler
from deepagents_rl.model.hardware import find_hardware, memory_errors, release_freed_memory
from deepagents_rl.model.load import LocalModel, load_model
from deepagents_rl.model.locate import DEFAULT_MODELS, locate
from deepagents_rl.model.memory import describe, plan_memory
from deepagents_rl.records import Reply, Tokens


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

    @contextmanager
    def converse(self, jobs: Sequence[EpisodeJob]) -> Iterator[Sequence[Conversation]]:
        """One thread decodes for all the conversations, until they are closed or the context is left."""
        scheduler = Scheduler(self.patience_s)
        conversations = [_LocalConversation(self.local.chat, self.sampler(job), scheduler) for job in jobs]
        with memory_errors(), ThreadPoolExecutor(1, "decode") as thread:
            try:  # a Ctrl-C that came as the thread starts would leave it waiting for ever
                serving = thread.submit(self._serve, scheduler)
                serving.add_done_callback(lambda done: scheduler.stop(done.exception()))
                yield conversations
            finally:
                scheduler.stop()

    def _serve(self, scheduler: Scheduler) -> None:
        release_freed_memory()
        with self.decoding():
            ModelRunner(self.local.model, self.seconds).serve(scheduler)
        release_freed_memory()

    def decoding(self) -> AbstractContextManager[None]:
        """The model as the decoder runs it."""
        return decoding(self.local.model, self.merge)


class _LocalConversation(sequence.Sequence):
    """A sequence as its episode's thread uses it."""

    def __init__(self, chat: ChatFormat, sampler: Sampler, scheduler: Scheduler) -> None:
        super().__init__(chat, sampler)
        self._scheduler = scheduler
        scheduler.add(self)

    def reply(self, max_tokens: int) -> Reply:
        return self._scheduler.wait_for_turn(self, max_tokens)

    def close(self) -> Tokens | None:
        self._scheduler.close(self)
        return None if self.waiting else super().close()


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
