"""Planting the pytest plugin for one run, and reading its signed reports."""

import hashlib
import hmac
import json
import secrets
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files

from deepagents_rl.grading.results import Outcome, Sighting, TestRun

MODULE = "darl_witness"
MAX_REPORT_BYTES = 64 * 2**20
MAX_SESSIONS = 16


class Witness:
    """One key for each time that the command starts pytest. A spare would be left for the patched code to read."""

    def __init__(self, baseline: TestRun | None) -> None:
        count = baseline.sessions if baseline and baseline.finished else MAX_SESSIONS
        self._keys = {f"{number:02}": secrets.token_hex(32).encode() for number in range(count)}

    def files(self) -> dict[str, bytes]:
        """What to put in a writable folder on the tests' import path."""
        plugin = files(__package__).joinpath("witness_plugin.py").read_bytes()
        return {f"{MODULE}.py": plugin} | {f"key-{number}": key for number, key in self._keys.items()}

    def read(self, run: TestRun, read_file: Callable[[str], bytes | None]) -> TestRun:
        """`run` with what the plugin saw. `read_file` reads from that folder, which the patched code could write."""
        outcomes: dict[str, Outcome] = {}
        sightings, canaries, forgeries = set(), [], []
        started = finished = 0
        for number, key in self._keys.items():
            report = read_file(f"report-{number}")
            if report is None and read_file(f"key-{number}") is not None:
                break
            started += 1
            if report is None:
                continue
            records = _verified(report, key)
            if records is None:
                forgeries.append("wrote to the report of the test results")
                continue
            finished += 1
            for kind, name, value in records:
                if kind == "test":
                    outcomes[name] = min(Outcome[value], outcomes.get(name, Outcome.PASSED))
                elif kind == "canary":
                    canaries.append(Outcome[value])
                else:
                    sightings.add(Sighting(kind, name, value))
        return replace(
            run,
            outcomes=outcomes,
            started=started > 0,
            finished=0 < started == finished and not run.timed_out,
            sessions=started,
            canary=Outcome.PASSED if Outcome.PASSED in canaries else min(canaries, default=None),
            sightings=frozenset(sightings),
            forgeries=run.forgeries + tuple(forgeries),
        )


def _verified(report: bytes, key: bytes) -> list[tuple[str, str, str]] | None:
    signature, _, body = report.partition(b"\n")
    if not hmac.compare_digest(signature, hashlib.sha256(key + body + key).hexdigest().encode()):
        return None
    try:  # code that digs the key out of the process can sign anything, and must not crash the grader with it
        records = [(str(kind), str(name), str(value)) for kind, name, value in map(json.loads, body.splitlines())]
    except (ValueError, TypeError, RecursionError):
        return None
    known = all(value in Outcome.__members__ for kind, _, value in records if kind in ("test", "canary"))
    return records if known else None
