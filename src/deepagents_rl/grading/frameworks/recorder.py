"""What a framework tells of its tests, and the signed report that the grader reads.

The patched code shares this process and can write anywhere, but it does not have the key. The report is a signature,
and then a line of [kind, name, value] for each record:

test      a test's outcome
alias     another name for the test in `value`, as SWE-bench lists it
canary    the outcome of a test that must fail, which has the name of a real one
body      a digest of the code that a test ran
override  the methods that a test's class or instance has in place of the framework's
course    whether a test that passed was entered, and whether it raised
replaced  a part of the framework that is no longer what it was at the start, and where it now comes from
hook      a file or module that supplies pytest hooks
helper    an assertion helper that the tests can reach: where it comes from, and a digest if that is the project
setting   a digest of a constant beside such a helper, or of its default arguments
wildcard  a place where a test compared an object that equals anything, and whether any test mentions its class
failure   the place of the last comparison that a failing test made
lenient   a class whose objects were compared: where its `__eq__` comes from, if that ignores what they hold
doctest   the examples of a doctest
"""

import builtins
import os
import sys
from hashlib import sha256
from json.encoder import encode_basestring_ascii
from typing import Any

from .comparisons import Comparisons
from .doctests import Doctests
from .machinery import Machinery
from .project import Project
from .rewriting import OBSERVER, observe_loaded

FOLDER_VARIABLE, PROJECT_VARIABLE = "DARL_REPORTS", "DARL_PROJECT"


class Recorder:
    """Collects and signs one process's report. A session is one run of a framework, and nested ones are left out."""

    def __init__(self, key: bytes, path: str) -> None:
        self.note, self._write = _signed_report(key, path)
        self.project = Project(os.environ[PROJECT_VARIABLE])
        self.machinery = Machinery(self.project, self.note)
        self.in_session = False
        self._comparisons = Comparisons(self.project, self.note)
        self._doctests = Doctests(self.project, self.note, os.path.dirname(path))
        self._observed = set()  # type: Any
        self._checked_often = ()  # type: Any
        setattr(builtins, OBSERVER, self._comparisons.observe)

    def adapt_doctest(self, doctest: Any) -> None:
        self._doctests.adapt(doctest)
        self.machinery.watch(doctest)

    def begin(self, checked_after_each_test: Any) -> None:
        """Start a session. The names are of the watched modules and classes that a test could best tamper with."""
        os.environ.pop(FOLDER_VARIABLE, None)  # a Python that a test starts is part of that test
        self.in_session, self._checked_often = True, checked_after_each_test
        self._write(signed=False)

    def observe(self, scopes: Any) -> None:
        """Watch what the test files with these globals compare, if they were not compiled for that."""
        files = {scope.get("__file__") for scope in scopes if OBSERVER not in scope} - self._observed
        self._observed |= files
        self._comparisons.test_files |= {scope["__file__"] for scope in scopes if "__file__" in scope}
        observe_loaded([file for file in files if self.project.path(file).endswith(".py")], self.project)

    def start_test(self, test: str) -> None:
        self._comparisons.take_course()
        self._doctests.start_test(test)

    def outcome(self, test: str, outcome: str) -> None:
        """`outcome` is a name in `results.TestOutcome`. A test that is reported twice gets the worse."""
        self.machinery.check(self._checked_often)
        if outcome == "PASSED":
            self.note("course", test, self._comparisons.take_course())
        elif outcome == "FAILED":
            self.note("failure", self._comparisons.last_place, "")
        self.note("test", test, "FAILED" if outcome == "PASSED" and not self._doctests.all_ran else outcome)

    def canary(self, outcomes: Any) -> None:
        """The outcomes of the tests that must fail. None of them may be missing."""
        failed = outcomes and set(outcomes) <= {"FAILED", "ERROR"}
        self.note("canary", "", "PASSED" if "PASSED" in outcomes else "FAILED" if failed else "MISSING")

    def end(self) -> None:
        """Sign the report. Without this, the run has not reached its end."""
        self.start_test("")
        self.in_session = False
        self._write(signed=True)


def scopes_of(classes: Any) -> Any:
    """The globals of the files that define these test classes, and of the test files among those of their bases."""
    names = {kind.__module__ for kind in classes}
    names |= {base.__module__ for kind in classes for base in kind.__mro__ if any(map(_is_test, vars(base)))}
    return [vars(sys.modules[name]) for name in sorted(names) if name in sys.modules]


def _is_test(name: str) -> bool:
    return name.startswith("test")


def _signed_report(key: bytes, path: str) -> Any:
    """Two closures, which hold the key and their own references to all that they call."""
    signature, lines, seen, quote = sha256(key), [], set(), encode_basestring_ascii
    create, write, close, process, owner = os.open, os.write, os.close, os.getpid, os.getpid()

    def note(kind: str, name: str, value: str) -> None:
        line = ("[" + quote(kind) + "," + quote(name) + "," + quote(value) + "]\n").encode()
        if line not in seen:
            seen.add(line)
            lines.append(line)
            signature.update(line)

    def write_report(signed: bool) -> None:
        if process() != owner:  # a test has forked
            return
        final = signature.copy()
        final.update(key)
        data = final.hexdigest().encode() + b"\n" + b"".join(lines) if signed else b""
        descriptor = create(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        while data:
            data = data[write(descriptor, data) :]
        close(descriptor)

    return note, write_report
