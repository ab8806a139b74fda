"""The kinds of bug. Each takes a node of a syntax tree, and gives the wrong nodes that could stand in its place."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import libcst as cst

T = TypeVar("T")
Wrong = Iterator[cst.CSTNode | cst.RemovalSentinel]


def _both_ways(*pairs: tuple[T, T]) -> dict[T, T]:
    return dict(pairs) | {second: first for first, second in pairs}


_Operators = dict[type[Any], type[Any]]
_FLIPPED: _Operators = _both_ways(
    (cst.Equal, cst.NotEqual),
    (cst.LessThan, cst.GreaterThan),
    (cst.LessThanEqual, cst.GreaterThanEqual),
    (cst.In, cst.NotIn),
    (cst.Is, cst.IsNot),
)
_BOUNDARY: _Operators = _both_ways((cst.LessThan, cst.LessThanEqual), (cst.GreaterThan, cst.GreaterThanEqual))
_ARITHMETIC: _Operators = _both_ways(
    (cst.Add, cst.Subtract),
    (cst.Multiply, cst.Divide),
    (cst.FloorDivide, cst.Modulo),
    (cst.BitAnd, cst.BitOr),
    (cst.LeftShift, cst.RightShift),
    (cst.AddAssign, cst.SubtractAssign),
    (cst.MultiplyAssign, cst.DivideAssign),
    (cst.BitAndAssign, cst.BitOrAssign),
)
_LOGIC: _Operators = _both_ways((cst.And, cst.Or))
_LOOKALIKES = _both_ways(
    ("min", "max"),
    ("any", "all"),
    ("floor", "ceil"),
    ("upper", "lower"),
    ("startswith", "endswith"),
    ("lstrip", "rstrip"),
    ("find", "rfind"),
    ("split", "rsplit"),
    ("partition", "rpartition"),
    ("ljust", "rjust"),
    ("keys", "values"),
    ("append", "extend"),
    ("union", "intersection"),
) | {"strip": "lstrip", "float": "int"}
_STRICT_BUILTINS = ("isinstance", "issubclass", "getattr", "setattr", "hasattr", "super")
"""Swapping their arguments only ever raises a TypeError that points at the line."""


def _other_operator(node: Any, table: _Operators) -> Wrong:
    old = node.operator
    if new := table.get(type(old)):
        spacing = {"whitespace_before": old.whitespace_before, "whitespace_after": old.whitespace_after}
        yield node.with_changes(operator=new(**spacing))


def _in_place_of(node: cst.BaseExpression, part: cst.BaseExpression) -> cst.BaseExpression:
    """`part`, with the brackets that let `node` span lines or bind as it did."""
    return part.with_changes(lpar=node.lpar, rpar=node.rpar) if node.lpar else part


def flipped_comparison(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.ComparisonTarget):
        yield from _other_operator(node, _FLIPPED)


def wrong_boundary(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.ComparisonTarget):
        yield from _other_operator(node, _BOUNDARY)


def wrong_operator(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.BinaryOperation | cst.AugAssign):
        on_text = any(isinstance(child, cst.BaseString) for child in node.children)
        yield from _other_operator(node, {} if on_text else _ARITHMETIC)


def swapped_and_or(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.BooleanOperation):
        yield from _other_operator(node, _LOGIC)


def negated_condition(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Not):
        yield _in_place_of(node, node.expression)
    elif isinstance(node, cst.If | cst.IfExp) and isinstance(node.test, cst.Name | cst.Attribute | cst.Call):
        yield node.with_changes(test=cst.UnaryOperation(cst.Not(), node.test))


def dropped_condition(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.BooleanOperation):
        yield _in_place_of(node, node.left)
        yield _in_place_of(node, node.right)


def off_by_one(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Integer) and node.value.isdigit() and len(node.value) < 10:
        yield node.with_changes(value=str(int(node.value) + 1))
        if int(node.value) > 0:
            yield node.with_changes(value=str(int(node.value) - 1))


def flipped_constant(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Name) and node.value in ("True", "False"):
        yield node.with_changes(value=str(node.value == "False"))


def wrong_function(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Call):
        name = node.func.attr if isinstance(node.func, cst.Attribute) else node.func
        if isinstance(name, cst.Name) and name.value in _LOOKALIKES:
            yield node.with_deep_changes(name, value=_LOOKALIKES[name.value])


def swapped_arguments(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Call) and not (isinstance(node.func, cst.Name) and node.func.value in _STRICT_BUILTINS):
        for at, (first, second) in enumerate(zip(node.args, node.args[1:], strict=False)):
            if not (first.keyword or first.star or second.keyword or second.star):
                swapped = (first.with_changes(value=second.value), second.with_changes(value=first.value))
                yield node.with_changes(args=(*node.args[:at], *swapped, *node.args[at + 2 :]))


def dropped_argument(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Call) and len(node.args) > 1:
        for at, argument in enumerate(node.args):
            if argument.keyword:
                rest = [*node.args[:at], *node.args[at + 1 :]]
                if at == len(rest):  # the new last argument closes the call as the old one did
                    ending = {"comma": argument.comma, "whitespace_after_arg": argument.whitespace_after_arg}
                    rest[-1] = rest[-1].with_changes(**ending)
                yield node.with_changes(args=rest)


def dropped_call(node: cst.CSTNode) -> Wrong:
    """`x = f(y)` becomes `x = y`, and `return y.f()` becomes `return y`."""
    if isinstance(node, cst.Assign | cst.Return) and isinstance(call := node.value, cst.Call):
        if len(call.args) == 1 and not (call.args[0].keyword or call.args[0].star):
            yield node.with_changes(value=_in_place_of(call, call.args[0].value))
        elif not call.args and isinstance(call.func, cst.Attribute):
            yield node.with_changes(value=_in_place_of(call, call.func.value))


def swapped_branches(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.IfExp):
        yield node.with_changes(body=node.orelse, orelse=node.body)


def swapped_break_continue(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Break | cst.Continue):
        yield (cst.Continue if isinstance(node, cst.Break) else cst.Break)(semicolon=node.semicolon)


def dropped_branch(node: cst.CSTNode) -> Wrong:
    if isinstance(node, cst.Else) or (isinstance(node, cst.If) and node.orelse is None):
        yield cst.RemoveFromParent()


def dropped_statement(node: cst.CSTNode) -> Wrong:
    """A call or an update. Without a plain assignment, the next use of its name would point at the gap."""
    if isinstance(node, cst.SimpleStatementLine):
        match node.body:
            case [cst.Expr(value=cst.Call()) | cst.AugAssign()]:
                yield cst.RemoveFromParent()
            case [cst.Assign(targets=[cst.AssignTarget(target=cst.Attribute() | cst.Subscript())])]:
                yield cst.RemoveFromParent()


KINDS: dict[str, Callable[[cst.CSTNode], Wrong]] = {
    kind.__name__: kind
    for kind in (
        flipped_comparison,
        wrong_boundary,
        wrong_operator,
        swapped_and_or,
        negated_condition,
        dropped_condition,
        off_by_one,
        flipped_constant,
        wrong_function,
        swapped_arguments,
        dropped_argument,
        dropped_call,
        swapped_branches,
        swapped_break_continue,
        dropped_branch,
        dropped_statement,
    )
}
