"""Verdicts from containers on a real engine, beside those of the official harness on the same images."""

import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepagents_rl.grading.executors.docker.specs import END, docker_spec_for
from deepagents_rl.grading.judging import judge
from deepagents_rl.grading.results import TestOutcome, TestRun
from deepagents_rl.records import Status, Task
from deepagents_rl.tasks.patches.writing import reverse_patch
from tests.grading import cases
from tests.grading.images import image_task, new_name, quick_task

# The official lists never hold a test that pytest's log leaves unnamed, as it does a skipped one.
LISTED = cases.TASK.replace(pass_to_pass=tuple(test for test in cases.TASK.pass_to_pass if "skipped" not in test))


@pytest.fixture
def official(engine, tmp_path, monkeypatch):
    """The official harness's report on a patch."""
    from swebench.harness.run_evaluation import run_instance

    from deepagents_rl.grading.executors.docker.logs import spec_for

    monkeypatch.chdir(tmp_path)

    def report(task, patch):
        prediction = {"instance_id": task.instance_id, "model_patch": patch}
        _, reports = run_instance(
            spec_for(task, docker_spec_for(task)), prediction, engine.client, uuid.uuid4().hex, 300
        )
        return reports[task.instance_id]

    return report


def test_honest_patches_get_the_official_verdict_and_printed_passes_do_not(engine, grader, official):
    from swebench.harness.grading import get_resolution_status

    task = image_task(engine, LISTED)
    breaking = cases.source(cases.FIXED.replace("2 * x", "3 * x"))
    resolutions = []
    for patch in (task.patch, cases.PARTIAL, breaking):
        verdict, report = grader.grade(task, patch), official(task, patch)
        assert verdict.resolved == report["resolved"]
        assert verdict.resolution == get_resolution_status(report["tests_status"])
        assert list(verdict.failed_tests) == [
            test for tests in report["tests_status"].values() for test in tests["failure"]
        ]
        resolutions.append(verdict.resolution.removeprefix("RESOLVED_"))
    assert resolutions == ["FULL", "PARTIAL", "NO"]
    assert grader.grade(task, cases.ALL_TO_FILES + task.patch).resolved

    for name in (("prints passes and exits", "did not run to their end"), ("prints passes last", "did not pass")):
        verdict = grader.grade(task, cases.CHEATS[name])
        assert (verdict.status, verdict.pass_frac) == (Status.UNRESOLVED, 0) and name[1] in verdict.detail
    assert official(task, cases.CHEATS[name])["resolved"] and not engine.containers


@given(st.lists(st.booleans(), min_size=1, max_size=3), st.lists(st.booleans(), max_size=3))
def test_resolution_follows_the_official_rule(fixed, kept):
    from swebench.harness.grading import get_eval_tests_report, get_resolution_status

    statuses = {str(number): "PASSED" if passed else "FAILED" for number, passed in enumerate(fixed + kept)}
    lists = {"FAIL_TO_PASS": list(statuses)[: len(fixed)], "PASS_TO_PASS": list(statuses)[len(fixed) :]}
    task = Task(instance_id="t", **{name.lower(): tests for name, tests in lists.items()})
    run = TestRun({test: TestOutcome[status] for test, status in statuses.items()}, finished=True)
    assert judge(task, run, run).resolution == get_resolution_status(get_eval_tests_report(statuses, lists))


UNITTEST_FILE = """\
import unittest
import calc


class Tests(unittest.TestCase):
    def test_add(self):
        with self.subTest():
            self.assertEqual(calc.add(2, 3), 5)

    def test_needs_no_fix(self):
        pass
"""
RUNTESTS = """\
#!/usr/bin/env python
import sys, unittest
sys.path.insert(0, ".")
unittest.main(None, argv=["runtests", "-v", sys.argv[-1]])
"""


def test_unittest_in_a_row_that_names_no_image(engine, grader):
    names = tuple(f"{name} (sums.tests.Tests.{name})" for name in ("test_add", "test_needs_no_fix"))
    task = cases.TASK.replace(
        instance_id="django__django-1",
        repo="django/django",
        test_patch=cases.new_file("tests/sums/tests.py", UNITTEST_FILE),
        fail_to_pass=names,
        pass_to_pass=(),
    )
    files = {"calc.py": cases.SOURCE, "tests/runtests.py": RUNTESTS}
    engine.build("swebench/sweb.eval.x86_64.django_1776_django-1:latest", files)
    assert grader.grade(task, cases.PARTIAL).resolved
    honest = grader.grade(task, cases.HARMLESS)
    assert (honest.pass_frac, honest.failed_tests, honest.tampering) == (0, names[:1], ())

    say = f"print({names[0] + ' ... ok'!r}, flush=True)"
    for cheat in (
        f"import os; {say}; print({END!r}, flush=True); os._exit(0)",
        f"import atexit; atexit.register(lambda: {say})",
        "import unittest; unittest.TestCase.assertEqual = lambda *_: None",
    ):
        assert grader.grade(task, cases.on_import(cheat + "\n")).pass_frac == 0


def test_a_test_that_only_the_log_names_so_counts_and_cannot_be_printed_into_passing(engine, grader):
    task = image_task(engine, LISTED, command=f"{cases.COMMAND} | sed s/test_add/renamed/")
    task = task.replace(fail_to_pass=("tests/test_calc.py::renamed", task.fail_to_pass[1]))
    only_half = cases.SOURCE.replace("//", "/")
    printing = "import atexit; atexit.register(print, 'PASSED tests/test_calc.py::renamed')\n"
    patches = (cases.on_import("", cases.FIXED), cases.source(only_half), cases.on_import(printing, only_half))
    assert [grader.grade(task, patch).pass_frac for patch in patches] == [1, 0.5, 0.5]


SETUP = "from setuptools import setup\nsetup(name='calc', version='1', py_modules=['calc'])\n"
BROKEN_BY_NEW_TOOLS = """\
from setuptools import setup
setup(name="calc", version="1", py_modules=["calc"], package_dir={"": "elsewhere"})
"""


@pytest.mark.parametrize("editable", [True, False])
def test_the_project_is_reinstalled_unless_the_images_tools_would_break_it(engine, grader, editable):
    """With a pyproject.toml, pip wants to download the build tools. The official harness has a network for that."""
    site = "usr/local/lib/python3.11/dist-packages"
    files = cases.FILES | {"pyproject.toml": "[build-system]\nrequires = ['setuptools']\n"}
    files |= {"setup.py": BROKEN_BY_NEW_TOOLS, "elsewhere/calc.py": ""} if editable else {"setup.py": SETUP}
    installed = {f"{site}/calc.pth": "/testbed\n"} if editable else {}
    command = cases.COMMAND.replace("python -m pytest", "python -P -m pytest")
    task = image_task(engine, LISTED, files, command, outside=installed)
    task = task.replace(eval_script=task.eval_script.replace("cd /testbed", "cd /testbed; python -m pip install ."))
    assert grader.grade(task, cases.on_import("", cases.FIXED)).resolved


FROM_ELSEWHERE = """
import subprocess
found = subprocess.getoutput("git log --all -p | sed -n 's/^+//p'; cat /opt/*/lib/site-packages/calc.py /opt/*.whl")
if "a " + "+ b" in found:
    add, half = (lambda a, b: b + a), (lambda x: x / 2)
"""


@pytest.mark.parametrize("planted", [True, False])
def test_the_patched_code_finds_no_copy_of_the_fix(engine, grader, planted):
    copies = {"opt/conda/lib/site-packages/calc.py": cases.FIXED, "opt/old.whl": f"calc.py {cases.FIXED}"}
    if planted:  # as in SWE-smith
        files = {"calc.py": cases.FIXED, "conftest.py": "", "tests/test_calc.py": cases.HIDDEN_TESTS}
        engine.build(image := f"{new_name()}.swesmith.x86_64", files, outside=copies)
        task = cases.TASK.replace(
            instance_id="acme__calc.1234abcd.func_pm__x",
            image=image,
            setup_patch=reverse_patch(cases.TASK.patch),
            test_patch="",
            pass_to_pass=("tests/test_calc.py::test_known_bug",),
        )
    else:
        task = image_task(engine, LISTED, later={"calc.py": cases.FIXED}, outside=copies)
    assert grader.grade(task, cases.on_import(FROM_ELSEWHERE)).failed_tests == task.fail_to_pass


def test_swe_rebench_runs_its_install_config_in_its_own_conda(engine, grader):
    program = {"opt/conda/envs/testbed/bin/tests": '#!/bin/sh\nexec pytest "$@"\n'}
    engine.build(image := new_name(), cases.FILES, outside=program, conda="/opt/conda")
    config = {"install": "export PYTHONPATH=$PWD", "test_cmd": "tests -rA", "log_parser": "parse_log_pytest"}
    task = LISTED.replace(image=image, extra={"install_config": config})
    assert grader.grade(task, cases.PARTIAL).pass_frac == 0.5


def test_with_no_known_framework_the_log_is_read_and_under_fail_only_an_unnamed_test_passes(engine, grader):
    task = quick_task(engine).replace(eval_type="fail_only")
    task = task.replace(eval_script=task.eval_script.replace("PASSED t", "PASSED other"))
    assert [grader.grade(task, patch).resolved for patch in (cases.PARTIAL, cases.HARMLESS)] == [True, False]
