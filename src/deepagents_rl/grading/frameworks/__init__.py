"""The test frameworks that the grader can read.

This package is copied beside a task's tests, under another name, and runs inside their Python (3.5 or later). So it
uses only the standard library, relative imports and old syntax. Each Python that the test command starts calls
`start` before any of the project's code. No command line is parsed: whichever framework then runs tests reports them.

To add a framework, write one module here and list it in `FRAMEWORKS`. The module has

TITLE    its name in messages
COMMAND  the word by which a task's test command names it
USAGE    how the model is told to run a test
HOOKS    for each module that it must adapt, a function that gets that module and the `Recorder`, just after the import

and tells the recorder when a session begins, what each test did, and what became of a test that must fail.

PYTEST_DONT_REWRITE
"""

import os
import sys
from functools import partial
from importlib import import_module

from .imports import AfterImport
from .recorder import FOLDER_VARIABLE, Recorder

PACKAGE = "darl_frameworks"
"""The name of the copy."""
FRAMEWORKS = [import_module("." + name, __name__) for name in ("pytest", "unittest", "django", "sympy")]


def start() -> None:
    """Take the next signing key off the disk, where the patched code could read it, and wait for a framework."""
    folder = os.environ[FOLDER_VARIABLE]
    for name in sorted(name for name in os.listdir(folder) if name.startswith("key-")):
        try:
            with open(os.path.join(folder, name), "rb") as file:
                key = file.read()
            os.unlink(os.path.join(folder, name))
        except FileNotFoundError:  # another process was quicker
            continue
        recorder = Recorder(key, os.path.join(folder, name.replace("key", "report")))
        imports = AfterImport()
        sys.meta_path.insert(0, imports)
        imports.call("doctest", recorder.adapt_doctest)
        for framework in FRAMEWORKS:
            for module, adapt in framework.HOOKS.items():
                imports.call(module, partial(adapt, recorder=recorder))
        recorder.machinery.watch_packages("unittest", "builtins", __name__)
        return
