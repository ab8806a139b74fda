"""The result of a check that did not fail."""

from typing import Literal, NamedTuple


class Result(NamedTuple):
    status: Literal["ok", "warn", "skip"]
    detail: str
