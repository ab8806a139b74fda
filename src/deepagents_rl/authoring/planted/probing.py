"""Running a project's tests in the sandbox, to learn which lines each one runs and how each one fails."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from deepagents_rl.cache import digest
from deepagents_rl.grading.executors.bytecode import Bytecode
from deepagents_rl.records import Record, Task
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks import source_tree

_PLUGIN = Path(__file__).with_name("pytest_probe.py")


class ProbedTest(Record):
    """How one test went, as `pytest_probe.py` wrote it down."""

    id: str
    file: str
    defined_in: str
    """Another file than `file`, for an inherited test."""
    line: int
    """Where its definition starts, counted from 0."""
    passed: bool
    error: str
    """Empty unless it failed."""
    seconds: float


class ProbeReport(Record):
    """All that `pytest_probe.py` wrote down of one run."""

    tests: tuple[ProbedTest, ...]
    covered: dict[str, dict[int, tuple[int, ...]]]
    """File, then line, then the positions in `tests` of those that run it."""
    uncollected: tuple[str, ...]
    paths: tuple[str, ...]
    """The files and folders that the command named."""
    seconds: float
    cpu_share: float
    """The share of a core that pytest got while it collected the tests. On a busy machine all times are stretched."""


class ProbeRun(NamedTuple):
    """One run of a project's tests under the plugin."""

    report: ProbeReport | None
    """None if pytest did not get to the end."""
    timed_out: bool
    output: str


def probe(sandbox: Sandbox, task: Task, timeout_s: float, *, coverage: bool = False) -> ProbeRun:
    """Run the task's `test_cmd` on its source, with `setup_patch` applied."""
    command = re.sub(r"\bPYTHONPATH=", 'PYTHONPATH="$TMPDIR/probe":', task.test_cmd or "")
    variables = 'PYTHONPATH="$TMPDIR/probe" PYTEST_PLUGINS=darl_probe DARL_PROBE_REPORT="$TMPDIR/probe/report.json"'
    # pytest takes longer to format tracebacks than to run most tests.
    options = {"PYTEST_ADDOPTS": "--tb=line --continue-on-collection-errors", "DARL_PROBE_COVERAGE": "1" * coverage}
    with sandbox.workspace(task) as workspace:
        folder = workspace.scratch / "probe"
        folder.mkdir()
        shutil.copyfile(_PLUGIN, folder / "darl_probe.py")
        # Compiling the test files takes about as long as running them.
        files = sorted(set(re.findall(r"\S+\.py\b", command)))
        bytecode = Bytecode(workspace, digest("probe", source_tree(task).name, task.python, task.requirements, files))
        learning = not bytecode.known
        bytecode.restore()
        options |= {"PYTHONDONTWRITEBYTECODE": ""} if learning else {}
        result = workspace.run(f"export {variables}\n{command}", timeout_s=timeout_s, env=options)
        file = folder / "report.json"
        written = file.is_file() and file.resolve() == folder.parent.resolve() / "probe" / file.name
        try:
            report = ProbeReport.model_validate_json(file.read_bytes()) if written else None
        except ValidationError:
            report = None
        if learning and report and not report.uncollected:
            bytecode.keep(but=())
    return ProbeRun(report, result.timed_out, result.output)
