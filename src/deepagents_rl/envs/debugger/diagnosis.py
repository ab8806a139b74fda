"""How well a statement names the bug and its place.

Each measure is corrected for chance: naming every candidate earns what naming none does, if any is wrong.
"""

import builtins
import keyword
import re
from collections.abc import Iterable, Set
from typing import TypeVar

from deepagents_rl.envs.code.lines import rewrites, split_lines
from deepagents_rl.envs.code.symbols import outline
from deepagents_rl.envs.debugger.bugs import Bug, Fix, short_name
from deepagents_rl.envs.debugger.turns import CITATION, Statement, line_spans

T = TypeVar("T")

_TERM = re.compile(
    r"[^\W\d]\w*+|\d++(?:\.\d++)?|[<>=!+*/%&|^-]?=|//|\*\*|<<|>>|[<>+*/%&|^~]|(?<![A-Za-z])-(?![A-Za-z])"
)
_QUOTED = re.compile(r"`([^`\n]++)`")
_COMMENT = re.compile(r"(?:^|\s)# .*")
_GRAMMAR = frozenset(keyword.kwlist) - {"None", "True", "False", "break", "continue", "finally", "raise", "yield"}
_ENGLISH = (
    "a an the it its this that these they of to by at on so than then when where which because but be are was has "
    "have does do should must instead uses use used only never also"
)
_FILLER = _GRAMMAR | frozenset(_ENGLISH.split())
_NEUTRAL = frozenset({"self", "cls", "="})
_FEWEST_WORDS = 4
_SHORTEST_PASTE = 12
_MOST_TERMS = 15
"""Distinct words, filler aside, that one idea takes. Past this a hypothesis is a list of guesses."""


def hypothesis_score(bug: Bug, hypothesis: str) -> float:
    """Whether the hypothesis names what the fix changes, and little else of the code."""
    text = CITATION.sub(" ", hypothesis)
    names = {part for function in bug.functions for part in function.name.split(".")}
    involved, decoys = _involved(bug), _function_terms(bug)
    neutral = _NEUTRAL | (names - involved)
    # `or` and `not` are English too, so they name code only in backticks.
    words = (_terms([text]) - _FILLER) | _terms(_QUOTED.findall(text))
    code = involved | decoys | set(dir(builtins))
    named = {word for word in words - neutral if word in code or not word.isalpha()}
    if len(text.split()) < _FEWEST_WORDS or not named:
        return 0.0
    coverage = min(1.0, len(named & involved) / min(2, len(involved) or 1))
    brevity = min(1.0, _MOST_TERMS / len(words)) ** 2
    score = _lift(named, involved, (involved | decoys) - neutral) * coverage * brevity
    brought = involved - _changed_terms(bug)[0]
    if decoys - neutral <= involved and not brought & named:
        # In a one-line function no term is wrong. Insight is naming what the fix brings in, or else choosing few.
        score *= (0.25 if brought else 1) * (1 - max(len(named & decoys) - 2, 0) / max(len(decoys - neutral) - 2, 1))
    return score / 2 ** _lines_pasted(bug, hypothesis)


def localization_score(bug: Bug, statement: Statement, fix: Fix | None) -> float:
    """Half for the function and half for the line. A fix stands for its function, and for lines if none is cited."""
    text = f"{statement.observation}\n{statement.hypothesis}"
    spans = {span for citation in CITATION.finditer(text) for span in line_spans(citation[0])}
    lines = _covered(spans, bug.file.before.count("\n") + 1)
    if fix:
        functions = {fix.function}
        lines = lines or set(fix.lines)
    else:
        words = _terms([text])
        functions = {
            function
            for function in bug.functions
            if short_name(function) in words or not lines.isdisjoint(range(function.first, function.last + 1))
        }
    target = bug.reference.function
    function_score = _lift(functions, {target}, set(bug.functions))
    line_score = _lift(lines, bug.reference.lines, set(range(target.first, target.last + 1)))
    return (function_score + line_score) / 2


def describe_bug(bug: Bug) -> str:
    """A hypothesis written from the reference fix."""
    removed, added = _changed_terms(bug)
    involved = _involved(bug)
    groups = (removed - added, added - removed, removed & added)
    gone, new, kept = (_listed(terms & involved) for terms in groups)
    place, near = f"Line {min(bug.reference.lines)}", f", in the code with {kept}" if kept else ""
    if gone and new:
        return f"{place} has {gone} where it needs {new}{near}."
    if gone or new:
        return f"{place} {'should not have' if gone else 'is missing'} {gone or new}{near}."
    return f"{place} has the right parts in the wrong arrangement{near}."


def _listed(terms: Set[str]) -> str:
    """The two longest, which say the most."""
    return " and ".join(f"`{term}`" for term in sorted(terms, key=lambda term: (-len(term), term))[:2])


def _lift(claimed: Set[T], true: Set[T], candidates: Set[T]) -> float:
    """The claim's precision, from 0 for that of a blind guess among the candidates to 1."""
    if not claimed:
        return 0.0
    precision, chance = len(claimed & true) / len(claimed), len(true) / max(len(candidates | true), 1)
    return precision if chance == 1 else max(0.0, (precision - chance) / (1 - chance))


def _lines_pasted(bug: Bug, text: str) -> int:
    """The function's sound lines that a text holds whole."""
    function, lines = bug.reference.function, split_lines(bug.file.before)
    sound = {lines[n - 1].strip() for n in range(function.first, function.last + 1) if n not in bug.reference.lines}
    return min(sum(len(line) >= _SHORTEST_PASTE and line in text for line in sound), 10)


def _covered(spans: Iterable[range], last: int) -> set[int]:
    lines: set[int] = set()
    reached = 1
    for span in sorted(spans, key=lambda span: span.start):
        lines.update(range(max(span.start, reached), min(span.stop, last + 1)))
        reached = max(reached, span.stop)
    return lines


def _terms(lines: Iterable[str]) -> set[str]:
    return {term for line in lines for term in _TERM.findall(line)}


def _code_lines(source: str) -> list[str]:
    """The lines with docstrings and comments blanked."""
    found = outline(source)
    prose = found.docstring_lines if found else ()
    return ["" if number in prose else _COMMENT.sub("", line) for number, line in enumerate(split_lines(source), 1)]


def _function_terms(bug: Bug) -> set[str]:
    function = bug.reference.function
    return _terms(_code_lines(bug.file.before)[function.first - 1 : function.last]) - _FILLER


def _changed_terms(bug: Bug) -> tuple[set[str], set[str]]:
    before, after = _code_lines(bug.file.before), _code_lines(bug.reference.source)
    found = rewrites(before, after)
    return _terms(before[i] for old, _ in found for i in old), _terms(after[i] for _, new in found for i in new)


def _involved(bug: Bug) -> set[str]:
    """The terms of the changed lines. A keyword counts only if the fix adds or removes it."""
    removed, added = _changed_terms(bug)
    return (((removed | added) - _FILLER) | (removed ^ added)) - _NEUTRAL
