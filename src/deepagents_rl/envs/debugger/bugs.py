"""A task as a bug in one function, and a proposed function put in its place."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from deepagents_rl.envs.code.fixed_files import FixedFile
from deepagents_rl.envs.code.lines import replace_lines, rewrites, split_lines
from deepagents_rl.envs.code.symbols import FunctionSpan, changed_functions, outline

MAX_FIX_LINES = 1000
"""Comparing a proposal with the original is quadratic at worst."""

_DEFINITION = re.compile(r"([ \t]*+)(?:@\w|(?:async )?def \w)")
_NAME = re.compile(r"[ \t]*+(?:async )?def (\w++)")
_LINE_NUMBER = re.compile(r"^\d{1,7}+\|")


class Fix(NamedTuple):
    """A function put in place of its namesake: the reference fix, or one that the model proposed."""

    function: FunctionSpan
    lines: frozenset[int]
    """The 1-based lines of the original that it changes."""
    source: str
    """The whole file with the fix in it."""


@dataclass(frozen=True)
class Bug:
    """A task whose fix lies in one function of one file."""

    file: FixedFile
    functions: tuple[FunctionSpan, ...]
    """All the functions of the file."""
    reference: Fix
    fixed_code: str
    """The function as the reference fix leaves it."""


def find_bug(files: tuple[FixedFile, ...]) -> Bug | None:
    """None unless the fix changes the code of exactly one Python function."""
    if len(files) != 1 or not (file := files[0]).path.endswith(".py"):
        return None
    before, after = outline(file.before), outline(file.after)
    changed = changed_functions(file.before, file.after) or set()
    if before is None or after is None or len(changed) != 1:
        return None
    if [function.name for function in before.functions] != [function.name for function in after.functions]:
        return None
    lines = split_lines(file.after)
    for old, new in zip(before.functions, after.functions, strict=True):
        code = lines[new.first - 1 : new.last]
        # A property's getter and setter share a name.
        if old.name in changed and changed_functions((fix := _fit(file.before, old, code)).source, file.after) == set():
            return Bug(file, before.functions, fix, "\n".join(code))
    return None


def read_fix(bug: Bug, detail: str) -> Fix | str:
    """The file with the proposed function in place of its namesake, or what is wrong, in words for the model."""
    code, rest = _function_lines(detail)
    name = next((found[1] for line in code if (found := _NAME.match(line))), None)
    if name is None or len(code) > MAX_FIX_LINES:
        return f"DETAIL must be the complete fixed function, from its def line, in at most {MAX_FIX_LINES} lines."
    if any(map(_NAME.match, rest)):
        return "DETAIL holds more than one function, so it is unclear which is the fix. Give only that one."
    namesakes = [function for function in bug.functions if short_name(function) == name]
    if not namesakes:
        return f"{bug.file.path} has no function named {name}."
    original, written = split_lines(bug.file.before), {line.strip() for line in code}

    def overlap(function: FunctionSpan) -> float:
        own = {line.strip() for line in original[function.first - 1 : function.last]}
        return len(own & written) / len(own | written)

    function = max(namesakes, key=overlap)
    old = original[function.first - 1 : function.last]
    if _NAME.match(code[0]):  # the decorators stay unless others are given
        decorators = old[: next((index for index, line in enumerate(old) if _NAME.match(line)), 0)]
    else:
        decorators = []
    fix = _fit(bug.file.before, function, decorators + _indented(code, _indent(old[0])))
    changed = changed_functions(bug.file.before, fix.source)
    if changed is None:
        return "The function is not valid Python."
    return fix if changed else "That function's code is unchanged."


def short_name(function: FunctionSpan) -> str:
    return function.name.rpartition(".")[2]


def _fit(source: str, function: FunctionSpan, code: list[str]) -> Fix:
    span = range(function.first - 1, function.last)
    lines: set[int] = set()
    for old, _ in rewrites(split_lines(source)[span.start : span.stop], code):
        around = old or range(old.start - 1, old.start + 1)  # an insertion belongs to the lines on both sides
        lines.update(function.first + index for index in around if 0 <= index < len(span))
    return Fix(function, frozenset(lines), replace_lines(source, span, code))


def _function_lines(detail: str) -> tuple[list[str], list[str]]:
    """The first function in a text, without a fence, copied line numbers or prose; and the lines after it."""
    lines = [_LINE_NUMBER.sub("", line) for line in detail.split("\n")]
    start = next((index for index, line in enumerate(lines) if _DEFINITION.match(line)), len(lines))
    code: list[str] = []
    depth, named, quotes = len(_indent(lines[start])) if lines[start:] else 0, False, 0
    for line in lines[start:]:
        outdented = line.strip() and len(_indent(line)) <= depth and quotes % 2 == 0
        if named and outdented and not line.lstrip().startswith((")", "]", "}", "#")):
            break
        named = named or bool(_NAME.match(line))
        quotes += line.count('"""') + line.count("'''")
        code.append(line)
    while code and not code[-1].strip():
        code.pop()
    return code, lines[start + len(code) :]


def _indented(code: list[str], indent: str) -> list[str]:
    own = _indent(code[0])
    return [indent + line[len(own) :] if line.strip() and line.startswith(own) else line for line in code]


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]
