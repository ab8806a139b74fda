"""`shell`: the model fixes an issue with one fenced `bash` block a turn."""

import shlex
from collections.abc import Mapping, Sequence
from functools import partial

from deepagents_rl.envs.agent import AgentEnv, AgentSession
from deepagents_rl.envs.base import CUT_OFF, Prompt, Session, Step
from deepagents_rl.envs.demonstrations import as_turns, plan_fix
from deepagents_rl.envs.prompts import worked_example as example
from deepagents_rl.errors import DarlError
from deepagents_rl.records import Message, Script, Task, ToolCall
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tools.parsing.fences import SHELLS, code_blocks, fenced

SYSTEM = (
    "Fix the issue with one ```bash block a turn, which runs at the repository's root. "
    "When it is fixed, answer without a block."
)
_PATTERN = example.BUG.replace("*", r"\*")
EXAMPLE = (
    Message(role="assistant", content=fenced(f"cat {example.PATH}")),
    Message(role="user", content=example.SOURCE),
    Message(role="assistant", content=fenced(f"sed -i 's/{_PATTERN}/{example.FIX}/' {example.PATH}")),
    Message(role="user", content="[no output]"),
    Message(role="assistant", content="Fixed."),
)


class ShellEnv(AgentEnv):
    """The task and the reward of `agent`, with shell commands in place of tool calls."""

    name = "shell"

    def prepare(self, task: Task) -> None:
        if not self.sandbox.can_execute:
            raise DarlError(f"The shell environment needs a sandbox to run commands in. {self.sandbox.explanation}")
        super().prepare(task)

    def start(self, workspace: Workspace) -> Session:
        return _Session(self, workspace, ["execute"])

    def demonstrate(self, task: Task) -> Script:
        plan = plan_fix(task, self.reference(task), can_test=self.can_test(task))._replace(outlines=[])
        command = partial(_command, {change.path: change.encoding for change in self.reference(task)})
        turns = as_turns(plan, self.config.env.max_turns, lambda calls: fenced("\n".join(map(command, calls))))
        return Script(instance_id=task.instance_id, turns=turns)


class _Session(AgentSession):
    system, example, reading_tool, forced_turn = SYSTEM, EXAMPLE, "cat", fenced("ls")

    def opening(self, system: str, example: Sequence[Message], note: str = "") -> Prompt:
        return super().opening(system, example, note).replace(tools=(), stop_texts=())

    def step(self, text: str, *, cut_off: bool = False, forced: bool = False) -> Step:
        blocks = code_blocks(text, cut_off=cut_off)
        commands = [block for block in blocks if block.language in SHELLS]
        if cut_off and commands and not commands[-1].closed:
            commands.pop()
        if not commands and cut_off:
            return CUT_OFF
        if not commands and all(block.language and block.closed for block in blocks):
            return Step(done=True)
        if len(commands) != 1 or not commands[0].closed or not commands[0].text.strip():
            self.unreadable += 1
            problem = f"Nothing was run. Write exactly one block, like this:\n{fenced('ls')}"
            if not all(block.closed for block in blocks):
                problem += "\nIt is unclear where yours ends. Close its quotes, heredocs and fence."
            return Step(observations=(problem,), role="user")
        call = ToolCall(name="execute", arguments={"command": commands[0].text})
        return Step(observations=(self.run(call, forced=forced),), role="user", calls=(call,))


def _command(encodings: Mapping[str, str], call: ToolCall) -> str:
    """A file tool's call as a command that does the same with any system's tools."""
    given = call.arguments
    path = given.get("file_path", "")
    match call.name:
        case "grep":
            return f"grep -rnIF --exclude-dir=.git {shlex.quote(given['pattern'])} . | head -n 20"
        case "read_file" if "offset" in given:
            return f"sed -n {given['offset'] + 1},{given['offset'] + given['limit']}p {shlex.quote(path)}"
        case "read_file":
            return f"cat {shlex.quote(path)}"
        case "write_file":
            content = _bytes(given["content"], encodings[path])
            return _python(path, f"p.parent.mkdir(parents=True, exist_ok=True)\np.write_bytes({content})")
        case "edit_file":
            old, new = (_bytes(given[key], encodings[path]) for key in ("old_string", "new_string"))
            return _python(path, f"p.write_bytes(p.read_bytes().replace({old}, {new}))")
    return given.get("command", "ls")


def _python(path: str, code: str) -> str:
    return f"python3 - <<'EOF'\nfrom pathlib import Path\np = Path({path!r})\n{code}\nEOF"


def _bytes(text: str, encoding: str) -> str:
    return repr(text.encode(encoding, errors="backslashreplace"))
