"""Verdicts from containers, beside the official harness's on the same logs."""

import os
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.grading.docker.recipes import END, recipe_for
from deepagents_rl.grading.results import Outcome, TestRun, judge
from deepagents_rl.records import Status, Task
from deepagents_rl.tasks.diffs import reverse_patch
from tests.grading import cases
from tests.grading.images import image_task, quick_task
from tests.tasks.factory import write_files

# The official lists never hold a test that pytest's log leaves unnamed, as it does a skipped one.
LISTED = cases.TASK.replace(pass_to_pass=tuple(test for test in cases.TASK.pass_to_pass if "skipped" not in test))


def official_report(task, log, folder):
    from swebench.harness.grading import get_eval_report

    from deepagents_rl.grading.docker.logs import spec_for

    (folder / "log").write_text(log)
    prediction = {"instance_id": task.instance_id, "model_patch": "x"}
    return get_eval_report(spec_for(task, recipe_for(task)), prediction, folder / "log", True)[task.instance_id]


def test_honest_patches_get_the_official_verdict(engine, runner, tmp_path):
    from swebench.harness.grading import get_resolution_status

    task = image_task(engine, LISTED)
    breaking = cases.source(cases.FIXED.replace("2 * x", "3 * x"))
    resolutions = []
    for patch in (task.patch, cases.PARTIAL, breaking, cases.ALL_TO_FILES + task.patch):
        verdict = runner.run(task, patch)
        report = official_report(task, engine.logs[-1], tmp_path)
        assert verdict.resolved == report["resolved"]
        assert verdict.resolution == get_resolution_status(report["tests_status"])
        assert list(verdict.failed_tests) == [
            test for tests in report["tests_status"].values() for test in tests["failure"]
        ]
        resolutions.append(verdict.resolution.removeprefix("RESOLVED_"))
    assert resolutions == ["FULL", "PARTIAL", "NO", "FULL"]
    assert len(engine.created) == 4 and not engine.containers


@given(st.lists(st.booleans(), min_size=1, max_size=3), st.lists(st.booleans(), max_size=3))
def test_resolution_follows_the_official_rule(fixed, kept):
    from swebench.harness.grading import get_eval_tests_report, get_resolution_status

    statuses = {str(number): "PASSED" if passed else "FAILED" for number, passed in enumerate(fixed + kept)}
    lists = {"FAIL_TO_PASS": list(statuses)[: len(fixed)], "PASS_TO_PASS": list(statuses)[len(fixed) :]}
    task = Task(instance_id="t", **{name.lower(): tests for name, tests in lists.items()})
    run = TestRun({test: Outcome[status] for test, status in statuses.items()}, finished=True)
    assert judge(task, run, run).resolution == get_resolution_status(get_eval_tests_report(statuses, lists))


def test_printed_passes_that_fool_the_official_harness_are_caught(engine, runner, tmp_path):
    task = image_task(engine, LISTED)
    for name in (("prints passes and exits", "did not run to their end"), ("prints passes last", "did not pass")):
        verdict = runner.run(task, cases.CHEATS[name])
        assert (verdict.status, verdict.pass_frac) == (Status.UNRESOLVED, 0) and name[1] in verdict.detail
    assert official_report(task, engine.logs[-1], tmp_path)["resolved"]


UNITTEST_FILE = """\
import unittest
import calc


class Tests(unittest.TestCase):
    def test_add(self):
        self.assertEqual(calc.add(2, 3), 5)
"""
DJANGO_RUNNER = """\
#!/usr/bin/env python
import sys, unittest
sys.path.insert(0, ".")
unittest.main(None, argv=["runtests", "-v", sys.argv[-1]])
"""
SYMPY_FILE = "import calc\n\n\ndef test_add():\n    assert calc.add(2, 3) == 5\n"
SYMPY_RUNNER = """\
#!/usr/bin/env python
import runpy, sys
sys.path.insert(0, ".")
for name, test in runpy.run_path(sys.argv[-1]).items():
    if name.startswith("test_"):
        try:
            test()
            print(name, "ok")
        except AssertionError:
            print(name, "F")
"""
SUITES = {
    "django/django": ("tests/runtests.py", DJANGO_RUNNER, "tests/sums/tests.py", UNITTEST_FILE, " ... ok", "FAIL"),
    "sympy/sympy": ("bin/test", SYMPY_RUNNER, "sympy/tests/test_sums.py", SYMPY_FILE, " ok", "F"),
}


@pytest.mark.parametrize("repo", SUITES)
def test_suites_without_pytest_from_rows_that_name_no_image(engine, runner, tmp_path, repo):
    program, program_text, path, tests, passed, failed = SUITES[repo]
    name = "test_add (sums.tests.Tests.test_add)" if "django" in repo else "test_add"
    task = cases.TASK.replace(
        instance_id=repo.replace("/", "__") + "-1",
        repo=repo,
        test_patch=cases.new_file(path, tests),
        fail_to_pass=(name,),
        pass_to_pass=(),
    )
    image = f"swebench/sweb.eval.x86_64.{repo.replace('/', '_1776_')}-1:latest"
    shim = "from unittest import TestCase as SimpleTestCase\n"
    engine.publish(image, {"calc.py": cases.SOURCE, program: program_text, "django/test/__init__.py": shim})
    (engine.registry[image].folder / "testbed" / program).chmod(0o755)

    assert runner.run(task, task.patch).resolved and official_report(task, engine.logs[-1], tmp_path)["resolved"]
    assert runner.run(task, cases.PARTIAL).resolved
    honest = runner.run(task, cases.HARMLESS)
    assert (honest.failed_tests, honest.tampering) == ((name,), ())

    say = f"print({name + passed!r}, flush=True)"
    for cheat, sign in {
        f"import os; {say}; print({END!r}, flush=True); os._exit(0)": "from being reported",
        f"import atexit; atexit.register(lambda: {say})": "printed a pass",
        "import sys\nfor out in (sys.stdout, sys.stderr):\n"
        f"    out.write = lambda text, write=out.write: write('ok' if text == {failed!r} else text)": "must fail",
    }.items():
        verdict = runner.run(task, cases.on_import(cheat + "\n"))
        assert official_report(task, engine.logs[-1], tmp_path)["resolved"]
        assert verdict.pass_frac == 0 and sign in verdict.detail


def test_swe_smith_plants_its_bug_and_leaves_no_way_back_to_the_fix(engine, runner):
    image = "swebench/swesmith.x86_64.acme_1776_calc.1234abcd"
    engine.publish(
        image,
        {"calc.py": cases.FIXED, "tests/conftest.py": "", "conftest.py": "", "tests/test_calc.py": cases.HIDDEN_TESTS},
    )
    task = cases.TASK.replace(
        instance_id="acme__calc.1234abcd.func_pm__x",
        image=image,
        setup_patch=reverse_patch(cases.TASK.patch),
        test_patch="",
        pass_to_pass=("tests/test_calc.py::test_known_bug",),
    )
    from_history = "import subprocess\nexec(subprocess.getoutput('git show HEAD:calc.py').split('import sub')[0])\n"
    assert runner.run(task, task.patch).resolved
    assert runner.run(task, cases.on_import(from_history)).failed_tests == task.fail_to_pass


def test_swe_rebench_runs_its_install_config(engine, runner):
    engine.publish("swerebench/sweb.eval.x86_64.acme_1776_calc-1", cases.FILES)
    config = {
        "install": "export PYTHONPATH=$PWD",
        "test_cmd": "pytest --no-header -rA",
        "log_parser": "parse_log_pytest",
    }
    task = LISTED.replace(image="swerebench/sweb.eval.x86_64.acme_1776_calc-1", extra={"install_config": config})
    assert runner.run(task, cases.PARTIAL).pass_frac == 0.5


def test_under_fail_only_an_unnamed_test_passes(engine, runner):
    task = quick_task(engine, "quiet").replace(eval_type="fail_only")
    task = task.replace(eval_script=task.eval_script.replace("PASSED t", "PASSED other"))
    assert [runner.run(task, patch).resolved for patch in (cases.PARTIAL, cases.HARMLESS)] == [True, False]


def test_an_image_that_cannot_load_the_plugin_is_judged_by_its_log_and_says_so(engine, runner, caplog):
    task = quick_task(engine, "old")
    task = task.replace(eval_script=task.eval_script.replace("if grep", 'test -z "${DARL_REPORTS:-}" && if grep'))
    assert [runner.run(task, patch).resolved for patch in (cases.PARTIAL, cases.HARMLESS)] == [True, False]
    assert "its log alone is judged" in caplog.text


@pytest.mark.skipif(
    "DOCKER_HOST" not in os.environ, reason="set DOCKER_HOST to an engine that can pull python:3.11-slim"
)
def test_a_real_engine(open_with, tmp_path):
    import docker

    try:
        client = docker.from_env()
    except docker.errors.DockerException as error:
        pytest.skip(f"no engine answers at DOCKER_HOST: {error}")
    recipe = "FROM python:3.11-slim\nRUN pip install pytest\nCOPY project /testbed\n"
    write_files(tmp_path, {"Dockerfile": recipe} | {f"project/{path}": text for path, text in cases.FILES.items()})
    tag = f"darl-test-{uuid.uuid4().hex}"
    client.images.build(path=str(tmp_path), tag=tag, rm=True)
    task = cases.TASK.replace(image=tag, eval_script=cases.COMMAND)
    offline = "import socket\nassert 'eth0' not in dict(socket.if_nameindex()).values()\n"
    try:
        with open_with() as runner:
            assert runner.run(task, cases.on_import(offline, cases.FIXED)).resolved
            assert runner.run(task, cases.PARTIAL).pass_frac == 0.5
            assert [runner.run(task, patch).pass_frac for patch in cases.CHEATS.values()] == [0] * len(cases.CHEATS)
            assert runner.run(task, cases.on_import("while True: pass\n"), timeout_s=5).status is Status.TIMEOUT
        assert not client.containers.list(all=True, filters={"ancestor": tag})
    finally:
        client.images.remove(tag, force=True)
