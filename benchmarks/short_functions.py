"""pytest projects of short functions, for `darl tasks make`.

They come from MBPP (Austin et al., 2021; CC BY 4.0) and HumanEval (Chen et al., 2021; MIT). A 135M model cannot find
its way in a thousand-line file, so each function has a file of its own, and each of its asserts is a test.
"""

import ast
import builtins
import gzip
import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MBPP_SHA256 = "ccf64ceae9c5403bf50a044cb6d505bfd2a2963ee58338ba268fd65beab92a9f"
HUMANEVAL_SHA256 = "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef"
MAX_LINES = 14
MAX_ASSERT_CHARS = 110
_FUNCTIONS_A_TEST_FILE = 16


class Row(NamedTuple):
    module: str
    code: ast.Module
    asserts: list[str]


class Problem(NamedTuple):
    module: str
    function: str
    source: str
    asserts: list[str]


def read_problems(mbpp: Path, humaneval: Path) -> tuple[list[Problem], list[Problem]]:
    """From `mbpp.jsonl` and `HumanEval.jsonl.gz`. No function of the second repeats one of the first."""
    first, second = _original(mbpp, MBPP_SHA256), gzip.decompress(_original(humaneval, HUMANEVAL_SHA256))
    seen: set[str] = set()
    with warnings.catch_warnings(action="ignore"):  # regular expressions in plain strings
        return (
            list(distinct_problems((mbpp_row(json.loads(line)) for line in first.splitlines()), seen)),
            list(distinct_problems((humaneval_row(json.loads(line)) for line in second.splitlines()), seen)),
        )


def write_project(problems: Sequence[Problem], folder: Path) -> None:
    files = {"pyproject.toml": f'[project]\nname = "{folder.name}"\nversion = "1"\n', "funcs/__init__.py": ""}
    files |= {f"funcs/{problem.module}.py": problem.source for problem in problems}
    for number, start in enumerate(range(0, len(problems), _FUNCTIONS_A_TEST_FILE)):
        files[f"tests/test_{number}.py"] = _tests(problems[start : start + _FUNCTIONS_A_TEST_FILE])
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, encoding="utf-8")


def mbpp_row(row: dict[str, Any]) -> Row:
    asserts = [ast.unparse(ast.parse(line.strip())) for line in row["test_list"]]
    return Row(f"m{row['task_id']}", ast.parse(row["code"]), asserts)


def humaneval_row(row: dict[str, Any]) -> Row:
    """Without its docstring, as MBPP's functions are, and with the asserts that stand alone."""
    code = ast.parse(row["prompt"] + row["canonical_solution"])
    for node in ast.walk(code):
        if isinstance(node, ast.FunctionDef):
            node.body = [s for s in node.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))]
    (check,) = (node for node in ast.parse(row["test"]).body if isinstance(node, ast.FunctionDef))
    asserts = []
    for test in (statement.test for statement in check.body if isinstance(statement, ast.Assert)):
        names = [node for node in ast.walk(test) if isinstance(node, ast.Name) and not hasattr(builtins, node.id)]
        if {name.id for name in names} == {"candidate"}:
            for name in names:
                name.id = row["entry_point"]
            asserts.append(f"assert {ast.unparse(test)}")
    return Row(f"h{row['task_id'].partition('/')[2]}", code, asserts)


def distinct_problems(rows: Iterable[Row], seen: set[str]) -> Iterator[Problem]:
    """The short ones. A function with an earlier one's name or structure could leak a held-out fix, so it goes."""
    for module, tree, asserts in rows:
        code = [node for node in tree.body if not isinstance(node, ast.Import | ast.ImportFrom)]
        if len(code) != 1 or not isinstance(function := code[0], ast.FunctionDef) or function.name.startswith("test"):
            continue
        if any(isinstance(node, ast.While) for node in ast.walk(function)):  # a bug there is usually a hang
            continue
        source = ast.unparse(tree) + "\n"
        short = source.count("\n") <= MAX_LINES and any(len(line) <= MAX_ASSERT_CHARS for line in asserts)
        marks = {function.name.lower().replace("_", ""), _structure(function)}
        if short and seen.isdisjoint(marks):
            seen |= marks
            yield Problem(module, function.name, source, asserts)


def _original(path: Path, sha256: str) -> bytes:
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() != sha256:
        raise SystemExit(f"{path} is not the original file, so it would give other tasks. See docs/results.md.")
    return data


def _structure(function: ast.FunctionDef) -> str:
    """The function with its own names numbered in order."""
    own = {function.name} | {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    own |= {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    numbers: dict[str, str] = {}
    copy = ast.parse(ast.unparse(function))
    for node in ast.walk(copy):
        for field in ("name", "arg", "id"):
            if (name := getattr(node, field, None)) in own:
                setattr(node, field, numbers.setdefault(name, f"v{len(numbers)}"))
    return ast.unparse(copy)


def _tests(problems: Sequence[Problem]) -> str:
    imports = "".join(f"from funcs.{problem.module} import {problem.function}\n" for problem in problems)
    asserts = [line for problem in problems for line in problem.asserts]
    return imports + "".join(f"\n\ndef test_{number}():\n    {line}\n" for number, line in enumerate(asserts))
