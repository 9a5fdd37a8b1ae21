"""Tidying a formula whose producers are inlined, so that it shows what it depends on."""

from operator import lshift, rshift

import numpy as np
from tvm import tirx

from carver._tir import (
    Analyzer,
    Call,
    Expr,
    Load,
    Var,
    bits_of,
    branches,
    buffer_of,
    cast,
    dtype_of,
    find,
    is_integer,
    is_zero,
    operator,
    rewrite,
    same,
    with_indices,
)
from carver.analysis.layout import analyzer_over


def simplified(value: Expr, extents: dict[Var, Expr]) -> Expr:
    """Simplify indices, which a reshape leaves seeming to use every iterator, and drop what has no effect.

    That is padding that is never read, and a zero point of zero.
    """
    analyzer = analyzer_over(extents)

    def unwrapped(node: tirx.FloorMod) -> Expr:
        """TVM keeps the `i % tokens` of a reshape if that size is symbolic."""
        return node.a if analyzer.can_prove(node.a >= 0) and analyzer.can_prove(node.a < node.b) else node

    def simplify(index: Expr) -> Expr:
        return index if find(index, Load) else rewrite(analyzer.simplify(index), tirx.FloorMod, unwrapped)

    def change(node: Expr) -> Expr:
        if isinstance(node, Load):
            return with_indices(node, map(simplify, node.indices))
        if isinstance(node, tirx.Sub):
            return node.a if is_zero(node.b) else node
        if (parts := branches(node)) is None or find(parts[0], Load):
            return node
        return parts[1] if analyzer.can_prove(parts[0]) else _with_one_word(node)

    value = rewrite(value, (Load, tirx.Sub, tirx.Select, Call), change)
    return rewrite(value, Expr, lambda node: _with_valid_count(node, analyzer))


def _with_valid_count(shift: Expr, analyzer: Analyzer) -> Expr:
    """A shift's count may be out of range where its branch is not taken, and TVM fails as it folds that constant."""
    function, operands = operator(shift) or (None, ())
    if function not in (np.left_shift, np.right_shift) or find(operands[1], Load):
        return shift

    def natural(node: tirx.Cast) -> Expr:
        may_wrap = dtype_of(node).startswith("uint") and is_integer(node.value)
        if not may_wrap or analyzer.const_int_bound(node.value).min_value >= 0:
            return node
        return tirx.max(node.value, cast(dtype_of(node.value), 0)).astype(dtype_of(node))

    value, count = operands[0], rewrite(operands[1], tirx.Cast, natural)
    bound, zero, last = analyzer.const_int_bound(count), cast(dtype_of(count), 0), bits_of(shift) - 1
    shifted = lshift if function is np.left_shift else rshift
    if find(value, Load) or (bound.min_value >= 0 and bound.max_value <= last):  # Only a number's shift is folded.
        return shift if count.same_as(operands[1]) else shifted(value, count)
    most = cast(dtype_of(count), last)
    return shifted(shifted(value, tirx.min(tirx.max(count, zero), most)), (count > most).astype(dtype_of(count)))


def _with_one_word(choice: Expr) -> Expr:
    """Return a choice between fields of two words of one buffer, as concatenation gives, with one load for both."""
    condition, *sides = branches(choice) or ()
    first, second = (find(side, Load) for side in sides)
    if not first or not second or not is_integer(first[0]) or not buffer_of(first[0]).same_as(buffer_of(second[0])):
        return choice
    if same(first[0], second[0]) or not all(same(x, loads[0]) for loads in (first, second) for x in loads):
        return choice
    pairs = zip(first[0].indices, second[0].indices, strict=True)
    indices = [i if same(i, j) else tirx.Select(condition, i, j.astype(dtype_of(i))) for i, j in pairs]
    word = with_indices(first[0], indices)
    return rewrite(choice, Load, lambda _: word)
