"""The policy that runs a model in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from deepagents_rl.agent.policy import Conversation, Job
from deepagents_rl.config import Config, with_values
from deepagents_rl.envs.base import Prompt
from deepagents_rl.model.decode.engine import Engine, decoding
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.model.hardware import find_hardware, memory_errors, release_freed_memory
from deepagents_rl.model.load import LocalModel, load_model
from deepagents_rl.model.locate import DEFAULT_MODELS, locate
from deepagents_rl.model.memory import describe, plan_memory


class LocalPolicy:
    def __init__(self, local: LocalModel) -> None:
        self.local = local
        self.batch_size, self.merge = local.plan.decode_rows, local.plan.merge
        self.context_length: int | None = getattr(local.model.config, "max_position_embeddings", None)
        self.seconds: dict[str, float] = defaultdict(float)
        """Time spent in `prefill`, in `decode` and waiting for `tools`. The caller may clear it."""
        # On a CPU, tools use the cores that decoding would, so waiting for them costs little.
        self.patience_s = 0.05 if local.device.type == "cuda" else 2.0

    def count(self, text: str) -> int:
        return len(self.local.chat.encode(text))

    def measure(self, prompt: Prompt) -> int:
        return len(self.local.chat.opening(prompt))

    def sampler(self, job: Job) -> Sampler:
        return Sampler(self.local.device, job.seed, job.temperature, job.top_p)

    def shrink(self) -> bool:
        """Use less memory from now on, if that is still possible."""
        if self.batch_size == 1 and not self.merge:
            return False
        self.batch_size, self.merge = max(self.batch_size // 2, 1), self.merge and self.batch_size > 4
        return True

    @contextmanager
    def converse(self, jobs: Sequence[Job]) -> Iterator[Sequence[Conversation]]:
        samplers = [self.sampler(job) for job in jobs]
        engine = Engine(self.local.model, self.local.chat, samplers, self.patience_s, self.seconds)
        with memory_errors(), ThreadPoolExecutor(1, "decode") as thread:
            try:  # a Ctrl-C that came as the thread starts would leave it waiting for ever
                serving = thread.submit(self._serve, engine)
                serving.add_done_callback(lambda done: engine.stop(done.exception()))
                yield engine.rows
            finally:
                engine.stop()

    def _serve(self, engine: Engine) -> None:
        release_freed_memory()
        with self.decoding():
            engine.serve()
        release_freed_memory()

    def decoding(self) -> AbstractContextManager[None]:
        """The model as the engine runs it."""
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
