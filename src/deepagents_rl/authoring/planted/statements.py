"""The problem statement of a made task: the symptom, and as much of the place as the hint level allows."""

import re
from typing import Literal

from deepagents_rl.authoring.planted.bugs import Bug
from deepagents_rl.authoring.planted.hiding import quotes_bug
from deepagents_rl.authoring.planted.trials import Failure, Planted

Hint = Literal["symptom", "file", "function"]

_MAX_TEST_LINES = 30
_MAX_ERROR_LINES = 6
_MAX_LINE_CHARS = 200


def symptom(bug: Bug, planted: Planted) -> str:
    """The shortest test that fails, and its error. There is no traceback, since it would show the faulty line."""
    failure = min(planted.failures, key=lambda failure: (quotes_bug(failure.source, bug), len(failure.source)))
    others = len(planted.failures) - 1
    more = f", as {'does' if others == 1 else 'do'} {others} more" if others else ""
    parts = [f"The test `{failure.test[:_MAX_LINE_CHARS]}` fails{more}."]
    if not quotes_bug(failure.source, bug) and failure.source.count("\n") <= _MAX_TEST_LINES:
        parts.append(_fenced(failure.source, "python"))
    if error := _error(failure, bug):
        parts.append("It fails with:\n" + _fenced(error))
    return "\n\n".join(parts)


def statement(described: str, bug: Bug, hint: Hint) -> str:
    """The whole statement, from a description of the symptom."""
    bugs = "a bug" if len(bug.edits) == 1 else "two bugs"
    functions = " and ".join(f"`{function}`" for function in bug.functions)
    place = {"symptom": "the code", "file": bug.file.path, "function": f"{functions} in {bug.file.path}"}[hint]
    return f"There {'is' if len(bug.edits) == 1 else 'are'} {bugs} in {place}. {described}"


def _error(failure: Failure, bug: Bug) -> str:
    lines = [line[:_MAX_LINE_CHARS] for line in failure.error.splitlines()[:_MAX_ERROR_LINES]]
    error = "\n".join(lines).strip()
    if not quotes_bug(error, bug):
        return error
    kind = re.match(r"[\w.]+(?=:)", error)
    return kind[0] if kind else ""


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
