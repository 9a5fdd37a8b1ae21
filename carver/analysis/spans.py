"""The least and the greatest value of an integer expression.

TVM's own bounds do not let a value wrap: it puts a uint8 that is cast to int8 between 0 and 127.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from carver import _tir
from carver._tir import Expr, Load, bits_of, dtype_of, find, is_integer

Span = tuple[int, int]

_DECIDED_BY_BOUNDS = (
    *(tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE),
    *(tirx.Min, tirx.Max, tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod),
)
# Operators that have their extremes where their operands do, given a positive divisor or a valid shift.
_MONOTONIC: dict[Any, Callable[[int, int], int]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.minimum: min,
    np.maximum: max,
    np.floor_divide: operator.floordiv,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
}


def spans_of(root: Expr) -> dict[Expr, Span]:
    """Return the span of each integer and each condition within `root`."""
    spans: dict[Expr, Span] = {}
    for node in find(root, Expr):
        if node in spans or not _tir.is_scalar(node):
            continue
        if dtype_of(node) == "bool":
            spans[node] = 0, 1
        elif is_integer(node):
            found = _unwrapped(node, spans)
            spans[node] = found if found and _within(found, _whole(node)) else _whole(node)
    return spans


def with_hidden_wraps(value: Expr) -> Expr:
    """Write as `~~x` data that may have wrapped and is then compared or divided. TVM has no bounds for that."""

    def hidden(operand: Expr) -> Expr:
        if not is_integer(operand) or not find(operand, Load):
            return operand
        spans = spans_of(operand)
        return ~~operand if any(_is_misjudged(node, spans) and find(node, Load) for node in spans) else operand

    def change(node: Expr) -> Expr:
        a, b = hidden(node.a), hidden(node.b)
        return node if a.same_as(node.a) and b.same_as(node.b) else type(node)(a, b)

    return _tir.rewrite(value, _DECIDED_BY_BOUNDS, change)


def _is_misjudged(node: Expr, spans: dict[Expr, Span]) -> bool:
    if not is_integer(node):
        return False
    whole, found = _whole(node), _unwrapped(node, spans)
    wraps = found is not None and not _within(found, whole)
    if isinstance(node, tirx.Cast):
        return found is not None and wraps and not _within(whole, found)
    # For CUDA, narrow arithmetic becomes a cast of a uint32's. Wide signed arithmetic must not overflow.
    overflows = (_tir.operator(node) or [None])[0] in (np.add, np.subtract, np.multiply, np.left_shift)
    return overflows and (bits_of(node) < 32 or (wraps and whole[0] == 0))


def _whole(node: Expr) -> Span:
    least = -(1 << bits_of(node) - 1) * dtype_of(node).startswith("int")
    return least, least + (1 << bits_of(node)) - 1


def _within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _unwrapped(node: Expr, spans: dict[Expr, Span]) -> Span | None:
    if isinstance(node, tirx.IntImm):
        return node.value, node.value
    if isinstance(node, tirx.Cast):
        return spans.get(node.value)
    function, operands = _tir.operator(node) or (None, ())
    if len(operands) < 2:
        return None
    a, b = (spans[operand] for operand in operands[-2:])
    naturals = [high for low, high in (a, b) if low >= 0]
    if function is np.where:
        return min(a + b), max(a + b)
    if function is np.bitwise_and:
        return (0, min(naturals)) if naturals else None
    if function in (np.bitwise_or, np.bitwise_xor):
        return (0, (1 << max(naturals).bit_length()) - 1) if naturals[1:] else None
    if isinstance(node, tirx.FloorMod | tirx.Mod):
        return (1 - b[1] if isinstance(node, tirx.Mod) and a[0] < 0 else 0, b[1] - 1) if b[0] > 0 else None
    if isinstance(node, tirx.Div) and a[0] >= 0:
        function = np.floor_divide
    if function in (np.left_shift, np.right_shift):
        b = min(max(b[0], 0), bits_of(node)), min(max(b[1], 0), bits_of(node))
    if function not in _MONOTONIC or (function is np.floor_divide and b[0] <= 0):
        return None
    ends = [_MONOTONIC[function](x, y) for x in a for y in b]
    return min(ends), max(ends)
