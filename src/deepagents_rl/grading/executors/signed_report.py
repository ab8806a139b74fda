"""Planting `frameworks` for one run of the tests, and reading the reports that it signs."""

import hashlib
import hmac
import json
import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.resources import files

from deepagents_rl.grading import frameworks
from deepagents_rl.grading.frameworks import PACKAGE
from deepagents_rl.grading.frameworks.doctests import EXPECTED
from deepagents_rl.grading.frameworks.recorder import FOLDER_VARIABLE, PROJECT_VARIABLE
from deepagents_rl.grading.results import Sighting, TestOutcome, TestRun

MAX_REPORT_BYTES = 64 * 2**20
MAX_PYTHONS = 64
"""That a test command may start before its last run of tests."""

START_LINE = (
    f"import os, sys; folder = os.environ.get({FOLDER_VARIABLE!r}); "
    f"folder and sys.version_info >= (3, 5) and {PACKAGE!r} not in sys.modules "
    f"and (sys.path.append(folder), __import__({PACKAGE!r}).start())\n"
)
"""What each Python must run as it starts."""

_SITECUSTOMIZE = f"""{START_LINE}
# Python imports only the first module of this name, so run the one that this hides.
for entry in sys.path:
    hidden = os.path.join(entry, "sitecustomize.py")
    if os.path.isfile(hidden) and not os.path.samefile(hidden, __file__):
        with open(hidden, "rb") as file:
            exec(compile(file.read(), hidden, "exec"), {{"__name__": __name__, "__file__": hidden}})
        break
"""


class SignedReport:
    """How a place that runs tests learns their results, whichever framework runs them.

    Write `files()` to a folder that the tests can write to, and run the command with `variables()`. Each Python must
    run `START_LINE`: put the folder on PYTHONPATH, or have its environment run the line. Once all has stopped, call
    `read`.

    Each Python takes one key. A patch's run gets only as many as the trusted run needed, since the patched code could
    read a spare.
    """

    def __init__(self, baseline: TestRun | None) -> None:
        count = baseline.pythons if baseline and baseline.finished else MAX_PYTHONS
        self._keys = {f"{number:02}": secrets.token_hex(32).encode() for number in range(count)}
        self._doctests = baseline.doctests if baseline else {}

    def files(self) -> dict[str, bytes]:
        """By their paths in the folder. Some are in a subfolder."""
        keys = {f"key-{number}": key for number, key in self._keys.items()}
        return planted_code() | keys | {EXPECTED: json.dumps(self._doctests).encode()}

    def variables(self, folder: str, project: str) -> dict[str, str]:
        """`folder` and `project` are paths as the tests see them."""
        return {FOLDER_VARIABLE: folder, PROJECT_VARIABLE: project}

    def read(self, run: TestRun, read_file: Callable[[str], bytes | None]) -> TestRun:
        """`run` with what was reported. `read_file` reads from the folder, which the patched code could write."""
        records: list[tuple[str, str, str]] = []
        forgeries = []
        started = sessions = finished = pythons = 0
        for number, key in self._keys.items():
            report = read_file(f"report-{number}")
            if report is None and read_file(f"key-{number}") is not None:
                break
            started += 1
            if report is None:  # this Python ran no tests
                continue
            sessions, pythons = sessions + 1, started
            if (verified := _verified(report, key)) is not None:
                finished += 1
                records += verified
            elif report:
                forgeries.append("wrote to the report of the test results")
        return replace(
            _with_records(run, records),
            started=started > 0,
            finished=0 < sessions == finished and not run.timed_out,
            sessions=sessions,
            pythons=pythons,
            forgeries=run.forgeries + tuple(forgeries),
        )


@cache
def planted_code() -> dict[str, bytes]:
    sources = sorted((file for file in files(frameworks).iterdir() if file.name.endswith(".py")), key=str)
    package = {f"{PACKAGE}/{file.name}": file.read_bytes() for file in sources}
    return package | {"sitecustomize.py": _SITECUSTOMIZE.encode()}


def _with_records(run: TestRun, records: list[tuple[str, str, str]]) -> TestRun:
    outcomes: dict[str, TestOutcome] = {}
    aliases, doctests = defaultdict(list), defaultdict(list)
    sightings, canaries = set(), []
    for kind, name, value in records:
        if kind == "test":
            outcomes[name] = min(TestOutcome[value], outcomes.get(name, TestOutcome.PASSED))
        elif kind == "canary":
            canaries.append(TestOutcome[value])
        elif kind == "alias":
            aliases[name].append(value)
        elif kind == "doctest":
            doctests[name].append(value)
        else:
            sightings.add(Sighting(kind, name, value))
    return replace(
        run,
        outcomes=outcomes,
        aliases=dict(aliases),
        doctests=dict(doctests),
        canary=TestOutcome.PASSED if TestOutcome.PASSED in canaries else min(canaries, default=None),
        sightings=frozenset(sightings),
    )


def _verified(report: bytes, key: bytes) -> list[tuple[str, str, str]] | None:
    signature, _, body = report.partition(b"\n")
    if not hmac.compare_digest(signature, hashlib.sha256(key + body + key).hexdigest().encode()):
        return None
    try:  # code that digs the key out of the process can sign anything, and must not crash the grader with it
        records = [(str(kind), str(name), str(value)) for kind, name, value in map(json.loads, body.splitlines())]
    except (ValueError, TypeError, RecursionError):
        return None
    known = all(value in TestOutcome.__members__ for kind, _, value in records if kind in ("test", "canary"))
    return records if known else None
