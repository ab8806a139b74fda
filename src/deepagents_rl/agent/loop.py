"""The one episode loop. Training, evaluation, replay and `solve` differ only in the policy."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from deepagents_rl.agent.budget import cut_together, fit_prompt
from deepagents_rl.agent.policy import Conversation, Job, Policy
from deepagents_rl.envs.base import Environment, Outcome, Prompt, Session
from deepagents_rl.errors import DarlError
from deepagents_rl.records import Episode, Record, Reply, Stop, Tokens, Turn

_TURN_RESERVE = 48
"""Tokens kept free after an observation, for the template's markup and the start of a turn."""

TurnListener = Callable[[Job, Turn], None]


class Attempt(Record):
    """A played episode that is not scored yet. It has no outcome if it ended in a fault."""

    episode: Episode
    outcome: Outcome | None
    tokens: Tokens | None


def play(
    env: Environment, policy: Policy, jobs: Sequence[Job], on_turn: TurnListener | None = None
) -> Iterator[Attempt]:
    """Play the jobs, a batch at a time and each on its own thread, and give their attempts in order."""
    for start in range(0, len(jobs), policy.batch_size):
        batch = jobs[start : start + policy.batch_size]
        with ThreadPoolExecutor(len(batch), "episode") as pool, policy.converse(batch) as conversations:
            running = [
                pool.submit(_Play(env, policy, job, conversation, on_turn).run)
                for job, conversation in zip(batch, conversations, strict=True)
            ]
            try:
                attempts = [episode.result() for episode in running]
            except BaseException:
                env.sandbox.interrupt()
                raise
        yield from attempts


class _Play:
    """One episode."""

    def __init__(
        self, env: Environment, policy: Policy, job: Job, conversation: Conversation, on_turn: TurnListener | None
    ) -> None:
        self.env, self.policy, self.job = env, policy, job
        self.conversation, self.on_turn = conversation, on_turn
        self.limits = env.config.env
        self.max_tokens = min(self.limits.max_episode_tokens, policy.context_length or 2**31)
        self.prompt = Prompt(messages=())
        self.turns: list[Turn] = []

    def run(self) -> Attempt:
        started_at, outcome, error = time.time(), None, None
        try:
            with self.env.open(self.job.task) as session:
                stop = self._converse(session)
                self.conversation.close()  # before the diff is taken, which the rest of the batch need not wait for
                outcome = session.finish()
        except (DarlError, OSError) as fault:
            stop, outcome, error = Stop.FAULT, None, str(fault)
        finally:
            tokens = self.conversation.close()
        episode = Episode(
            instance_id=self.job.task.instance_id,
            env=self.env.name,
            stop=stop,
            reward=None,
            turns=tuple(self.turns),
            prompt=self.prompt.messages,
            tools=self.prompt.tools,
            error=error,
            started_at=started_at,
            group=self.job.group,
            sample=self.job.sample,
        )
        return Attempt(episode=episode, outcome=outcome, tokens=tokens)

    def _converse(self, session: Session) -> Stop:
        budget = min(self.limits.max_prompt_tokens, self.max_tokens - _TURN_RESERVE)
        self.prompt = fit_prompt(session.prompt, budget, self.policy.count, self.policy.measure)
        self.conversation.begin(self.prompt)
        if self.prompt.forced_turn is not None:
            self.conversation.force(self.prompt.forced_turn)
            self._act(session, Reply(self.prompt.forced_turn, 0), forced=True)
            self.conversation.observe(self.turns[-1].shown())
        for turn in range(self.limits.max_turns):
            if turn:
                self.conversation.observe(self.turns[-1].shown())
            if (room := self._room()) <= 0:
                return Stop.MAX_TOKENS
            started = time.monotonic()
            reply = self.conversation.reply(min(self.limits.max_turn_tokens, room))
            if reply is None:  # a server may report a full context only when it is asked
                return Stop.FINISHED if self._room() > 0 else Stop.MAX_TOKENS
            if self._act(session, reply, model_seconds=time.monotonic() - started):
                return Stop.FINISHED
        return Stop.MAX_TURNS

    def _act(self, session: Session, reply: Reply, *, forced: bool = False, model_seconds: float = 0.0) -> bool:
        """Let the environment answer one turn, and say whether that ended the episode."""
        started = time.monotonic()
        step = session.step(reply.text, cut_off=reply.cut_off, forced=forced)
        budget = min(self.limits.max_observation_tokens, self._room() - _TURN_RESERVE)
        observations = cut_together(step.observations, budget, self.policy.count)
        turn = Turn(
            text=reply.text,
            calls=step.calls,
            observation="\n".join(observations),
            replies=tuple(map(len, observations)),
            reply_role=step.role,
            cut_off=reply.cut_off,
            forced=forced,
            input_tokens=self.conversation.length - reply.n_tokens,
            output_tokens=reply.n_tokens,
            model_seconds=model_seconds,
            tool_seconds=time.monotonic() - started,
        )
        self.turns.append(turn)
        if self.on_turn:
            self.on_turn(self.job, turn)
        return step.done

    def _room(self) -> int:
        return self.max_tokens - self.conversation.length
