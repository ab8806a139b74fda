"""One episode's use of the tools: answering its calls, and keeping count of what it did and saw."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

from deepagents_rl.envs.base import Prompt, Step
from deepagents_rl.records import ToolCall
from deepagents_rl.sandbox import Workspace
from deepagents_rl.tools.parsing import format_call, parse_tool_calls
from deepagents_rl.tools.toolbox import Toolbox

CUT_OFF = Step(observations=("Your turn was cut off at the length limit. Be brief.",), role="user")

_WORD = re.compile(r"""'([^'\n]*+)'|"([^"\n]*+)"|([^\s'";|&<>()]++)""")
_LINE_NUMBER = re.compile(r"\s*+(?:[^\s:]*+:)??\d++[:\t -]")
_MOST_WORDS = 200
_MOST_FILES_NAMED = 200


class ToolUse:
    def __init__(self, workspace: Workspace, names: Sequence[str], max_chars: int) -> None:
        self.workspace = workspace
        self.toolbox = Toolbox(workspace, names=names, max_chars=max_chars)
        self.files = frozenset(workspace.files())
        """The repository's files at the start."""
        self.lines_read: dict[str, set[int]] = defaultdict(set)
        self.calls = self.edits = self.errors = self.unreadable = 0

    def offered_in(self, prompt: Prompt, *, force_first: bool) -> Prompt:
        first = format_call(ToolCall(name="ls", arguments={"path": "/"})) if force_first else None
        return prompt.replace(tools=tuple(self.toolbox.schemas), forced_turn=first, stop_texts=("<tool_response>",))

    def step(self, text: str, *, cut_off: bool, forced: bool) -> Step:
        """Run a turn's calls, with one observation for each attempt. A whole turn with no attempt is the last."""
        parsed = parse_tool_calls(text, self.toolbox.schemas, cut_off=cut_off)
        if not parsed.attempted:
            return CUT_OFF if cut_off else Step(done=True)
        self.unreadable += len(parsed.requests) - len(parsed.calls)
        observations = tuple(
            "\n".join(filter(None, (self.run(call, forced=forced) if call else "", printable(problem))))
            for call, problem in parsed.requests
        )
        return Step(observations=observations, calls=parsed.calls)

    def run(self, call: ToolCall, *, forced: bool = False) -> str:
        result = self.toolbox.call(call)
        if not forced:
            self.calls += 1
            self.errors += not result.ok
            self.edits += result.ok and call.name in ("edit_file", "write_file")
            if call.name == "execute":
                self._note_output(call.arguments["command"], result.text)
            elif call.name == "read_file" and result.path:
                first, last = result.lines or (1, 0)  # an outline opens the file, and shows no line
                self.lines_read[result.path].update(range(first, last + 1))
        return result.text

    def metrics(self) -> dict[str, float]:
        attempts = self.calls + self.unreadable
        rates = {"valid_call_rate": self.calls / attempts} if attempts else {}
        return rates | ({"tool_error_rate": self.errors / self.calls} if self.calls else {})

    def _note_output(self, command: str, output: str) -> None:
        """A command reads the files that it names, and of those the lines that come back in its output."""
        words = [repository_path("".join(parts), self.files) for parts in _WORD.findall(command)[:_MOST_WORDS]]
        named = {word for word in words if word in self.files}
        for pattern in {word for word in words if "*" in word and "/" in word and len(word) < 200}:
            named |= {path for path in self.files if fnmatchcase(path, pattern)}
        shown = {line.strip() for line in output.split("\n")}
        shown |= {line[found.end() :].strip() for line in shown if (found := _LINE_NUMBER.match(line))}
        for path in named if len(named) <= _MOST_FILES_NAMED else ():
            source = (self.workspace.original(path) or b"").decode(errors="replace")
            lines = [line.strip() for line in source.split("\n")]
            counts = Counter(lines)
            if seen := {n for n, line in enumerate(lines, 1) if line and counts[line] == 1 and line in shown}:
                self.lines_read[path] |= seen


def repository_path(path: str, files: frozenset[str]) -> str:
    """A path as `files` spells it, if it is one of them by any of the names that the tools accept."""
    bare = path.removeprefix("./").lstrip("/")
    return bare if bare in files else bare.removeprefix("testbed/").removeprefix("repo/")


def without_thinking(text: str) -> str:
    """What follows the model's thinking, which is nothing if that never ends."""
    head, closed, rest = text.partition("</think>")
    # The chat template may have written the opening tag. Inside a code block, a tag is only text.
    return rest if text.lstrip().startswith("<think>") or (closed and head.count("```") % 2 == 0) else text


def printable(text: str) -> str:
    """Without the lone surrogates that stand for undecodable bytes, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()
