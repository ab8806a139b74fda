"""`agent`: the model fixes an issue with the seven tools."""

from deepagents_rl.envs.base import Outcome, Session, Step
from deepagents_rl.envs.demonstrations import as_turns, plan_fix
from deepagents_rl.envs.prompts import worked_example as example
from deepagents_rl.envs.repository import RepairEnv
from deepagents_rl.envs.tool_use import ToolUse
from deepagents_rl.errors import InputError
from deepagents_rl.records import Message, Script, Task
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tools.parsing import format_call
from deepagents_rl.tools.schemas import TOOL_NAMES

SYSTEM = "Fix the issue with the tools: read the code, then edit it. When it is fixed, answer without a tool call."
EXAMPLE = (
    *example.READING,
    *example.exchange(
        "edit_file", f"Edited {example.PATH}.", file_path=example.PATH, old_string=example.BUG, new_string=example.FIX
    ),
    Message(role="assistant", content="Fixed."),
)


class AgentEnv(RepairEnv):
    name = "agent"

    def start(self, workspace: Workspace) -> Session:
        return _Session(self, workspace)

    def demonstrate(self, task: Task) -> Script:
        plan = plan_fix(task, self.reference(task), can_test=self.can_test(task))
        if not self.sandbox.can_run(task) and any(call.name == "execute" for call in plan.edits):
            raise InputError(f"{task.instance_id}: its fix deletes a file, which needs `execute`. Leave the task out.")
        turns = as_turns(plan, self.config.env.max_turns, lambda calls: "\n".join(map(format_call, calls)))
        return Script(instance_id=task.instance_id, turns=turns)


class _Session:
    def __init__(self, env: AgentEnv, workspace: Workspace) -> None:
        self.env, task, settings = env, workspace.task, env.config.env
        names = [name for name in TOOL_NAMES if name != "execute" or env.sandbox.can_run(task)]
        self.tools = ToolUse(workspace, names, settings.max_observation_chars)
        opening = env.opening(SYSTEM, EXAMPLE, task, self.tools.files, env.note_on_tests(task))
        self.prompt = self.tools.offered_in(opening, force_first=settings.force_first_tool)

    def step(self, text: str, *, cut_off: bool = False, forced: bool = False) -> Step:
        return self.tools.step(text, cut_off=cut_off, forced=forced)

    def finish(self) -> Outcome:
        return self.env.outcome(self.tools)
