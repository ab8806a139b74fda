"""An environment and a reward of your own. docs/extending.md has the commands that run them."""

from contextlib import nullcontext

from deepagents_rl.envs import Environment, Outcome, Prompt, Score, Step
from deepagents_rl.records import Message, Script
from deepagents_rl.tasks.patches import parse_patch


class GuessFile(Environment):
    def open(self, task):
        return nullcontext(Guess(task))

    def score(self, task, outcome, verdict):
        return Score(reward=outcome.evidence["right"], resolved=outcome.evidence["right"] == 1)

    def demonstrate(self, task):
        return Script(instance_id=task.instance_id, turns=[parse_patch(task.patch)[0].path])


class Guess:
    def __init__(self, task):
        self.prompt = Prompt(messages=[Message(role="user", content=f"{task.problem_statement}\nName the file.")])
        self.files, self.answer = {file.path for file in parse_patch(task.patch)}, ""

    def step(self, text, *, cut_off=False, forced=False):
        self.answer = text.strip()
        return Step(done=True)

    def finish(self):
        return Outcome(evidence={"right": float(self.answer in self.files)})


def brief(task, episode):  # scaled, so that a try never earns less than doing nothing
    return episode.reward * 0.99 ** len(episode.turns)
