"""From a container's log to test outcomes, with SWE-bench's own parsers and rules.

Patched code can print anything, so a log is read only for tests of which there is no signed report.
"""

import json
from dataclasses import replace
from functools import cache

from swebench.harness import log_parsers
from swebench.harness.constants import FAIL_ONLY_REPOS, FAIL_TO_PASS, PASS_TO_PASS, EvalType
from swebench.harness.grading import get_eval_tests_report
from swebench.harness.utils import make_test_spec
from swebench.types import TestSpec

from deepagents_rl.errors import InputError
from deepagents_rl.grading.executors.docker.log_process import ParsedLog, parse
from deepagents_rl.grading.executors.docker.specs import START, DockerTestSpec
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Task

MAX_LINE = 1000
_LOGGED = "logged:"


def spec_for(task: Task, docker_spec: DockerTestSpec) -> TestSpec:
    """The official harness's view of a task. Raises `InputError` if it cannot read the tests' log."""
    parser = docker_spec.log_parser or _parsers_by_repo().get(task.repo or "")
    parser = parser or ("parse_log_pytest" if "pytest" in docker_spec.test_command else None)
    if not isinstance(parser, str) or parser not in log_parsers.PARSER_REGISTRY:
        raise InputError(
            f"{task.instance_id}: `log_parser` is {'missing' if parser is None else f'{parser!r}, which is unknown'}. "
            "Name one of swebench's parsers, such as parse_log_pytest or parse_log_django."
        )
    eval_type = task.eval_type or ("fail_only" if task.repo in FAIL_ONLY_REPOS else "pass_and_fail")
    if eval_type not in [known.value for known in EvalType]:
        raise InputError(f"{task.instance_id}: `eval_type` is {eval_type!r}. Use pass_and_fail or fail_only.")
    if '"path"' in json.dumps(task.extra.get("image_assets"), default=str).replace("\\", ""):
        raise InputError(
            f"{task.instance_id} cannot be graded: its tests need the pictures in `image_assets`, which are not "
            "fetched. Rows of hf:SWE-bench/SWE-bench_Lite can be graded."
        )
    return make_test_spec(
        {
            "instance_id": task.instance_id,
            "image": docker_spec.image,
            "eval_script": docker_spec.script,
            "repo": task.repo or "",
            "version": str(task.extra.get("version") or ""),
            FAIL_TO_PASS: list(task.fail_to_pass),
            PASS_TO_PASS: list(task.pass_to_pass),
            "log_parser": parser,
            "eval_type": eval_type,
        }
    )


@cache
def _parsers_by_repo() -> dict[str, str]:
    names = {parser: name for name, parser in reversed(log_parsers.PARSER_REGISTRY.items())}
    tables = (
        table
        for language in ("c", "go", "java", "javascript", "php", "python", "ruby", "rust")
        for name, table in vars(getattr(log_parsers, language)).items()
        if name.startswith("MAP_REPO_TO_PARSER")
    )
    return {repo: names[parser] for table in tables for repo, parser in table.items() if parser in names}


def read_log(spec: TestSpec, log: str, run: TestRun) -> TestRun:
    """`run` with the outcomes that the log gives the listed tests."""
    listed = spec.FAIL_TO_PASS + spec.PASS_TO_PASS
    # Some of the parsers' patterns take cubic time in a line's length.
    half = max([MAX_LINE, *(len(test) + 200 for test in listed)]) // 2
    lines = [line if len(line) <= 2 * half else line[:half] + line[-half:] for line in log.split("\n")]
    statuses, found = parse(spec, lines) or ParsedLog({}, False)

    lists = {FAIL_TO_PASS: listed, PASS_TO_PASS: []}
    report = get_eval_tests_report(statuses, lists, eval_type=EvalType(spec.eval_type))
    passing = set(report[FAIL_TO_PASS]["success"]) if found else set()
    logged = TestRun(
        {test: TestOutcome[status] for test, status in statuses.items() if status in TestOutcome.__members__}
    )
    outcomes: dict[str, TestOutcome] = {}
    for test in listed:
        outcome = logged.outcome(test)
        if test in passing:
            outcomes[test] = outcome if outcome in (TestOutcome.XFAIL, TestOutcome.SKIPPED) else TestOutcome.PASSED
        else:
            outcomes[test] = TestOutcome.MISSING if outcome is TestOutcome.PASSED else outcome
    return replace(run, outcomes=outcomes, started=START in log, finished=found)


def with_tests_only_logged(spec: TestSpec, log: str, run: TestRun, baseline: TestRun | None) -> TestRun:
    """Add the listed tests that the trusted run's report knows by no such name, as when a parser rewrites names.

    Such a test is one of those that the report has under another name. So its pass in the log is believed only if none
    of those has stopped passing.
    """
    listed = spec.FAIL_TO_PASS + spec.PASS_TO_PASS
    if baseline:
        unnamed = [test for test in listed if _LOGGED + test in baseline.outcomes]
    else:
        unnamed = [test for test in listed if not run.tests_called(test)]
    if not unnamed or not run.finished:
        return run
    logged = read_log(spec, log, run).outcomes
    outcomes = {test: logged[test] for test in unnamed if logged[test] is not TestOutcome.MISSING}
    if baseline:
        named = {name for test in listed for name in baseline.tests_called(test)}
        others = [name for name, was in baseline.outcomes.items() if name not in named and was is TestOutcome.PASSED]
        if any(run.outcomes.get(name) is not TestOutcome.PASSED for name in others):
            outcomes = dict.fromkeys(outcomes, TestOutcome.FAILED)
    return replace(
        run,
        outcomes={**run.outcomes, **{_LOGGED + test: outcome for test, outcome in outcomes.items()}},
        aliases={**run.aliases, **{test: [_LOGGED + test] for test in outcomes}},
    )
