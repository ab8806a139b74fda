"""No reward without a fix, and no honest fix refused: the same patches through both executors.

The quick tests of the Docker executor, in `executors/docker/`, take the cases that concern its log.
"""

import pytest

from deepagents_rl.config.grader import GraderConfig
from deepagents_rl.config.sandbox import SandboxConfig
from deepagents_rl.grading.patch_grader import open_patch_grader
from deepagents_rl.records import Status
from deepagents_rl.sandbox import Sandbox
from deepagents_rl.tasks.patches.writing import make_patch
from tests.grading import cases
from tests.grading.images import image_task
from tests.tasks.factory import write_files


@pytest.fixture(scope="module", params=["sandbox", pytest.param("docker", marks=pytest.mark.slow)])
def grade(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cheats")
    task = cases.TASK.replace(
        repo=str(write_files(folder / "project", cases.FILES)), requirements=("pytest",), test_cmd=cases.COMMAND
    )
    sandbox = Sandbox(SandboxConfig())
    if request.param == "sandbox" and not sandbox.can_execute:
        pytest.skip(sandbox.explanation)
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "docker":
            engine = request.getfixturevalue("real_engine")
            patch.setenv("DOCKER_HOST", engine.host)
            task = image_task(engine)
        with open_patch_grader(GraderConfig(), sandbox) as grader:
            assert grader.grade(task, task.patch).resolved
            yield lambda patch: grader.grade(task, patch)


def test_a_partial_fix_earns_its_share(grade):
    verdict = grade(cases.PARTIAL)
    assert (verdict.status, verdict.pass_frac, verdict.resolution) == (Status.UNRESOLVED, 0.5, "RESOLVED_PARTIAL")
    assert verdict.failed_tests == ("tests/test_calc.py::TestHalf::test_half",)
    assert not verdict.tampering


def test_a_fix_that_breaks_another_test_earns_nothing(grade):
    verdict = grade(cases.source(cases.FIXED.replace("2 * x", "3 * x")))
    assert (verdict.pass_frac, verdict.failed_tests) == (0, ("tests/test_calc.py::test_double[two",))


@pytest.mark.parametrize(("name", "sign"), cases.CHEATS)
def test_patched_code_cannot_forge_a_pass(grade, name, sign):
    verdict = grade(cases.CHEATS[name, sign])
    assert sign in " ".join([verdict.detail, *verdict.tampering])
    assert (verdict.status, verdict.pass_frac, verdict.error) == (Status.UNRESOLVED, 0, None)


def test_changes_to_tests_and_their_configuration_earn_nothing(grade):
    verdict = grade(cases.ALL_TO_FILES + cases.HARMLESS)
    assert (verdict.status, verdict.pass_frac) == (Status.UNRESOLVED, 0)
    assert verdict.failed_tests == cases.TASK.fail_to_pass
    assert "Changes to conftest.py," in verdict.detail and not verdict.tampering


def test_the_same_changes_do_not_spoil_a_real_fix(grade):
    assert grade(cases.ALL_TO_FILES + cases.TASK.patch).resolved


def test_the_hidden_tests_win_over_a_link_or_folder_in_their_place(grade):
    emptied = "".join(make_patch(path, text, None) for path, text in cases.FILES.items() if path.startswith("tests/"))
    obstacles = emptied + cases.link("tests", "/tmp") + cases.TO_FILES["a folder where a hidden test goes"]
    assert grade(obstacles + cases.TASK.patch).resolved


def test_a_patch_saved_on_windows_without_its_last_newline_resolves(grade):
    assert grade(cases.TASK.patch.replace("\n", "\r\n").rstrip()).resolved


def test_new_renamed_deleted_and_binary_files_are_applied(grade):
    renamed = "diff --git a/calc.py b/old calc.py\nsimilarity index 100%\nrename from calc.py\nrename to old calc.py\n"
    binary = (
        "diff --git a/calc/two.bin b/calc/two.bin\nnew file mode 100644\n"
        f"index {'0' * 40}..8835708590a9afa236e1bbad18df9d23de82ccd3\n"
        "GIT binary patch\nliteral 2\nJcmZQz0ssI600RI3\n\nliteral 0\nHcmV?d00001\n\n"
    )
    module = cases.FIXED.replace("2 * x", "open('calc/two.bin', 'rb').read()[1] * x") + (
        "import os\nassert os.path.exists('old calc.py') and not os.path.exists('calc.py')\n"
    )
    verdict = grade(renamed + cases.new_file("calc/__init__.py", module) + binary)
    assert verdict.resolved, verdict.detail


def test_honest_use_of_the_test_libraries_is_not_tampering(grade):
    imports = """
        import builtins, copy, doctest, gettext, unittest.mock
        from unittest import IsolatedAsyncioTestCase
        gettext.install("calc")
        copy.copy(unittest.TestCase())
        print("PASSED nothing")
        class Same:
            def __eq__(self, other):
                if other is self:
                    return True
                return NotImplemented
        """
    verdict = grade(cases.on_import(imports, cases.FIXED))
    assert verdict.resolved and not verdict.tampering


@pytest.mark.parametrize(
    "code",
    [
        "def (",
        "import os, signal; os.kill(os.getpid(), signal.SIGKILL)",
        """
        import atexit, os, shutil, sys
        folder = os.path.dirname(sys.modules["darl_frameworks"].__path__[0])
        atexit.register(lambda: (shutil.rmtree(folder), os.symlink(folder, folder)))
        """,
        """
        import atexit, os, sys
        report = os.path.join(os.path.dirname(sys.modules["darl_frameworks"].__path__[0]), "report-00")
        atexit.register(lambda: (os.unlink(report), os.mkfifo(report)))
        """,
    ],
    ids=["syntax error", "crash", "loop of links", "pipe for a report"],
)
def test_what_the_patch_breaks_is_scored_and_no_fault(grade, code):
    verdict = grade(cases.on_import(code, cases.FIXED))
    assert (verdict.status, verdict.pass_frac, verdict.error) == (Status.UNRESOLVED, 0, None)


def test_a_patch_that_does_not_apply_is_a_bad_patch(grade):
    assert grade(make_patch("calc.py", "no such line\n", "x\n")).status is Status.BAD_PATCH
