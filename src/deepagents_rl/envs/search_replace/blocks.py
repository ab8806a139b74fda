"""Reading, applying and writing SEARCH/REPLACE blocks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from deepagents_rl.envs.code.lines import replace_lines, rewrites, split_lines

MAX_BLOCKS = 256
"""Each block costs a pass over its file."""

_OPENING = re.compile(r"^(<{7,}+) ?SEARCH[ \t]*+$", re.MULTILINE)
_STRAY_MARKER = re.compile(r"\s*+(?:<{3,}+ ?SEARCH|>{3,}+ ?REPLACE)")


class Failure(StrEnum):
    """Why an answer could not be applied. The value is stored as the episode's `failure`."""

    LENGTH_CUTOFF = "length_cutoff"
    NO_THINK_TAGS = "no_think_tags"
    MALFORMED_THINK_TAGS = "malformed_think_tags"
    NO_PATCH_CONTENT = "no_patch_content"
    PATCH_PARSING_FAILED = "patch_parsing_failed"
    AMBIGUOUS_DIVIDER = "ambiguous_divider"
    SEARCH_NOT_FOUND = "search_not_found"


class EditBlock(NamedTuple):
    """One edit: the lines to look for in a file, and those to put in their place."""

    path: str
    search: tuple[str, ...]
    replace: tuple[str, ...]


def parse_answer(text: str, *, require_think: bool) -> list[EditBlock] | Failure:
    """The blocks that follow the thinking. Drafts inside `<think>` are not part of the answer."""
    text = text.replace("\r\n", "\n")
    first_block = _OPENING.search(text)
    preamble = text[: first_block.start()] if first_block else text
    # Some chat templates write the opening tag themselves, and a tag inside a block is code.
    closing = text.find("</think>") if "<think>" in preamble or "</think>" in preamble else -1
    thinking, answer = (text[:closing], text[closing + len("</think>") :]) if closing >= 0 else ("", text)
    blocks, prose = _read_blocks(iter(answer.split("\n")))
    if require_think:
        stray_tags = any("<think>" in line or "</think>" in line for line in prose)
        if closing < 0 and not stray_tags:
            return Failure.NO_THINK_TAGS
        if stray_tags or thinking.count("<think>") != 1 or not thinking.partition("<think>")[2].strip():
            return Failure.MALFORMED_THINK_TAGS
    if isinstance(blocks, Failure):
        return blocks
    if len(blocks) > MAX_BLOCKS or any(map(_STRAY_MARKER.match, prose)):
        return Failure.PATCH_PARSING_FAILED
    return blocks or Failure.NO_PATCH_CONTENT


def apply_blocks(
    files: Mapping[str, str], blocks: Sequence[EditBlock], shown: Mapping[str, Sequence[range]] | None = None
) -> dict[str, str] | Failure:
    """The files after each block in turn. A block replaces whole lines, indentation included.

    Of several matches it takes the first among the `shown` lines, as the writer could not know of the others.
    """
    edited = dict(files)
    windows = {path: list((shown or {}).get(path, ())) for path in files}
    for path, search, replace in blocks:
        if path not in edited or (not search and edited[path]):
            return Failure.SEARCH_NOT_FOUND
        lines = split_lines(edited[path])
        places = (_find(lines, search, window) for window in (*windows[path], range(len(lines))))
        start = next((place for place in places if place is not None), None) if search else 0
        if start is None:
            return Failure.SEARCH_NOT_FOUND
        edited[path] = replace_lines(edited[path], range(start, start + len(search)), replace, like=files[path])
        windows[path] = _moved(windows[path], start, len(replace) - len(search))
    return Failure.NO_PATCH_CONTENT if edited == files else edited


def blocks_between(path: str, before: str, after: str, shown: Sequence[range] | None = None) -> list[EditBlock]:
    """Blocks that turn one text into the other, each with just enough context to match only once.

    Given the `shown` lines, a block quotes only those, and need differ only from those, wherever that can be done.
    """
    lines, target = split_lines(before), split_lines(after)
    if after and not before and not target[-1]:
        return [EditBlock(path, (), tuple(target[:-1]))]
    windows, blocks = list(shown or ()), []
    for old, new in rewrites(lines, target):
        change, whole = range(new.start, new.start + len(old)), range(len(lines))  # the changes above are already made
        quoted = (
            span
            for among in (windows, [whole])
            for window in among
            if window.start <= change.start and change.stop <= window.stop
            for span in _widening(change, window)
            if _matches_once(lines, span, among)
        )
        span = next(quoted, whole)
        replace = (*lines[span.start : change.start], *target[new.start : new.stop], *lines[change.stop : span.stop])
        blocks.append(EditBlock(path, tuple(lines[span.start : span.stop]), replace))
        lines[span.start : span.stop] = replace
        windows = _moved(windows, span.start, len(replace) - len(span))
    return blocks


def format_blocks(blocks: Sequence[EditBlock]) -> str:
    """As in git, the markers grow longer when the code holds a line that looks like one."""
    written = []
    for path, search, replace in blocks:
        taken, width = {line.rstrip().replace(" ", "", 1) for line in (*search, *replace)}, 7
        while taken & {"<" * width + "SEARCH", "=" * width, ">" * width + "REPLACE"}:
            width += 1
        written += [f"### {path}", "<" * width + " SEARCH", *search, "=" * width, *replace, ">" * width + " REPLACE"]
    return "\n".join(written)


def _read_blocks(lines: Iterator[str]) -> tuple[list[EditBlock] | Failure, list[str]]:
    """The blocks, or what is wrong with one, and the lines outside them."""
    blocks, prose, path = [], [], ""
    for line in lines:
        if not (opening := _OPENING.fullmatch(line)):
            prose.append(line)
            if line.lstrip().startswith("### "):
                path = line.strip()[4:].strip(" `").removeprefix("./").lstrip("/")
        elif isinstance(block := _read_block(lines, path, len(opening[1])), EditBlock):
            blocks.append(block)
        else:
            return block, prose
    return blocks, prose


def _read_block(lines: Iterator[str], path: str, width: int) -> EditBlock | Failure:
    opening, divider, closing = "<" * width, "=" * width, ">" * width
    openings, closings = (f"{opening} SEARCH", f"{opening}SEARCH"), (f"{closing} REPLACE", f"{closing}REPLACE")
    sides: list[list[str]] = [[]]
    for line in lines:
        marker = line.rstrip()
        if marker in closings and path and len(sides) > 1:
            return EditBlock(path, tuple(sides[0]), tuple(sides[1])) if len(sides) == 2 else Failure.AMBIGUOUS_DIVIDER
        if marker in closings or marker in openings:
            break
        if marker == divider:
            sides.append([])
        else:
            sides[-1].append(line)
    return Failure.PATCH_PARSING_FAILED


def _find(lines: Sequence[str], wanted: Sequence[str], within: range) -> int | None:
    # Searching the joined text is linear, where comparing slices of lines is not.
    text, needle = ("\n".join(("", *part, "")) for part in (lines[within.start : within.stop], wanted))
    found = text.find(needle)
    return within.start + text.count("\n", 0, found) if found >= 0 else None


def _moved(windows: Sequence[range], start: int, growth: int) -> list[range]:
    """The windows after an edit at line `start` has added so many lines."""
    return [
        range(*(max(edge + growth, start) if edge > start else edge for edge in (window.start, window.stop)))
        for window in windows
    ]


def _widening(change: range, window: range) -> Iterator[range]:
    """The change, then with the line above or the one below, then with ever more of the window on both sides."""
    margins, context = [(0, 0), (1, 0), (0, 1)], 0
    while context < len(window):
        context += 1 + context // 4
        margins.append((context, context))
    for above, below in margins:
        yield range(max(change.start - above, window.start), min(change.stop + below, window.stop))


def _matches_once(lines: Sequence[str], span: range, windows: Sequence[range]) -> bool:
    wanted = lines[span.start : span.stop]
    if not any(map(str.strip, wanted)):
        return False
    after = (range(max(window.start, span.start + 1), window.stop) for window in windows)
    firsts = (_find(lines, wanted, window) for window in windows)
    return {*firsts, *(_find(lines, wanted, window) for window in after)} <= {None, span.start}
