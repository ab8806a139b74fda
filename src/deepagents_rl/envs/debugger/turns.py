"""Reading and writing the five fields of a turn."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

FIELDS = ("OBSERVATION", "HYPOTHESIS", "CONFIDENCE", "ACTION", "DETAIL")

_LABEL = re.compile(rf"[ #*-]{{0,4}}({'|'.join(FIELDS)})\*{{0,2}}:(?:\*\*)? ?", re.IGNORECASE)
_SPAN = r"(\d{1,7}+)(?!\d)(?: ?(?:-|\u2013|to|through) ?(\d{1,7}+))?"
_SPANS = re.compile(rf"(?<!\d){_SPAN}")
CITATION = re.compile(rf"\blines? {_SPAN}(?:(?:,? and |,? or |, ?){_SPAN})*+", re.IGNORECASE)
"""`line 4`, `lines 4-6`, `lines 4, 7 and 9`."""


class Confidence(StrEnum):
    """How sure the model says that it is of its hypothesis."""

    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"


class Action(StrEnum):
    """What the model can do in one turn."""

    INSPECT_LINES = "inspect_lines"
    RUN_TESTS = "run_tests"
    REQUEST_CONTEXT = "request_context"
    PROPOSE_FIX = "propose_fix"
    GIVE_UP = "give_up"


class Statement(NamedTuple):
    """One well-formed turn."""

    observation: str
    hypothesis: str
    confidence: Confidence
    action: Action
    detail: str


def parse_turn(text: str) -> Statement | str:
    """The turn's statement, or what is wrong with it, in words for the model."""
    before, closed, after = text.partition("</think>")
    fields = _read_fields(after if closed and "DETAIL:" not in before.partition("<think>")[0] else text)
    if isinstance(fields, str):
        return fields
    if missing := [name for name in FIELDS if name not in fields or (name != "DETAIL" and not fields[name].strip())]:
        return f"Missing {', '.join(missing)}. Start a line with each of the five fields."
    confidence, action = _choice(fields["CONFIDENCE"], Confidence), _choice(fields["ACTION"], Action)
    if confidence is None:
        return f"CONFIDENCE must be one of {', '.join(Confidence)}."
    if action is None:
        return f"ACTION must be one of {', '.join(Action)}."
    observation, hypothesis = fields["OBSERVATION"].strip(), fields["HYPOTHESIS"].strip()
    return Statement(observation, hypothesis, Confidence(confidence), Action(action), fields["DETAIL"].strip("\n"))


def format_turn(statement: Statement) -> str:
    gaps = ("\n" if "\n" in value else " " for value in statement)
    return "\n".join(f"{name}:{gap}{value}" for name, gap, value in zip(FIELDS, gaps, statement, strict=True))


def line_spans(text: str) -> list[range]:
    """The numbers and ranges in a text, such as `4` and `7-9`."""
    ends = (sorted((int(first), int(last or first))) for first, last in _SPANS.findall(text))
    return [range(low, high + 1) for low, high in ends]


def _read_fields(text: str) -> dict[str, str] | str:
    """The fields, or why they cannot be told apart."""
    fields: dict[str, list[str]] = {}
    current: list[str] = []
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        label = _LABEL.match(line)
        # In a function's code, `action: str` is no label.
        if label and ("DETAIL" not in fields or (label[1].isupper() and not line.startswith(" "))):
            if label[1].upper() in fields:
                code_goes_on = next(filter(str.strip, lines), "").startswith((" ", "\t"))
                if code_goes_on or len(fields) < len(FIELDS):
                    return f"Two lines start with {label[1].upper()}, so it is unclear what you mean. Write it once."
                break  # the model has gone on to imagine its next turn
            current = fields[label[1].upper()] = [line[label.end() :]]
        else:
            current.append(line)
    return {name: "\n".join(value) for name, value in fields.items()}


def _choice(text: str, choices: Iterable[str]) -> str | None:
    """The one choice that a field's first line names. Copying the list of them chooses none."""
    named = set(re.findall(r"\w+", text.strip().partition("\n")[0].lower())).intersection(choices)
    return named.pop() if len(named) == 1 else None
