"""Tidying a formula whose producers are inlined, so that it shows what it depends on."""

from tvm import tirx

from carver._tir import (
    Call,
    Expr,
    Load,
    Var,
    branches,
    buffer_of,
    dtype_of,
    find,
    is_integer,
    is_zero,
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

    return rewrite(value, (Load, tirx.Sub, tirx.Select, Call), change)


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
