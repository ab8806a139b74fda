"""`bm25` names the file that matches the issue best, and `clues` the candidate that is listed with the most clues."""

from deepagents_rl.agent.policies.scripted import Turns
from deepagents_rl.envs.localize import LocalizeEnv
from deepagents_rl.envs.localize.candidates import CandidateFile
from deepagents_rl.records import Task


def bm25_turns(env: LocalizeEnv, task: Task) -> Turns:
    if candidates := env.candidates(task):
        yield _answer(env, candidates[0])


def clues_turns(env: LocalizeEnv, task: Task) -> Turns:
    """A tie goes to the better match."""
    if candidates := env.candidates(task):
        yield _answer(env, max(candidates, key=lambda candidate: candidate.clues))


def _answer(env: LocalizeEnv, chosen: CandidateFile) -> str:
    """Where it must be more exact, it adds the first name that the file defines and the issue mentions."""
    is_exact = chosen.names and env.config.env.localize.require_functions
    return f"{chosen.path}::{chosen.names[0]}" if is_exact else chosen.path
