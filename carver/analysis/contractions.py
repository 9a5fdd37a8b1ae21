"""Taking sums apart into contractions, each of one matrix along one axis."""

from collections.abc import Iterator, Mapping
from functools import reduce
from operator import add, mul

from tvm import tirx

from carver._tir import (
    Analyzer,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    branches,
    buffer_of,
    constant,
    dtype_of,
    find,
    rewrite,
    substitute,
    uses,
    with_indices,
)
from carver.analysis.blocks import Block
from carver.analysis.steps import Extents, NotAChain, Steps

LONGEST_AXIS = 32  # A warp keeps the whole matrix in registers.
_MOST_COMPONENTS = 9


class Sums:
    """Adds the steps that compute a sum when a formula first reads it."""

    def __init__(self, terms: Mapping[Buffer, tuple[Block, Expr]], steps: Steps) -> None:
        self._terms, self._steps = terms, steps
        self._values: dict[tuple[Buffer, tuple[object, ...]], Expr] = {}
        self.has_matrix = False

    def expanded(self, formula: Expr) -> Expr:
        """Return a formula with each sum replaced by the arrays that hold it."""
        formula = rewrite(formula, (tirx.Select, Call, Load), _folded)
        for load in find(formula, Load):  # An exception would lose its type on the way out of `rewrite`.
            if buffer_of(load) in self._terms:
                self._value(load)
        return rewrite(formula, Load, lambda load: self._value(load) if buffer_of(load) in self._terms else load)

    def _value(self, load: Load) -> Expr:
        """Only the components that are read are computed, each as arrays of its own."""
        (block, term), element = self._terms[buffer_of(load)], self._steps.element
        indices = block.at(load.indices)
        fixed = {var: element if uses(x, element) else constant(x) for var, x in indices.items()}
        key = buffer_of(load), tuple("element" if x is element else x for x in fixed.values())
        fixed = {var: x for var, x in fixed.items() if x is not None}
        if key not in self._values:
            extents = {var: self._steps.extent(size) for var, size in block.extents.items() if var not in fixed}
            if dtype_of(load) != "float64" or any(extents[var] > LONGEST_AXIS for var in block.reduced):
                raise NotAChain
            self._values[key] = self._sum(substitute(term, fixed), list(block.reduced), extents)
        return substitute(self._values[key], {var: x for var, x in indices.items() if var not in fixed})

    def _sum(self, term: Expr, reduced: list[Var], extents: Extents) -> Expr:
        """Sum over one axis at a time, which turns a product of three matrices into three contractions."""
        if not reduced:
            return self.expanded(term)
        factors = list(_factors(rewrite(term, (tirx.Select, Call, Load), _folded)))
        for var in reversed(reduced):
            if (row := self._row_axis(factors, var, extents)) is not None:
                self.has_matrix = True
                return self._sum(self._contracted(factors, var, row, extents), _without(reduced, var), extents)
        if parts := next(filter(None, (self._opened(factors, var, extents) for var in reduced)), None):
            return reduce(add, (self._sum(reduce(mul, part), reduced, extents) for part in parts))
        var = min(reduced, key=extents.__getitem__)
        others = sum(uses(term, other) for other in _without(list(extents), var))
        few = extents[var] <= (_MOST_COMPONENTS if others >= 3 else 3)
        if few or not any(uses(x, var) and uses(x, self._steps.element) for x in factors):
            terms = (substitute(term, {var: i}) for i in range(extents[var]))
            return reduce(add, (self._sum(each, _without(reduced, var), extents) for each in terms))
        return self._sum(self._contracted(factors, var, None, extents), _without(reduced, var), extents)

    def _opened(self, factors: list[Expr], var: Var, extents: Extents) -> list[list[Expr]] | None:
        """Return a product as the sum of two, if that brings a matrix out of one of its factors."""
        for parts in _distributed(factors, var):
            if any(self._row_axis(p, var, extents) is not None or self._opened(p, var, extents) for p in parts):
                return parts
        return None

    def _row_axis(self, factors: list[Expr], var: Var, extents: Extents) -> Var | None:
        """Return the axis that meets `var` only in a matrix, best in one that all elements share."""
        inner, element = [factor for factor in factors if uses(factor, var)], self._steps.element
        found = []
        for row in _without(list(extents), var):
            matrix, others = [x for x in inner if uses(x, row)], _without(list(extents), var, row)
            has_field = any(uses(x, element) and not uses(x, row) for x in inner)
            if matrix and has_field and not uses(matrix, *others) and extents[row] <= LONGEST_AXIS:
                found.append((uses(matrix, element), row))
        return min(found, key=lambda pair: pair[0])[1] if found else None

    def _contracted(self, factors: list[Expr], var: Var, row: Var | None, extents: Extents) -> Expr:
        """Return the sum of a product over `var`. With no `row`, the matrix is one row of weights."""
        matrix: list[Expr] = []
        field: list[Expr] = []
        outside: list[Expr] = []
        for factor in factors:
            is_weight = not uses(factor, self._steps.element, *_without(list(extents), var))
            in_matrix = is_weight or (row is not None and uses(factor, row))
            (outside if not uses(factor, var) else matrix if in_matrix else field).append(factor)
        weights = self.expanded(reduce(mul, matrix)) if matrix else tirx.const(1, "float64")
        result = self._steps.contraction(weights, self.expanded(reduce(mul, field)), var, row, extents)
        return reduce(mul, outside, result)


def _without(variables: list[Var], *dropped: Var) -> list[Var]:
    return [var for var in variables if var not in set(dropped)]


def _factors(value: Expr) -> Iterator[Expr]:
    if isinstance(value, tirx.Mul):
        yield from _factors(value.a)
        yield from _factors(value.b)
    elif isinstance(value, tirx.Div) and isinstance(value.a, tirx.Mul | tirx.Add | tirx.Sub):
        yield from _factors(value.a)
        yield tirx.Div(tirx.const(1, dtype_of(value)), value.b)
    else:
        yield value


def _distributed(factors: list[Expr], var: Var) -> Iterator[list[list[Expr]]]:
    """Yield a product as the sum of two, once for each factor that is a sum and changes along `var`."""
    for i, factor in enumerate(factors):
        if isinstance(factor, tirx.Add | tirx.Sub) and uses(factor, var):
            rest, sign = factors[:i] + factors[i + 1 :], [tirx.const(-1, "float64")] * isinstance(factor, tirx.Sub)
            yield [[*rest, *_factors(factor.a)], [*rest, *_factors(factor.b), *sign]]


def _folded(node: Expr) -> Expr:
    """Settle the indices and the choices that a component's number decides."""
    simplify = Analyzer().simplify
    if isinstance(node, Load):
        return with_indices(node, (x if find(x, Load) else simplify(x) for x in node.indices))
    if (parts := branches(node)) is None or find(parts[0], (Load, Var)):
        return node
    return parts[1] if constant(simplify(parts[0])) else parts[2]
