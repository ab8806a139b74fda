"""A demonstration for each task: the demonstrator's in `agent`, `shell` and `localize`, or the environment's own."""

import random
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from deepagents_rl.agent.loop import seed_of
from deepagents_rl.authoring.parallel import in_order
from deepagents_rl.demos.demonstration import Demonstration
from deepagents_rl.demos.scripted import issue
from deepagents_rl.demos.scripted.codebase import Codebase
from deepagents_rl.demos.scripted.explorer import Explorer
from deepagents_rl.demos.scripted.honesty import second_sight
from deepagents_rl.demos.scripted.moves import Move, Moves, NoDemonstration, NotReproduced
from deepagents_rl.demos.scripted.playing import Player
from deepagents_rl.demos.scripted.solving import Repair, localize
from deepagents_rl.envs.agent import AgentEnv
from deepagents_rl.envs.base import Environment
from deepagents_rl.envs.localize import LocalizeEnv
from deepagents_rl.envs.localize.answers import files_to_change
from deepagents_rl.envs.prompts.worked_example import TURNS_WITH_RUNS
from deepagents_rl.envs.shell import ShellEnv
from deepagents_rl.errors import Fault, InputError
from deepagents_rl.records import Task

WRONG_TURNS = 0.3
"""The share of demonstrations that take a wrong turn, where the task and the limits leave room for one."""
_AT_ONCE = 4
_EXAMPLES_TRIED = 2
_DOCUMENT = re.compile(r".*\.(?:md|rst)|(?:.*/)?(?:CHANGE|HISTORY|NEWS|AUTHORS)\w*(?:\.txt)?")


def scripted_demonstrations(
    env: Environment, tasks: Iterable[Task], *, seed: int = 0, skipped: dict[str, str] | None = None
) -> Iterator[Demonstration]:
    """At most one for each task, in order, and always the same one for a task and a seed.

    The tasks that get none are added to `skipped`, each with the reason.
    """

    def make(task: Task) -> Demonstration | str:
        try:
            env.prepare(task)
            return _demonstrate(env, task, seed)
        except (NoDemonstration, InputError, Fault) as error:
            return str(error).removeprefix(f"{task.instance_id}: ")

    waiting = iter(tasks)
    while batch := list(islice(waiting, _AT_ONCE)):
        results = list(in_order(make, batch, len(batch), env.sandbox))  # none runs on once the caller has enough
        for task, result in zip(batch, results, strict=True):
            if isinstance(result, Demonstration):
                yield result
            elif skipped is not None:
                skipped[task.instance_id] = result


def _demonstrate(env: Environment, task: Task, seed: int) -> Demonstration:
    strays = random.Random(seed_of(seed, task.instance_id)).random() < WRONG_TURNS
    if isinstance(env, AgentEnv) and type(env).demonstrate is AgentEnv.demonstrate:
        return _repair(env, task, strays)
    if isinstance(env, LocalizeEnv) and type(env).demonstrate is LocalizeEnv.demonstrate:
        return _localize(env, task, strays)
    turns = env.demonstrate(task).turns
    return Player(env, task, lambda _: _reciting(turns)).play()


def _reciting(turns: Iterable[str]) -> Moves:
    for turn in turns:
        yield Move(None, turn)


def _repair(env: AgentEnv, task: Task, strays: bool) -> Demonstration:
    env.fixing_calls(task)  # refuses a fix that the tools cannot make
    reference = env.reference(task)
    fix = [change for change in reference if not _DOCUMENT.fullmatch(change.path)] or reference
    code = Codebase(task, reference)

    def player(example: str | None, strays: bool) -> Player:
        def moves(shown: str) -> Moves:
            return Repair(
                Explorer(code, shown, in_shell=isinstance(env, ShellEnv), strays=strays), fix, example
            ).moves()

        return Player(env, task, moves, partial(env.write_turn, task))

    runs = env.can_test(task) and env.config.env.max_turns >= TURNS_WITH_RUNS
    examples = issue.examples(task.problem_statement, code.files, code.named) if runs else ()
    for example in islice(dict.fromkeys(examples), _EXAMPLES_TRIED):
        with suppress(NotReproduced):
            return _honest(partial(player, example), strays)
    return _honest(partial(player, None), strays)


def _localize(env: LocalizeEnv, task: Task, strays: bool) -> Demonstration:
    reference, wanted = env.reference(task), files_to_change(task)[0]
    fix = [change for change in reference if change.path in wanted and change.before]
    if len(fix) < len(wanted):
        raise NoDemonstration("the answer is a file that cannot be read, as it is new, empty or not text")
    if env.config.env.only_chooses:
        return _choose(env, task, wanted)
    code, answer = Codebase(task, reference), env.answer(task)

    def player(strays: bool) -> Player:
        return Player(env, task, lambda shown: localize(Explorer(code, shown, strays=strays), fix, answer))

    return _honest(player, strays)


def _choose(env: LocalizeEnv, task: Task, wanted: set[str]) -> Demonstration:
    """The right files among the candidates. It has read none, so it names no function."""
    answer = "\n".join(found.path for found in env.candidates(task) if found.path in wanted)
    if not answer:
        raise NoDemonstration("no file of the fix is among the candidates")
    return Player(env, task, lambda _: _reciting([answer])).play()


def _honest(player_for: Callable[[bool], Player], strays: bool) -> Demonstration:
    """Play and check. If a wrong turn may be why that failed, play again without it."""
    player = player_for(strays)
    try:
        demonstration = player.play()
    except NoDemonstration:
        if not player.wrong:
            raise
        return _honest(player_for, strays=False)
    if problem := second_sight(demonstration):
        raise NoDemonstration(f"it failed the check for second sight ({problem})")
    return demonstration
