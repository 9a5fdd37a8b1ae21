"""What each load is to the expression around it: its data, its codes, or a value that elements share."""

from math import prod

from carver._tir import (
    Analyzer,
    Expr,
    Load,
    Var,
    bits_of,
    buffer_of,
    constant,
    dtype_of,
    find,
    is_integer,
    operator,
    same,
    substitute,
    uses,
)
from carver.analysis.layout import Axis, Side, flat_index
from carver.analysis.tables import tabulate

CODE_BITS = 8  # at most


def loads_in(value: Expr) -> list[Load]:
    """Return the distinct loads, each after those in its indices."""
    loads: list[Load] = []
    for load in find(value, Load):
        if not any(same(load, seen) for seen in loads):
            loads.append(load)
    return loads


def is_looked_up(load: Load) -> bool:
    return bool(find(load.indices, Load))


def is_shared(load: Load, iterators: list[Var]) -> bool:
    """Whether neighbouring elements read the same place, as they do of a scale or a packed word."""
    offset, origin = flat_index(buffer_of(load), load.indices), dict.fromkeys(iterators, 0)
    first = substitute(offset, origin)
    return any(Analyzer().can_prove_equal(first, substitute(offset, origin | {var: 1})) for var in iterators)


def own_loads(value: Expr, iterators: list[Var]) -> list[Load]:
    """Return the loads of buffers that hold a separate number for each element."""
    return [load for load in loads_in(value) if not is_looked_up(load) and not is_shared(load, iterators)]


def code_bits(value: Expr, load: Load, iterators: list[Var]) -> int | None:
    """Return the width of the code that `load` gives each element of `value`, or None if it gives none."""
    if dtype_of(load) == "bool" or not all(uses(load, var) for var in iterators):
        return None
    bits = bits_of(load)
    if is_integer(load):
        origin = dict.fromkeys(iterators, 0)
        bits = _bits_used(substitute(value, origin), substitute(load, origin)).bit_count()
    # Neighbours may share a word, but a whole number that they share is a scale or a zero point.
    return bits if 0 < bits <= CODE_BITS and (bits < bits_of(load) or not is_shared(load, iterators)) else None


def _bits_used(expr: Expr, word: Load) -> int:
    """Return the mask of the bits of `word` that can change `expr`, which has no iterators left in it."""
    if not any(same(load, word) for load in find(expr, Load)):
        return 0
    point = Axis({}, Var("point", "int32"))
    if (tables := tabulate(expr, word, Side(point, point, point))) is not None:
        return tables.masks[0]
    if isinstance(expr, Load) and not same(expr, word):
        operands = expr.indices
    elif found := operator(expr):
        operands = found[1]
    else:
        operands = getattr(expr, "args", ())  # of a call that we cannot evaluate
    mask = 0 if operands else (1 << bits_of(word)) - 1
    for operand in operands:
        mask |= _bits_used(operand, word)
    return mask


def data_load(value: Expr, iterators: list[Var]) -> Load | None:
    """Return the load that brings the data, and not the scales, zero points, tables or row numbers beside it."""
    if own := own_loads(value, iterators):
        return own[0]

    def weight(load: Load) -> tuple[bool, int, int]:
        size = prod(constant(extent) or 1 for extent in buffer_of(load).shape)
        return code_bits(value, load, iterators) is not None, sum(uses(load, var) for var in iterators), size

    return max(loads_in(value), key=weight, default=None)


def iterators_in(value: Expr, extents: dict[Var, Expr]) -> list[Var]:
    return [var for var in extents if uses(value, var)]
