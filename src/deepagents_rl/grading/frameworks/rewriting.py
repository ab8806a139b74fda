"""Rewriting the tests' code so that it tells what it compares, and when it fails.

The new code calls `__darl__(event, place, value)`, which returns `value`. No comparison moves into a function of
ours, so warnings and tracebacks keep their frames.
"""

import ast
import gc
import tokenize
from collections import Counter
from types import FunctionType
from typing import Any

from .project import Project, codes_in

OBSERVER = "__darl__"
_FALLBACK = "{0} = getattr(__import__('builtins'), '{0}', lambda *told: told[-1])".format(OBSERVER)
"""pytest may cache the new code, and load it in a process that the grader does not watch."""
_EVENTS = {ast.Eq: "==", ast.NotEq: "==", ast.In: "in", ast.Lt: "<", ast.LtE: "<", ast.Gt: ">", ast.GtE: ">"}  # type: Any
_MOST_GUARDS = 4
"""Inside one another. Python allows 20 nested blocks."""
_ABOUT_CALLS = ("assert_called", "assert_awaited", "assert_any_", "assert_has_")
"""A mock's assertions, which compare the arguments that it has recorded."""
_COMPARE_NOTHING = ("assertRaises", "assertWarns", "assertIs", "assertTrue", "assertFalse")


def compile_observed(source: Any, file: str, path: str, mode: str = "exec", flags: int = 0) -> Any:
    """Like `compile`, for text or a syntax tree. `path` is the file's name in the report."""
    tree = source if isinstance(source, ast.AST) else compile(source, file, mode, flags | ast.PyCF_ONLY_AST, True)  # type: Any
    _Rewriter(path, everywhere=mode == "single").generic_visit(tree)
    if mode == "exec":
        fallback = ast.parse(_FALLBACK).body
        first = [_must_lead(statement) for statement in [*tree.body, fallback[0]]].index(False)
        tree.body[first:first] = fallback
    return compile(tree, file, mode, flags, True)


def observe_loaded(files: Any, project: Project) -> None:
    """Give the new code to the functions of test files that have been imported as they were written."""
    codes = {}
    for file in files:
        with tokenize.open(file) as source:
            found = list(codes_in(compile_observed(source.read(), file, project.path(file))))
        counts = Counter(map(_place, found))
        codes.update({_place(code): code for code in found if counts[_place(code)] == 1})
    for function in gc.get_objects() if codes else ():
        if type(function) is FunctionType and _place(function.__code__) in codes:
            function.__code__ = codes[_place(function.__code__)]


def _place(code: Any) -> Any:
    return code.co_filename, code.co_firstlineno, code.co_name, code.co_freevars


def _must_lead(statement: Any) -> bool:
    return _is_text(statement) or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")


def _is_text(statement: Any) -> bool:
    return isinstance(statement, ast.Expr) and type(statement.value).__name__ in ("Str", "Constant")


class _Rewriter(ast.NodeTransformer):
    """Outside assertions it changes only test functions: others may be data, which a test inspects or compiles."""

    def __init__(self, path: str, everywhere: bool) -> None:
        self._path, self._function, self._active = path, "", everywhere
        self._depth = 0
        self._counts = Counter()  # type: Any

    def visit_FunctionDef(self, node: Any) -> Any:
        outer = self._function, self._active
        self._function, self._active = outer[0] or node.name, not outer[0] and node.name.startswith("test")
        holder = ast.Module(body=node.body, type_ignores=[])
        self.generic_visit(holder)
        lead = int(_is_text(holder.body[0]))
        if self._active and holder.body[lead:]:
            holder.body[lead:] = [self._tell("ran", holder.body[lead]), self._guard(holder.body[lead:], "Exception")]
        node.body = holder.body
        self._function, self._active = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_With(self, node: Any) -> Any:
        self._depth += 1
        self.generic_visit(node)
        self._depth -= 1
        if self._active and self._depth < _MOST_GUARDS:  # a context manager can swallow a failure
            node.body = [self._guard(node.body, "AssertionError")]
        return node

    def visit_If(self, node: Any) -> Any:
        targets = getattr(node.body[0], "targets", [None])
        if getattr(targets[0], "id", "").startswith("@py_format"):  # pytest's own code, which explains a failure
            node.test = self.visit(node.test)
            return node
        return self.generic_visit(node)

    def visit_Assert(self, node: Any) -> Any:
        active, self._active = self._active, True
        self.generic_visit(node)
        self._active = active
        return node

    def visit_Call(self, node: Any) -> Any:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if not name.startswith("assert"):
            return self.generic_visit(node)
        self.visit_Assert(node)
        if name.startswith(_ABOUT_CALLS) and isinstance(node.func, ast.Attribute):
            node.func.value = self._call("calls", self._next_place(), node.func.value)
        elif len(node.args) > 1 and not name.startswith(_COMPARE_NOTHING) and ast.Starred not in map(type, node.args):
            event = "in" if name == "assertIn" else "<" if "Less" in name else ">" if "Greater" in name else "=="
            node.args[:2] = self._compared(node.args[:2], [event])
        return node

    def visit_Compare(self, node: Any) -> Any:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        in_rewritten_assert = any(getattr(operand, "id", "").startswith("@py_") for operand in operands)
        events = [_EVENTS.get(type(operator), "") for operator in node.ops]
        if (self._active or in_rewritten_assert or self._function.startswith(("assert", "check"))) and any(events):
            node.left, *node.comparators = self._compared(operands, events)
        return node

    def _compared(self, operands: Any, events: Any) -> Any:
        """An event that ends in `+` is followed by another operand."""
        place = self._next_place()
        events = [event + "+" for event in ["", *events[:-1]]] + events[-1:]
        return [self._call(event, place, operand) for event, operand in zip(events, operands)]

    def _next_place(self) -> str:
        self._counts[self._function] += 1
        return "{}::{}#{}".format(self._path, self._function, self._counts[self._function])

    def _guard(self, body: Any, error: str) -> Any:
        caught, again = _at(body[0], ast.Name(error, ast.Load())), _at(body[0], ast.Raise(None, None))
        handler = _at(body[0], ast.ExceptHandler(caught, None, [self._tell("raised", body[0]), again]))
        return _at(body[0], ast.Try(body, [handler], [], []))

    def _tell(self, event: str, near: Any) -> Any:
        return _at(near, ast.Expr(self._call(event, self._function, _at(near, _text("")))))

    def _call(self, event: str, place: str, value: Any) -> Any:
        arguments = [_at(value, _text(event)), _at(value, _text(place)), value]
        return _at(value, ast.Call(_at(value, ast.Name(OBSERVER, ast.Load())), arguments, []))


_text = getattr(ast, "Constant", None) or ast.Str  # type: Any


def _at(near: Any, node: Any) -> Any:
    return ast.copy_location(node, near)
