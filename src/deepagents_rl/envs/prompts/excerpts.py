"""Choosing the lines of long files that a prompt has room for."""

import math
import random
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from deepagents_rl.config.environment import EnvConfig
from deepagents_rl.records import Message

_PIECE = re.compile(r"[A-Za-z]{1,6}|\n[ \t]*|[!-/:-@\[-`{-~]{1,2}|\S")
_HEADROOM = 1.2
"""SmolLM2, whose vocabulary is small, took up to 1.16 tokens a piece on SWE-bench's issues and patches."""
_MARKUP = 8
"""Tokens that a chat template puts around a message."""
_MARGIN = 3
"""Lines that are always shown on each side of a needed span."""


def token_bound(text: str) -> int:
    """A guess at a text's tokens that errs high, for environments, which have no tokenizer."""
    return math.ceil(_HEADROOM * max(_PIECE.subn("", text)[1], len(text) * 0.3))


def prompt_bound(messages: Iterable[Message]) -> int:
    return sum(token_bound(message.content) + _MARKUP for message in messages) + _MARKUP


def prompt_budget(limits: EnvConfig) -> int:
    """Tokens that a prompt may take and still leave the episode a full turn."""
    return min(limits.max_prompt_tokens, max(limits.max_episode_tokens - limits.max_turn_tokens, 1))


def room_beside(issue: str, room: int) -> int:
    """The tokens left for files. The loop cuts a longer issue to what they leave."""
    return room - min(token_bound(issue), room * 2 // 5)


def choose_windows(
    files: Mapping[str, Sequence[str]],
    needed: Mapping[str, Sequence[range]],
    budget: int,
    seed: str,
    within: Mapping[str, Container[int]] | None = None,
) -> dict[str, list[range]]:
    """Runs of lines that hold every needed span, and as much around them as `budget` tokens allow.

    Each span lies at a random depth in its run: always in the middle, it would give the bug away.
    Of a file in `within`, no other lines are added.
    """
    chance = random.Random(seed)
    shown: dict[str, set[int]] = {path: set() for path in files}
    growing = []
    for path, spans in needed.items():
        allowed = (within or {}).get(path, range(len(files[path]))).__contains__
        for span in spans:
            start, stop = max(span.start - _MARGIN, 0), min(span.stop + _MARGIN, len(files[path]))
            shown[path].update(span, filter(allowed, range(start, stop)))
            growing.append((path, filter(allowed, _outwards(start, stop, len(files[path]), chance.random()))))
    budget -= sum(token_bound(f"\n{files[path][line]}") for path in files for line in shown[path])
    budget -= token_bound(_gap(1000)) * (len(growing) + len(files))
    while growing:
        still_growing = []
        for path, lines in growing:
            line = next((line for line in lines if line not in shown[path]), None)
            if line is not None and (cost := token_bound(f"\n{files[path][line]}")) <= budget:
                budget -= cost
                shown[path].add(line)
                still_growing.append((path, lines))
        growing = still_growing
    return {path: _runs(lines) for path, lines in shown.items()}


def excerpt(lines: Sequence[str], windows: Sequence[range], part: Collection[int] = ()) -> str:
    """The windows' lines, with a marker for each gap. If they are taken from a `part`, none stands outside that."""
    parts, position, end = [], min(part, default=0), max(part, default=len(lines) - 1) + 1
    for window in (*windows, range(end, end)):
        if window.start > position:
            parts.append(_gap(window.start - position))
        parts.extend(lines[window.start : window.stop])
        position = window.stop
    return "\n".join(parts).removesuffix("\n")


def _gap(length: int) -> str:
    return f"[... {length} lines not shown ...]"


def _outwards(start: int, stop: int, length: int, share_above: float) -> Iterator[int]:
    above = below = 0
    while start - above > 0 or stop + below < length:
        if stop + below == length or (start - above > 0 and above < share_above * (above + below + 1)):
            above += 1
            yield start - above
        else:
            below += 1
            yield stop + below - 1


def _runs(lines: set[int]) -> list[range]:
    runs = ([line for _, line in run] for _, run in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0]))
    return [range(run[0], run[-1] + 1) for run in runs]
