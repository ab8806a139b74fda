"""Which of a patch's changes may take effect: none to the tests, or to how they are run."""

import re
import sys
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from deepagents_rl.errors import Fault
from deepagents_rl.grading.frameworks import PACKAGE
from deepagents_rl.grading.results import TestRun
from deepagents_rl.records import Task
from deepagents_rl.sandbox.host.diffing import OVERSIZE_PATCH, OVERSIZE_REASON
from deepagents_rl.tasks.patches.applying import FOLDER, MAX_FILES, Tree, check_paths, paths_of
from deepagents_rl.tasks.patches.parsing import FilePatch, PatchError, parse_patch
from deepagents_rl.tasks.paths import TEST_FOLDERS, is_test_file
from deepagents_rl.tasks.trees import FILE, SYMLINK, Blob, folders_above

_HOOK_FILES = frozenset(
    {
        *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "noxfile.py", ".coveragerc"),
        *("pyvenv.cfg", ".python-version", ".env", ".gitattributes", "runtests.py", "pytest.py"),
    }
)
_TEST_FOLDERS = TEST_FOLDERS | {"_testing", "testutils"}
_ANSWER_FILE = re.compile(
    r"(.*/)?(_*snapshots_*|golden|expected|test_?data|baseline_images)/.*|.*\.(ambr|snap|golden|expected|approved\.\w+)",
    re.DOTALL,
)
_HOOK_MODULES = ("sitecustomize", "usercustomize")
_HOOK_ENDINGS = (".pth", ".pyc", ".egg-link", ".dist-info", ".egg-info", "__pycache__")
_SHARED_CONFIGS = frozenset({"setup.cfg", "pyproject.toml", "tox.ini"})
"""They hold the test runner's settings beside a project's others."""
_SECTION_START = re.compile(rb"^(?=\[)", re.MULTILINE)
_RUNNER_SECTION = re.compile(rb"\[[^\]\n]{0,200}?(pytest|tox|testenv|coverage)", re.IGNORECASE)
_BUILD_FILES = _SHARED_CONFIGS | {"setup.py"}
_RUNNER_MODULES = frozenset(
    {
        *("pytest", "_pytest", "pluggy", "py", "iniconfig", "packaging", "attr", "exceptiongroup", "tomli", "pygments"),
        *("pip", "setuptools", "pkg_resources", "tox", "xdist", "coverage", "mock", "nose", "hypothesis", "numpy"),
        *("pandas", PACKAGE, *sys.stdlib_module_names),
    }
)


@dataclass(frozen=True)
class AppliedChanges:
    """The files that a patch changed, and those that it was not allowed to."""

    written: frozenset[str]
    ignored: tuple[str, ...]

    def noted_on(self, run: TestRun) -> TestRun:
        return replace(run, written=self.written, ignored=self.ignored)


def drop_protected_changes(
    tree: Tree, task: Task, patch: str, command: str, installed: Collection[str] = ()
) -> AppliedChanges:
    """Apply to `tree` what is allowed of a patch. Raises `PatchError`.

    `command` is the shell text that runs the tests, and `installed` the top-level modules of their environment.
    """
    if patch == OVERSIZE_PATCH:
        raise PatchError(OVERSIZE_REASON)
    files = parse_patch(patch)
    if patch.strip() and not files:
        raise PatchError("it is not a unified diff")
    if len(files) > MAX_FILES:
        raise PatchError(f"it changes more than {MAX_FILES} files")
    check_paths(paths_of(files))

    rules = _Rules(tree, task, command, installed)
    kept: list[FilePatch] = []
    ignored: list[str] = []
    for file in files:
        if protected := [path for path in paths_of([file]) if rules.protects(path)]:
            ignored += protected
        else:
            kept.append(file)
    changes = tree.preview(kept)
    for path in [path for path in changes if _name(path) in _SHARED_CONFIGS]:
        allowed = rules.allowed_config(path, changes[path])
        if allowed != changes[path]:
            ignored.append(path)
            changes[path] = allowed
    tree.changes |= changes
    apply_own(tree, rules.reference_tests, "reference fix")
    return AppliedChanges(frozenset(changes), tuple(dict.fromkeys(ignored)))


def apply_own(tree: Tree, files: list[FilePatch], name: str) -> None:
    """Apply a patch of the task's, whose failure is no mistake of the model's."""
    try:
        tree.apply(files)
    except PatchError as error:
        raise Fault(f"The task's {name} does not apply ({error}). Run `darl tasks check` on it.") from error


class _Rules:
    """Paths are compared in lower case, since on macOS `Conftest.py` is `conftest.py`."""

    def __init__(self, tree: Tree, task: Task, command: str, installed: Collection[str]) -> None:
        self._tree = tree
        self.reference = parse_patch(task.patch)
        ids = [test for test in task.fail_to_pass + task.pass_to_pass if "::" in test]
        listed = {test.partition("::")[0].lower() for test in ids}
        hidden = {path.lower() for path in paths_of(parse_patch(task.test_patch))}
        # A doctest's module is the product. The run gives it back its examples.
        with_tests = {test.partition("::")[0].lower() for test in ids if not _is_doctest(test)}
        self._listed = with_tests if self.reference else set(filter(is_test_file, with_tests))
        suites = [*with_tests, *filter(is_test_file, hidden)]
        self._suite_folders = {folder for path in suites for folder in _test_folders(path)[-1:]}
        fixes = [path.lower() for path in paths_of(self.reference) if path.endswith(".py") and not is_test_file(path)]
        self._products = {folder for path in fixes for folder in _test_folders(path)} - self._suite_folders
        # Where the reference fix itself brings listed tests or their answers, every patch gets them.
        self.reference_tests = [
            file
            for file in self.reference
            if (path := file.path.lower()) not in hidden
            if (is_test_file(path) and path in listed) or self._holds_answers(path)
        ]
        self._hidden = hidden | {path.lower() for path in paths_of(self.reference_tests)}
        self._fixed = {path.lower() for path in paths_of(self.reference)} - self._hidden
        self._above_tests = {folder for path in self._hidden | listed for folder in folders_above(path)}
        self._test_patch, self._test_files = task.test_patch, {test.partition("::")[0] for test in ids}
        self._scripts = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", command.lower())} - listed
        if "make" in self._scripts:
            self._scripts |= {"makefile", "gnumakefile"}
        search_path = ":".join(re.findall(r"pythonpath=(\S+)", command.lower()))
        self._import_roots = {"", "src", "lib", *(root.strip("'\"./") for root in search_path.split(":"))}
        self._modules = _RUNNER_MODULES | {name.lower() for name in installed}

    def protects(self, real_path: str) -> bool:
        path = real_path.lower()
        if path in self._hidden or path in self._above_tests or not self._hidden.isdisjoint(folders_above(path)):
            return True
        if path in self._fixed:
            return False
        is_test = path in self._listed or is_test_file(path) or self._in_suite(path) or self._holds_answers(path)
        return is_test or self._read_by_tests(real_path) or self._steers_tests(path) or self._shadows(real_path)

    def _in_suite(self, path: str) -> bool:
        """A package's own `test/` or `testing/` is part of the product, unless the tests are in it."""
        return any(
            "/" not in folder or _name(folder) == "tests" or folder in self._suite_folders
            for folder in _test_folders(path)
            if folder not in self._products
        )

    def _holds_answers(self, path: str) -> bool:
        return not path.endswith(".py") and (self._in_suite(path) or bool(_ANSWER_FILE.fullmatch(path)))

    def _read_by_tests(self, real_path: str) -> bool:
        """Whether it is data, outside any package, that the tests name or that lies in a folder for tests."""
        if real_path.endswith(".py") or not self.reference:
            return False
        if _test_folders(real_path.lower()):
            return True
        quoted = re.compile(rf"""["'/]{re.escape(real_path.rpartition("/")[2])}["']""")
        in_package = any(self._tree.get(f"{folder}/__init__.py") for folder in folders_above(real_path))
        return not in_package and self._tree.get(real_path) is not None and bool(quoted.search(self._tests_text))

    @cached_property
    def _tests_text(self) -> str:
        blobs = (self._tree.get(path) for path in self._test_files if is_test_file(path) and ".." not in path)
        return "\n".join([self._test_patch, *(blob.data.decode(errors="replace") for blob in blobs if blob)])

    def _steers_tests(self, path: str) -> bool:
        name = _name(path)
        if name in _BUILD_FILES:
            # `pkg/setup.py` is often a plain module. Without a reference fix, any of them may hold the bug.
            return bool(self.reference) and (name != "setup.py" or path == name)
        parts = path.split("/")
        return (
            name in _HOOK_FILES
            or path in self._scripts
            or any(part.endswith(_HOOK_ENDINGS) or part.partition(".")[0] in _HOOK_MODULES for part in parts)
        )

    def _shadows(self, real_path: str) -> bool:
        """Whether the path makes a new top-level module with the name of one that the tests may import."""
        for top in (*folders_above(real_path), real_path):
            root, _, name = top.lower().rpartition("/")
            importable = "." not in name or name.endswith((".py", ".so", ".pyd"))
            if importable and root in self._import_roots and name.partition(".")[0] in self._modules:
                planned = any(top.lower() in (path, *folders_above(path)) for path in self._fixed)
                entry = self._tree.get(top)
                if entry == FOLDER:  # a plain folder called `json` shadows nothing until it is a package
                    start = f"{top}/__init__.py"
                    return real_path.lower() == start.lower() and not planned and self._tree.get(start) is None
                return entry is None and not planned
        return False

    def allowed_config(self, path: str, wanted: Blob | None) -> Blob | None:
        """The patch's version of a file that holds both the project's settings and the test runner's."""
        original = self._tree.get(path)
        try:
            fixed = self._tree.preview([file for file in self.reference if file.path == path]).get(path, original)
        except PatchError as error:
            raise Fault(f"The task's reference fix does not apply ({error}). Run `darl tasks check` on it.") from error
        if _with_runner_settings_of(original, fixed, path) != fixed:
            return wanted  # the bug is in the runner's settings
        return _with_runner_settings_of(original, wanted, path)


def _name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _test_folders(path: str) -> list[str]:
    return [folder for folder in folders_above(path) if _name(folder) in _TEST_FOLDERS]


def _is_doctest(test: str) -> bool:
    """pytest names a doctest by its dotted path, as in `pkg/calc.py::pkg.calc.add`."""
    path, _, name = test.partition("::")
    module = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
    return path.endswith(".py") and not is_test_file(path) and module in name.split(".")


def _with_runner_settings_of(original: Blob | None, changed: Blob | None, path: str) -> Blob | None:
    """`changed` with the runner's settings as in `original`; `original` itself if they cannot be told apart."""
    old, new = (entry.data if entry else b"" for entry in (original, changed))
    if changed and changed.mode == SYMLINK:
        return original
    kept = _sections(old, runner=True)
    if [section.strip() for section in _sections(new, runner=True)] != [section.strip() for section in kept]:
        new = b"\n".join(_sections(new, runner=False) + kept)
        changed = Blob(FILE, new)
    # TOML can set a table from outside its section, and a plugin can be declared as an entry point.
    same = _toml_settings(new) == _toml_settings(old) if path.lower().endswith(".toml") else True
    return changed if same and new.count(b"pytest11") == old.count(b"pytest11") else original


def _sections(text: bytes, *, runner: bool) -> list[bytes]:
    return [section for section in _SECTION_START.split(text) if bool(_RUNNER_SECTION.match(section)) == runner]


def _toml_settings(text: bytes) -> Any:
    try:
        return tomllib.loads(text.decode()).get("tool", {}).get("pytest")
    except (ValueError, AttributeError, RecursionError):
        return "unreadable"
