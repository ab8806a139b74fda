"""Playing written turns through the real loop, sandbox and grader, in this process."""

from functools import cache

from deepagents_rl.agent.loop import run_episodes
from deepagents_rl.agent.policies.scripted import ScriptedPolicy
from deepagents_rl.config import load_config
from deepagents_rl.envs import make_env
from deepagents_rl.grading import open_grader
from deepagents_rl.records import Script, ToolCall, Verdict
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tools.parsing import format_call
from tests.tasks.factory import make_task


@cache
def sandbox():
    """Shared, as each new one probes the machine."""
    return Sandbox(load_config().sandbox)


def environment(*overrides):
    return make_env(load_config(overrides=overrides), sandbox())


def call(name, **arguments):
    return format_call(ToolCall(name=name, arguments=arguments))


def play(env, tasks, scripts, grader=None):
    """One episode for each Script. The grader is the real one unless another is given."""
    policy = ScriptedPolicy(scripts)
    if grader or not env.needs_grader:
        return run_episodes(env, policy, grader, policy.jobs(tasks))
    with open_grader(env.config.grader, env.sandbox, None) as real:
        return run_episodes(env, policy, real, policy.jobs(tasks))


def play_turns(env, task, *tries, grader=None):
    """One episode on `task` for each list of turns."""
    return play(env, [task], [Script(instance_id=task.instance_id, turns=turns) for turns in tries], grader)


class Failing:
    """Stands in for the tests where a test knows that no patch of its own passes any."""

    def __init__(self):
        self.patches = []

    def grade(self, submissions):
        self.patches += [patch for _, patch in submissions]
        return [Verdict.failed(task.instance_id, "") for task, _ in submissions]


def calc_task(folder, **changes):
    """`add` in calc.py subtracts, among three other modules and a test."""
    others = {f"pkg/{name}.py": f"def {name}(x):\n    return x\n" for name in ("one", "two", "three")}
    return make_task(folder, others | {"README.md": "# calc\n", "tests/test_old.py": "import calc\n"}, **changes)
