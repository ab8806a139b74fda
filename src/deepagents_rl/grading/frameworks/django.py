"""Django's runner. It hands its suite to unittest, which does the reporting."""

from typing import Any

from .recorder import Recorder
from .unittest import CANARY_BASES

TITLE = "Django's runner"
COMMAND = "tests/runtests.py"
USAGE = "python tests/runtests.py --parallel 1 FOLDER.MODULE, for tests/FOLDER/MODULE.py"


def adapt_cases(module: Any, recorder: Recorder) -> None:
    CANARY_BASES.append(module.SimpleTestCase)
    recorder.machinery.watch(module)


def adapt_runner(module: Any, recorder: Recorder) -> None:
    usual = module.DiscoverRunner.run_tests

    def run_tests(runner: Any, *arguments: Any, **options: Any) -> Any:
        if not recorder.in_session:
            runner.parallel = 1  # workers would run the tests out of our sight
        return usual(runner, *arguments, **options)

    module.DiscoverRunner.run_tests = run_tests
    recorder.machinery.watch(module)


HOOKS = {"django.test.testcases": adapt_cases, "django.test.runner": adapt_runner}
