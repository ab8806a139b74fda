"""Working out from a project's files what its tests need, and how to run them."""

import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from deepagents_rl.tasks import fields
from deepagents_rl.tasks.sources.metadata import (
    ini_file,
    pkg_info,
    project_name,
    project_text,
    pyproject,
    setup_arguments,
    toml_file,
)

_TEST_GROUP = re.compile(r"(?:unit-?)?test(?:s|ing)?")
_DEV_GROUP = re.compile(r"dev(?:elop(?:ment)?)?")
# These would slow the tests down, reorder them, or fail a run that covers only some of the code.
_UNWANTED_PACKAGE = re.compile(
    r"coverage|coveralls|codecov|pytest-(?:cov|xdist|randomly|random-order|sugar|black|flake8|mypy|ruff|checkdocs|enabler)"
    r"|tox.*|nox|pre-commit|mypy|pyright|ruff|black|isort|flake8.*|pylint|sphinx.*|twine|types-.*"
)
_UNWANTED_OPTION = re.compile(
    r"--(?:no-)?cov.*|-n(?:\d+|auto)?|--(?:numprocesses|dist|maxfail|durations|color)(?:=.*)?|-x|--exitfirst|--lf|--ff"
    r"|--doctest.*|--(?:black|flake8|mypy|ruff)"
)


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def detect_requirements(tree: Path) -> list[str]:
    """The project's dependencies and those of its tests, wherever it declares them."""
    groups: dict[str, list[Any]] = {}
    for group, items in _declared(tree):
        listed = items.splitlines() if isinstance(items, str) else items if isinstance(items, list | tuple) else []
        groups.setdefault(canonicalize_name(group), []).extend(listed)
    pending = ["", *(list(filter(_TEST_GROUP.fullmatch, groups)) or filter(_DEV_GROUP.fullmatch, groups))]
    own, found = project_name(tree), []
    for group in pending:
        for item in groups.pop(canonicalize_name(group), ()):
            if isinstance(item, dict):
                pending.append(str(item.get("include-group", "")))
                continue
            try:
                text = fields.requirement(re.split(r"\s+(?:#|--|\\)", str(item))[0].strip())
            except ValueError:  # a comment, an option or a path
                continue
            if name_of(text) == own:
                pending += sorted(Requirement(text).extras)
            elif not _UNWANTED_PACKAGE.fullmatch(name_of(text)):
                found.append(str(Requirement(text)))
    return sorted(set(found))


def _declared(tree: Path) -> Iterator[tuple[str, Any]]:
    """Groups of requirements by name. The group with no name is the project's own."""
    table, config, setup = pyproject(tree), ini_file(tree / "setup.cfg"), setup_arguments(tree)
    project, poetry = table.get("project", {}), table.get("tool", {}).get("poetry", {})
    yield "", project.get("dependencies")
    yield from project.get("optional-dependencies", {}).items()
    yield from table.get("dependency-groups", {}).items()
    yield "", _poetry_names(poetry.get("dependencies", {}))
    yield "dev", _poetry_names(poetry.get("dev-dependencies", {}))
    for name, group in poetry.get("group", {}).items():
        yield name, _poetry_names(group.get("dependencies", {}))
    for key, name in (("install_requires", ""), ("tests_require", "test")):
        if items := setup.get(key) or config.get("options", key, fallback=None):
            yield name, items
    yield from (setup.get("extras_require") or {}).items()
    yield from config.items("options.extras_require") if config.has_section("options.extras_require") else ()
    for line in pkg_info(tree).get_all("Requires-Dist", []):
        extra = re.search(r"""(?:;|and) *extra *== *['"]([\w.-]+)['"]""", line)
        yield (extra[1], [line.replace(extra[0], "")]) if extra else ("", [line])
    for file in sorted((tree / import_root(tree)).glob("*.egg-info/requires.txt")):
        sections = re.split(r"^\[(.*)\]$", project_text(file), flags=re.MULTILINE)
        for heading, lines in zip(["", *sections[1::2]], sections[::2], strict=True):
            name, _, marker = heading.partition(":")
            yield name, [f"{line}; {marker}" if marker else line for line in lines.split()]
    yield "dev", ini_file(tree / "tox.ini").get("testenv", "deps", fallback=None)
    if not (project or poetry or pkg_info(tree) or "install_requires" in setup):
        yield "", project_text(tree / "requirements.txt")
    for pattern in ("*requirements*.txt", "requirements/*.txt", "test*/requirements.txt"):
        for file in sorted(tree.glob(pattern)):
            if name := str(file.relative_to(tree).with_suffix("")).replace("requirements", "").strip("-_./"):
                yield name, project_text(file)


def _poetry_names(dependencies: dict[str, Any]) -> list[str]:
    """Poetry writes versions in a syntax of its own, so only the names are taken."""
    local_or_optional = {"optional", "path", "git", "url"}
    return [
        name
        for name, spec in dependencies.items()
        if name != "python" and not (isinstance(spec, dict) and any(map(spec.get, local_or_optional)))
    ]


def import_root(tree: Path) -> str:
    """The folder that holds the project's packages."""
    holders = (name for name in ("src", "lib") if any((tree / name).rglob("*.py")))
    return next((name for name in holders if not (tree / name / "__init__.py").exists()), ".")


def detect_test_command(tree: Path) -> str:
    """A command that runs all the tests, on the code in the tree."""
    # Always set, so that a test which starts another Python in this folder finds the project too.
    # With its own styles, pytest takes five times as long over a bug that breaks a hundred tests.
    command = f"PYTHONPATH={import_root(tree)} python -m pytest --tb=native -p no:cacheprovider"
    options = _configured_options(tree)
    kept = list(_wanted_options(options))
    return command if kept == options else f"{command} -o {shlex.quote('addopts=' + shlex.join(kept))}"


def _configured_options(tree: Path) -> list[str]:
    table = pyproject(tree).get("tool", {}).get("pytest", {})
    options = (  # in pytest's order
        toml_file(tree / "pytest.toml").get("pytest", {}).get("addopts")
        or toml_file(tree / ".pytest.toml").get("pytest", {}).get("addopts")
        or ini_file(tree / "pytest.ini").get("pytest", "addopts", fallback=None)
        or ini_file(tree / ".pytest.ini").get("pytest", "addopts", fallback=None)
        or table.get("ini_options", table).get("addopts")
        or ini_file(tree / "tox.ini").get("pytest", "addopts", fallback=None)
        or ini_file(tree / "setup.cfg").get("tool:pytest", "addopts", fallback="")
    )
    try:
        return shlex.split(options, comments=True) if isinstance(options, str) else list(map(str, options))
    except ValueError:
        return []


def _wanted_options(options: Iterable[str]) -> Iterator[str]:
    dropping = False
    for option in options:
        if _UNWANTED_OPTION.fullmatch(option):
            dropping = True
        elif dropping and not option.startswith("-"):  # the value of the option before
            dropping = False
        else:
            dropping = False
            yield option
