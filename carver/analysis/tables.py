"""Evaluating an expression of one stored word on every code that the word can hold."""

from typing import NamedTuple

import numpy as np
import tvm
from tvm import tirx

from carver import _tir
from carver._rounding import ceil_div
from carver._tir import (
    Expr,
    Load,
    Var,
    bits_of,
    buffer_of,
    constant,
    dtype_of,
    find,
    is_integer,
    numpy_dtype,
    uses,
)
from carver.analysis.layout import Axis, Side, analyzer_over, without_padding
from carver.analysis.spans import spans_of

EXACT_INTEGER = 256  # bf16 holds every integer up to here
_RUN_LENGTHS = (128, 64, 32, 16, 8, 4)
_MOST_POSITIONS = 256  # distinct ways in which codes may lie in their words
_MOST_INDICES = 1 << 24  # (row, k) pairs to evaluate when the position depends on both


class Tables(NamedTuple):
    """For each way in which a code lies in its word: the bits that matter, and the value of each setting of them."""

    masks: list[int]
    values: list[np.ndarray]
    position: np.ndarray  # which way applies at each (row, k); one row if that does not depend on the row

    def even_steps(self) -> tuple[int, int, int] | None:
        """Return the first bit, the step and the period, if codes are whole fields that follow k at even steps."""
        places, bits = [(mask & -mask).bit_length() - 1 for mask in self.masks], self.masks[0].bit_count()
        if len(self.position) > 1 or self.masks != [_ones(bits) << place for place in places]:
            return None
        shifts, period = np.array(places)[self.position[0]], len(set(places))
        first, step = int(shifts[0]), int(shifts[1] - shifts[0]) if period > 1 else bits
        return (first, step, period) if np.array_equal(shifts, first + np.arange(len(shifts)) % period * step) else None


def tabulate(expr: Expr, load: Load, side: Side) -> Tables | None:
    """Return the tables of `expr`, or None unless it depends on at most 8 bits of `load` and on no other load."""
    word, (_, rows, k) = Var("word", dtype_of(load)), side
    expr = _tir.replace_part(expr, load, word)
    if find(expr, Load) or not set(find(expr, Var)) <= {word, rows.index, k.index}:
        return None
    analyzer = analyzer_over({rows.index: rows.extent, k.index: k.extent})
    selectors = [analyzer.simplify(part) for part in _tir.parts_without(expr, word)]
    height, width = (axis.size if uses(selectors, axis.index) else 1 for axis in (rows, k))
    if not height or not width or height * width > _MOST_INDICES:
        return None
    grid = {rows.index: np.arange(height)[:, None], k.index: np.arange(width)[None, :]}
    try:
        columns = [_tir.evaluate(selector, grid.__getitem__).astype(float) for selector in selectors]
        firsts, position = np.zeros(1, int), np.zeros(height * width, int)
        for column in (column for column in columns if column.size > 1):
            kinds = np.unique(np.broadcast_to(column, (height, width)), return_inverse=True)[1].ravel()
            _, firsts, position = np.unique(position * len(kinds) + kinds, return_index=True, return_inverse=True)
        if len(firsts) > _MOST_POSITIONS:
            return None
        masks, values = [], []
        for first in firsts:
            known = {rows.index: first // width, k.index: first % width}
            masks.append(_demanded_bits(expr, _ones(bits_of(expr)), word, known))
            if not 0 < masks[-1].bit_count() <= 8:
                return None
            settings = _settings(masks[-1])
            if not is_integer(word):
                settings = settings.astype(f"u{numpy_dtype(dtype_of(word)).itemsize}").view(numpy_dtype(dtype_of(word)))
            with np.errstate(all="ignore"):
                values.append(_tir.evaluate(expr, (known | {word: settings}).__getitem__).astype(float).ravel())
    except _tir.NotEvaluable:
        return None
    length = width if width > 1 else min(k.size or 1, _RUN_LENGTHS[0])  # One way for all of k needs no more.
    return Tables(masks, values, np.broadcast_to(position.reshape(height, width), (height, length)))


def values_of(dtype: str) -> np.ndarray:
    """Return the value of each code of a type of at most 8 bits."""
    codes = np.arange(1 << tvm.DataType(dtype).bits, dtype=np.uint8)
    with np.errstate(all="ignore"):
        return codes.view(numpy_dtype(dtype)).astype(float)


def holds(dtype: str, values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(numpy_dtype(dtype)).astype(float), values, equal_nan=True)


def is_lossless(source: str, result: str) -> bool:
    """Whether the type `result` holds every value of the type `source`."""
    if source.startswith(("float8_", "float6_", "float4_")) or source in ("int8", "uint8"):
        return holds(result, values_of(source))
    if {source, result} == {"float16", "bfloat16"} or (source.endswith("int64") and "float" in result):
        return False
    return bool(np.can_cast(numpy_dtype(source), numpy_dtype(result), "safe"))


def without_widening(value: Expr) -> Expr:
    while isinstance(value, tirx.Cast) and is_lossless(dtype_of(value.value), dtype_of(value)):
        value = value.value
    return value


def words_of(value: Expr, side: Side) -> list[Load]:
    """Return the loads that may hold codes, likeliest first: codes outnumber zero points and group indices."""
    loads = [x for x in find(value, Load) if (is_integer(x) or bits_of(x) <= 8) and uses(x, side.k.index)]
    return sorted(loads, key=lambda load: -np.prod([float(constant(size) or 2**20) for size in buffer_of(load).shape]))


def possible_values(value: Expr, side: Side) -> np.ndarray | None:
    """Return a few values among which are all that an expression can have, or None if there are many."""
    value = without_widening(without_padding(without_widening(value))[0])
    loads = find(value, Load)
    if isinstance(value, tirx.FloatImm):
        return np.array([value.value])
    if loads and (tables := tabulate(value, loads[-1], side)) is not None:
        return np.unique(np.concatenate(tables.values))
    if (span := small_range(value)) is not None:
        return np.array(span, float)
    return values_of(dtype_of(value)) if bits_of(value) in (4, 6, 8) and dtype_of(value) != "bool" else None


def small_range(value: Expr) -> range | None:
    """Return the range of an integer that every 16-bit float holds exactly, or None for any other value."""
    if isinstance(value, tirx.FloatImm):
        low = high = value.value
    elif is_integer(value):
        low, high = spans_of(value)[value]
    elif bits_of(value) < 16:
        return None
    elif isinstance(value, tirx.Add | tirx.Sub) and (a := small_range(value.a)) and (b := small_range(value.b)):
        low, high = (a[0] + b[0], a[-1] + b[-1]) if isinstance(value, tirx.Add) else (a[0] - b[-1], a[-1] - b[0])
    else:
        return small_range(value.value) if isinstance(value, tirx.Cast) else None
    small = -EXACT_INTEGER <= low <= high <= EXACT_INTEGER and low == int(low)
    return range(int(low), int(high) + 1) if small else None


def run_length(value: Expr, axis: Axis, other: Axis) -> int:
    """Return the longest power of two, up to 128, such that each aligned run of `axis` shares one `value`."""
    run, offset = Var("run", dtype_of(axis.index)), Var("offset", dtype_of(axis.index))

    def is_shared(size: int) -> bool:
        extents = {run: ceil_div(axis.size, size), offset: min(size, axis.size)} if axis.size else {offset: size}
        analyzer = analyzer_over({other.index: other.extent}, extents)
        return not uses(analyzer.simplify(_tir.substitute(value, {axis.index: run * size + offset})), offset)

    return next(filter(is_shared, _RUN_LENGTHS), 2) if is_shared(2) else 1


def _ones(bits: int) -> int:
    return (1 << bits) - 1


def _settings(mask: int) -> np.ndarray:
    """Return every word that has no bits outside `mask`, in rising order."""
    words = [0]
    for bit in range(mask.bit_length()):
        if mask >> bit & 1:
            words += [word | 1 << bit for word in words]
    return np.array(words, np.uint64)


def _demanded_bits(expr: Expr, wanted: int, word: Var, known: dict[Var, int]) -> int:
    """Return the bits of `word` that can change the `wanted` bits of `expr`. It may name too many, never too few."""
    if not wanted or not uses(expr, word):
        return 0
    if expr.same_as(word):
        return wanted
    if (found := _tir.operator(expr)) is None:
        raise _tir.NotEvaluable(str(expr))
    function, operands = found
    if (parts := _tir.branches(expr)) and not uses(parts[0], word):
        return _demanded_bits(parts[1 if _tir.evaluate(parts[0], known.__getitem__) else 2], wanted, word, known)
    first, bits = operands[0], bits_of(operands[0])

    def through(mask: int) -> int:
        # Bits above the operand's width are copies of its sign, or zeros.
        sign = 1 << bits - 1 if mask >> bits and dtype_of(first).startswith("int") else 0
        return _demanded_bits(first, mask & _ones(bits) | sign, word, known)

    if is_integer(expr) and is_integer(first):
        if len(operands) == 1:  # a cast, a reinterpretation or a complement
            return through(wanted)
        if function is np.bitwise_and and not uses(first, word):
            return _demanded_bits(operands[1] & first, wanted, word, known)
        if function in (np.bitwise_or, np.bitwise_xor):
            return through(wanted) | _demanded_bits(operands[1], wanted, word, known)
        if len(operands) == 2 and not uses(operands[1], word):
            other = int(_tir.evaluate(operands[1], known.__getitem__))
            power = other.bit_length() - 1 if other > 0 and other.bit_count() == 1 else None
            floors = dtype_of(expr).startswith("uint")
            if function is np.bitwise_and:
                return through(wanted & other)
            if function in (np.right_shift, np.left_shift) and 0 <= other < bits:
                return through(wanted << other if function is np.right_shift else wanted >> other)
            if power is not None and (isinstance(expr, tirx.FloorDiv) or (floors and isinstance(expr, tirx.Div))):
                return through(wanted << power)
            if power is not None and (isinstance(expr, tirx.FloorMod) or (floors and isinstance(expr, tirx.Mod))):
                return through(wanted & _ones(power))
    demanded = 0
    for operand in operands:
        demanded |= _demanded_bits(operand, _ones(bits_of(operand)), word, known)
    return demanded
