"""An operand as a product: its elements, the scales that groups of k share, and what does not depend on k."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul

import numpy as np
from tvm import tirx

from carver._tir import Expr, Load, bits_of, buffers_of, dtype_of, find, is_integer, same, uses
from carver.analysis.layout import Side
from carver.analysis.tables import holds, is_lossless, possible_values, run_length, without_widening

_SMALLEST_NORMAL = 2.0**-126  # of float32, under which the sums are no more exact than bfloat16 is


@dataclass(frozen=True, kw_only=True, eq=False)
class Factors:
    """whole = element * scale * outer, but for rounding. All are in terms of the user's iterators."""

    side: Side
    whole: Expr
    element: Expr
    scale: Expr | None = None
    group_size: int = 1
    outer: Expr | None = None

    @cached_property
    def element_values(self) -> np.ndarray | None:
        return possible_values(self.side.fused(self.element), self.side)

    @cached_property
    def scale_values(self) -> np.ndarray | None:
        return None if self.scale is None else possible_values(self.side.fused(self.scale), self.side)

    def element_fits(self, dtype: str) -> bool:
        if is_lossless(dtype_of(self.element), dtype):
            return True
        return self.element_values is not None and holds(dtype, self.element_values)

    def scaled_fits(self, dtype: str) -> bool:
        """Whether `dtype` holds each scale, and each element times each scale."""
        if self.scale_values is None or self.element_values is None:
            return False
        with np.errstate(all="ignore"):
            products = np.outer(self.element_values, self.scale_values).astype(np.float32).astype(float)
        return holds(dtype, self.scale_values) and holds(dtype, products[np.abs(products) >= _SMALLEST_NORMAL])


def factorise(value: Expr, side: Side, *, finely: bool) -> Factors:
    """`finely` takes a divisor for a factor too, and tells apart the codes and the scales that one buffer holds."""
    whole = without_widening(value)
    if is_integer(value) or bits_of(whole) == 64:
        return Factors(side=side, whole=whole, element=whole)
    loads = find(whole, Load)
    by_sources: dict[Hashable, list[Expr]] = {}
    for factor in _factors(whole, side, finely):
        by_sources.setdefault(_sources(factor, loads, finely), []).append(factor)
    factors = [_product(group) for group in by_sources.values()]
    outer = [factor for factor in factors if not uses(factor, *side.k.extents)]
    inner = [(f, run_length(side.fused(f), side.k, side.rows)) for f in factors if uses(f, *side.k.extents)]
    elements, scales = [f for f, size in inner if size == 1], [(f, size) for f, size in inner if size > 1]
    if not elements or not (outer or scales):
        return Factors(side=side, whole=whole, element=whole)
    return Factors(
        side=side,
        whole=whole,
        element=_product(elements),
        scale=_product([factor for factor, _ in scales]) if scales else None,
        group_size=min((size for _, size in scales), default=1),
        outer=_product(outer) if outer else None,
    )


def _product(factors: list[Expr]) -> Expr:
    return reduce(mul, (factor.astype("float32") for factor in factors)) if factors[1:] else factors[0]


def _sources(value: Expr, loads: list[Load], finely: bool) -> frozenset[Hashable]:
    """Return a value's buffers, or where each of its loads first is among `loads`."""
    if not finely:
        return frozenset(buffers_of(value))
    return frozenset(next(i for i, other in enumerate(loads) if same(load, other)) for load in find(value, Load))


def _factors(value: Expr, side: Side, finely: bool) -> Iterator[Expr]:
    value = without_widening(value)
    # A scale that moves outside the sum takes the rounding of its product to 16 bits with it.
    inner = value.value if isinstance(value, tirx.Cast) and bits_of(value) >= 16 and not is_integer(value) else value
    if not _has_factors(inner, side, finely):
        yield value
        return
    yield from _factors(inner.a, side, finely)
    yield from _factors(inner.b, side, finely) if isinstance(inner, tirx.Mul) else [1 / inner.b.astype("float32")]


def _has_factors(value: Expr, side: Side, finely: bool) -> bool:
    if not isinstance(value, tirx.Mul | tirx.Div) or is_integer(value) or bits_of(value) not in (16, 32):
        return False
    if isinstance(value, tirx.Div) and (not finely or run_length(side.fused(value.b), side.k, side.rows) == 1):
        return False
    # A product of one source's values is a decoder, unless one factor is a number.
    has_a_number = any(isinstance(x, tirx.FloatImm) for x in (value.a, value.b))
    return has_a_number or len(_sources(value, find(value, Load), finely)) > 1
