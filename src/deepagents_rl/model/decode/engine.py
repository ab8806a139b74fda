"""The decoder's thread: the scheduler picks a batch, the model runner samples its tokens, and so on."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from deepagents_rl.model.chat import ChatFormat
from deepagents_rl.model.decode.runner import ModelRunner, decoding
from deepagents_rl.model.decode.sampler import Sampler
from deepagents_rl.model.decode.scheduler import Batch, Scheduler
from deepagents_rl.model.decode.sequence import Sequence
from deepagents_rl.model.hardware import memory_errors, release_freed_memory
from deepagents_rl.model.load import LocalModel
from deepagents_rl.records import Reply, Tokens


class LocalConversation(Sequence):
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


@contextmanager
def decode_together(
    local: LocalModel, samplers: Iterable[Sampler], *, merge: bool, patience_s: float, seconds: dict[str, float]
) -> Iterator[list[LocalConversation]]:
    """One conversation for each sampler, all answered by one thread until they are closed or the context is left."""
    scheduler = Scheduler(patience_s)
    conversations = [LocalConversation(local.chat, sampler, scheduler) for sampler in samplers]

    def serve() -> None:
        release_freed_memory()
        with decoding(local.model, merge):
            _run_steps(scheduler, ModelRunner(local.model, seconds))
        release_freed_memory()

    with memory_errors(), ThreadPoolExecutor(1, "decode") as thread:
        try:  # a Ctrl-C that came as the thread starts would leave it waiting for ever
            thread.submit(serve).add_done_callback(lambda done: scheduler.stop(done.exception()))
            yield conversations
        finally:
            scheduler.stop()


def _run_steps(scheduler: Scheduler, runner: ModelRunner) -> None:
    def next_batch() -> Batch | None:
        with runner.timed("tools"):
            return scheduler.schedule()

    if batch := next_batch():
        runner.start(batch.slots)
    while batch:
        scheduler.accept(batch, runner.run(batch))
        batch = next_batch()
