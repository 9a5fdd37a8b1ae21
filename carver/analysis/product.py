"""A block that sums a product: its two operands, and which of its iterators are batch, m, n and k."""

from collections.abc import Iterator
from functools import reduce
from itertools import product

import numpy as np
from tvm import tirx

from carver._tir import (
    Analyzer,
    Expr,
    Load,
    Var,
    bits_of,
    buffers_of,
    dtype_of,
    find,
    is_integer,
    same,
    substitute,
    uses,
)
from carver.analysis.blocks import Block
from carver.analysis.layout import is_in_bounds, without_padding
from carver.analysis.tables import holds, small_range

_MOST_FACTORS = 8


def term_of(block: Block) -> Expr | None:
    """Return the term of a block that is `C = 0; C += term`, or None for any other block."""
    store, init = block.store, block.init
    if store is None or not isinstance(init, tirx.BufferStore) or not isinstance(store.value, tirx.Add):
        return None
    element = tirx.BufferLoad(store.buffer, store.indices)
    zeroed = same(tirx.BufferLoad(init.buffer, init.indices), element) and getattr(init.value, "value", None) == 0
    for total, term in ((store.value.a, store.value.b), (store.value.b, store.value.a)):
        if zeroed and same(total, element) and not uses(term, store.buffer):
            return term
    return None


def split_product(main: Block, term: Expr) -> tuple[Expr, Expr] | None:
    """Return the term as A * B, with B the side that has the output's last axis, or None if it is no such product."""
    assert main.store is not None
    # We sum in float32 or wider in any case, but a cast to an integer truncates each term.
    while isinstance(term, tirx.Cast) and not is_integer(term.value) and not is_integer(term):
        term = term.value
    inner, condition = without_padding(term)
    if condition is not None and not find(condition, Load):
        sides = split_product(main, inner)
        return sides and _masked(main, sides, condition)
    term = _opened(term)
    if not isinstance(term, tirx.Mul) and not _is_divided_product(term):
        return None
    spatial = [index for index in main.store.indices if isinstance(index, Var)]

    def badness(sides: tuple[Expr, Expr]) -> tuple[int, ...]:
        """A scale of one row or one block of rows uses no iterator that says whose it is. Alone it is no operand."""
        shared = sum(uses(sides[0], var) and uses(sides[1], var) for var in spatial)
        counts = [len(list(_factors(side))) for side in sides]
        bare_scales = sum(not _changes_at_each_step(side, main) for side in sides)
        return shared, bare_scales, sides is not groupings[0], abs(counts[0] - counts[1])

    # In (a * code) * scale the scale belongs with the code: regroup if that leaves fewer iterators on both sides.
    factors = list(_factors(term))
    groupings = [(term.a, term.b)] if isinstance(term, tirx.Mul) else []
    groupings += _groupings(factors)
    for i, factor in enumerate(factors):  # The same for float32(a * code) * scale.
        if not (opened := _opened(factor)).same_as(factor):
            groupings += _groupings([*factors[:i], *_factors(opened), *factors[i + 1 :]])
    contractions = (
        sides
        for sides in sorted(groupings, key=badness)
        if all(find(side, Load) and all(uses(side, var) for var in main.reduced) for side in sides)
    )
    if (found := next(contractions, None)) is None:
        return None
    left, right = found
    own = [var for var in spatial if uses(left, var) != uses(right, var)]
    if not own and (spatial or main.reduced) and buffers_of(left) == buffers_of(right):
        return None  # A sum of squares, as in a norm.
    last = main.store.indices[-1] if main.store.indices else None
    if own and isinstance(last, Var) and uses(left, own[-1]):
        left, right = right, left
    return left, right


def _masked(main: Block, sides: tuple[Expr, Expr], condition: Expr) -> tuple[Expr, Expr] | None:
    """Move a condition on the product, such as a convolution's padding, to the operands whose iterators it tests."""
    tested = [var for var in main.extents if uses(condition, var)]

    def padded(value: Expr) -> Expr:
        if isinstance(value, tirx.Cast) and "e8m0" not in dtype_of(value.value):  # That type has no zero.
            return padded(value.value).astype(dtype_of(value))
        return tirx.if_then_else(condition, value, tirx.const(0, dtype_of(value)))

    takes = [all(uses(side, var) for var in tested) for side in sides]
    unmasked = (side for taken, side in zip(takes, sides, strict=True) if not taken)
    if not any(takes) or not all(is_in_bounds(side, main.extents) for side in unmasked):
        return None
    left, right = (padded(side) if taken else side for taken, side in zip(takes, sides, strict=True))
    return left, right


def iterator_kinds(main: Block, left: Expr, right: Expr) -> dict[str, list[Var]]:
    """Sort the iterators into batch, m, n and k by which operands they index."""
    assert main.store is not None
    kinds: dict[str, list[Var]] = {"batch": [], "m": [], "n": [], "k": list(main.reduced)}
    for var in (index for index in main.store.indices if isinstance(index, Var)):
        in_a, in_b = uses(left, var), uses(right, var)
        kinds["batch" if in_a and in_b else "n" if in_b else "m"].append(var)
    return kinds


def _changes_at_each_step(value: Expr, main: Block) -> bool:
    """Whether the second term of the sum, along any of its iterators, reads other data than the first."""
    analyzer, first = Analyzer(), dict.fromkeys(main.reduced, 0)
    terms = [analyzer.simplify(substitute(value, first | step)) for step in ({}, *({var: 1} for var in main.reduced))]
    return not all(same(terms[0], term) for term in terms[1:])


def _factors(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, tirx.Mul):
        yield from _factors(expr.a)
        yield from _factors(expr.b)
    elif _is_divided_product(expr):
        yield from _factors(_opened(expr.a))
        yield tirx.Div(tirx.const(1, dtype_of(expr)), expr.b)
    else:
        yield expr


def _is_divided_product(expr: Expr) -> bool:
    if not isinstance(expr, tirx.Div) or is_integer(expr):
        return False
    return isinstance(_opened(expr.a), tirx.Mul) or _is_divided_product(expr.a)


def _times(product: Expr, factor: Expr) -> Expr:
    """Divide where the user did, as a reciprocal would be rounded."""
    is_reciprocal = isinstance(factor, tirx.Div) and isinstance(factor.a, tirx.FloatImm) and factor.a.value == 1
    return product / factor.b if is_reciprocal else product * factor


def _opened(factor: Expr) -> Expr:
    """Return a product that is cast to a wide type as the product of the casts, and anything else as it is."""
    if not isinstance(factor, tirx.Cast) or not isinstance(factor.value, tirx.Mul) or bits_of(factor) < 32:
        return factor
    inner = factor.value
    if is_integer(inner):
        a, b = small_range(inner.a), small_range(inner.b)
        if not a or not b or not holds(dtype_of(inner), np.outer([a[0], a[-1]], [b[0], b[-1]])):  # It may wrap.
            return factor
    elif is_integer(factor):
        return factor
    return inner.a.astype(dtype_of(factor)) * inner.b.astype(dtype_of(factor))


def _groupings(factors: list[Expr]) -> Iterator[tuple[Expr, Expr]]:
    if 2 < len(factors) <= _MOST_FACTORS:
        for sides in list(product((0, 1), repeat=len(factors) - 1))[1:]:
            left, right = ([f for f, s in zip(factors, (0, *sides), strict=True) if s == side] for side in (0, 1))
            yield reduce(_times, left), reduce(_times, right)
