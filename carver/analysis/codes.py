"""Quantized weights: a code, its decoder, and the arithmetic with the values that groups of k share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from math import gcd
from typing import Literal

import numpy as np
from tvm import tirx

from carver import _tir
from carver._tir import Expr, Load, Var, bits_of, buffer_of, cast, dtype_of, find, is_integer, same, uses
from carver.analysis import fields
from carver.analysis.fields import Field
from carver.analysis.gathering import gather
from carver.analysis.layout import Axis, Matrix, Side, as_matrix, choices, is_in_bounds
from carver.analysis.tables import (
    EXACT_INTEGER,
    holds,
    is_lossless,
    possible_values,
    run_length,
    small_range,
    without_widening,
    words_of,
)
from carver.formats import _MOST_GROUP_VALUES

_SHORTEST_GROUP, _LONGEST_GROUP = 8, 128
_LONGEST_SORTED = 47 * 1024  # A row of tokens is sorted in shared memory, of which every GPU has 99 KiB.
_FOLDED_OFFSETS = range(-128, 113)  # for which bf16 holds 128 - offset, so that the decoder can subtract it


@dataclass(frozen=True, eq=False)
class Step:
    """One rounded operation with a value that a group of k shares. An offset is exact, and joins the decoder's own."""

    operation: Literal["multiply", "add", "offset"]
    value: Expr


@dataclass(frozen=True, eq=False)
class Tail:
    """What follows the steps and cannot be done on 16-bit pairs, as a function of `decoded` and of `values`."""

    decoded: Var
    values: dict[Var, Expr]
    result: Expr

    @property
    def is_a_scale(self) -> bool:
        """Whether it only multiplies by a float32, and rounds the product."""
        product = self.result.value if isinstance(self.result, tirx.Cast) else None
        if not isinstance(product, tirx.Mul) or dtype_of(product) != "float32" or len(self.values) != 1:
            return False
        factors = {without_widening(factor) for factor in (product.a, product.b)}
        return factors == {self.decoded, *self.values} and all(dtype_of(var) == "float32" for var in self.values)


@dataclass(frozen=True, eq=False)
class GroupIndex:
    """The steps' values are functions of `var`, which is `value` at each k."""

    var: Var
    value: Expr
    count: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Codes:
    """weight(n, k) = tail(steps(lowest + decoder(code(n, k))))."""

    field: Field
    lowest: int = 0
    steps: tuple[Step, ...] = ()
    tail: Tail | None = None
    group_size: int = _LONGEST_GROUP
    index: GroupIndex | None = None
    matrix: Matrix | None = None  # the words, if they can be read in place

    @property
    def bits(self) -> int:
        return self.field.bits

    @property
    def decoder(self) -> str:
        return self.field.decoder

    @property
    def factors(self) -> int:
        """How many of the last group values only multiply, and so can move outside the sum."""
        if self.tail:
            return 2 * self.tail.is_a_scale
        return len(list(takewhile(lambda step: step.operation == "multiply", reversed(self.steps))))

    @cached_property
    def is_finite_at_zero(self) -> bool:
        """Whether a zero code with zero values is sure to give a finite weight. A user's table is taken on trust."""
        if self.tail and find(self.tail.result, (tirx.Div, tirx.FloorDiv, tirx.Mod, tirx.FloorMod, _tir.Call)):
            return False
        if self.field.entry is None or find(entry := self.field.entry[1], Load):
            return True
        zeros = np.array([0, self.field.flip], np.int32)  # when repacked, and in place
        try:
            return bool(np.isfinite(_tir.evaluate(entry, lambda _: zeros)).all())
        except _tir.NotEvaluable:
            return False

    @cached_property
    def group_values(self) -> list[Expr]:
        """A group's values as uint16: those of the steps, then the low and high halves of each of the tail's."""
        halves = [tirx.reinterpret("uint16", step.value) for step in self.steps]
        for value in self.tail.values.values() if self.tail else ():
            word = tirx.reinterpret("uint32", value)
            halves += [word.astype("uint16"), (word >> cast("uint32", 16)).astype("uint16")]
        return halves


def recognise(value: Expr, side: Side, *, gathers: bool) -> Codes | None:
    """Return how a 16-bit function of the fused indices decodes, or None if no fast decoder is exact."""
    if not side.k.size:
        return None
    if (codes := _of_one_word(value, side)) is not None:
        return codes if codes.index else _in_place(codes, side)
    gathered = gather(value, side, _SHORTEST_GROUP) if gathers else None
    if gathered is None or (codes := _of_one_word(gathered.value, side)) is None:
        return None
    return replace(codes, field=replace(codes.field, code=gathered.restored(codes.field.code), places=None))


def _of_one_word(value: Expr, side: Side) -> Codes | None:
    if not (words := words_of(value, side)):
        return None
    recogniser = _Recogniser(words[0], side, dtype_of(value))
    found = recogniser.read(value)
    codes = found[0] if found else recogniser.read_with_tail(value)
    if codes is None or len(codes.group_values) > _MOST_GROUP_VALUES:
        return None
    size = min((run_length(value, side.k, side.rows) for value in codes.group_values), default=_LONGEST_GROUP)
    if size < _SHORTEST_GROUP:
        return _indexed(codes, side)
    codes = replace(codes, group_size=size)
    return _unguarded(codes, side) if codes.tail and choices(codes.tail.result) else codes


def _unguarded(codes: Codes, side: Side) -> Codes:
    """The code and the group values are fetched before the tail's condition, which may be what keeps them in bounds."""
    field, tail = codes.field, codes.tail
    assert tail is not None
    extents = {axis.index: axis.extent for axis in side}

    def safe(value: Expr) -> Expr:
        return value if is_in_bounds(value, extents) else _tir.within_bounds(value)

    return replace(
        codes,
        field=replace(field, code=safe(field.code), places=field.places if is_in_bounds(field.word, extents) else None),
        steps=tuple(replace(step, value=safe(step.value)) for step in codes.steps),
        tail=replace(tail, values={var: safe(value) for var, value in tail.values.items()}),
    )


def _indexed(codes: Codes, side: Side) -> Codes | None:
    """Recognise a scale and a zero point that an array picks for each k, as in GPTQ with activation order."""
    loads = find(codes.group_values, Load)
    index = next((load for load in loads if uses(load, side.k.index)), None)
    if index is None or not is_integer(index) or uses(index, side.rows.index, side.batch.index):
        return None
    var = Var("group", dtype_of(index))
    steps = tuple(replace(step, value=_tir.replace_part(step.value, index, var)) for step in codes.steps)
    # Only an array that is read with no condition bounds the index, which may else be -1 for "no group".
    guarded = find([side for _, *sides in choices(codes.group_values) for side in sides], Load)
    sizes = [
        size
        for load in loads
        if not any(same(load, other) for other in guarded)
        for size, i in zip(buffer_of(load).shape, load.indices, strict=True)
        if same(_tir.bare(i), index)
    ]
    count = min((_tir.constant(size) or 0 for size in sizes), default=0)
    k = side.k.size or 0
    if codes.tail or uses([step.value for step in steps], side.k.index) or not 0 < count <= k <= _LONGEST_SORTED:
        return None
    # The size that the groups are likely to have. The kernel checks it against the data.
    size = gcd(k // count, _LONGEST_GROUP) if k % count == 0 else 0
    size = size if size >= 2 * _SHORTEST_GROUP else min(1 << ((k - 1) // count).bit_length(), _LONGEST_GROUP)
    return replace(codes, steps=steps, group_size=max(size, _SHORTEST_GROUP), index=GroupIndex(var, index, count))


def _in_place(codes: Codes, side: Side) -> Codes:
    """Codes are read in place if they follow k through the words: bytes in order, or nibbles in eights alike."""
    field = codes.field
    if field.places is None or bits_of(field.word) > 32 or len(field.places) < 8:
        return codes
    per_word = bits_of(field.word) // field.bits
    order = [i % 8 // per_word * per_word + int(place) for i, place in enumerate(field.places)]
    if any(place != (order[i % 8] if field.bits == 4 else i % 8) for i, place in enumerate(order)):
        return codes
    axes = (Axis({axis.index: axis.extent} if axis.extents else {}, axis.index) for axis in side)
    matrix = as_matrix(field.word, *axes, per_element=per_word)
    return replace(codes, matrix=matrix, field=replace(field, places=tuple(order[:8])))


# What a partly decoded value is. A range: integers that every type holds. `narrow`: a value of the operand's type.
# `wide`: the result of one operation in a wider type, which must next be rounded to the operand's.
_State = range | Literal["narrow", "wide"]
_Reading = tuple[Codes, _State]


class _Recogniser:
    """Walks from a weight's expression down to its code, taking each operation on the way as a step."""

    def __init__(self, word: Load, side: Side, dtype: str) -> None:
        self.word, self.side, self.dtype = word, side, dtype
        self._readings: dict[Expr, _Reading | None] = {}

    def read(self, expr: Expr) -> _Reading | None:
        if expr not in self._readings:
            self._readings[expr] = self._read_field(expr) or self._read_operation(expr) or self._read_table(expr)
        return self._readings[expr]

    def read_with_tail(self, value: Expr) -> Codes | None:
        """Take the steps as far as they go, and keep the rest as it is written."""
        for inner in self._towards_word(value):
            if (found := self.read(inner)) is None or found[1] == "wide":
                continue
            decoded = Var("decoded", self.dtype)
            rest = _tir.replace_part(value, inner, decoded)
            if not self._has_word(rest):
                tail = _tail(rest, decoded)
                return replace(found[0], tail=tail) if tail else None
        return None

    def _towards_word(self, expr: Expr) -> Iterator[Expr]:
        while found := _tir.operator(expr):
            yield (expr := next(filter(self._has_word, found[1])))

    def _has_word(self, expr: Expr) -> bool:
        return any(same(load, self.word) for load in find(expr, Load))

    def _read_operation(self, expr: Expr) -> _Reading | None:
        if isinstance(expr, tirx.Cast):
            return self._read_cast(expr)
        if not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
            return None
        inner, other = expr.a, expr.b
        if flipped := self._has_word(other):
            inner, other = other, inner
        if self._has_word(other) or (found := self.read(inner)) is None:
            return None
        codes, state = found
        if (after := self._state_after(expr, state, other)) is None:
            return None
        value, minus_one = other.astype(self.dtype), tirx.const(-1, self.dtype)
        if isinstance(expr, tirx.Mul):
            return replace(codes, steps=(*codes.steps, Step("multiply", value))), after
        if isinstance(expr, tirx.Sub) and flipped:
            codes = replace(codes, steps=(*codes.steps, Step("multiply", minus_one)))
        elif isinstance(expr, tirx.Sub):
            value = value * minus_one
        only_offsets = all(step.operation == "offset" for step in codes.steps)
        if isinstance(after, range) and after.start >= _FOLDED_OFFSETS.start and only_offsets:
            before = codes.steps[0].value if codes.steps else tirx.const(codes.lowest, self.dtype)
            return replace(codes, lowest=0, steps=(Step("offset", before + value),)), after
        return replace(codes, steps=(*codes.steps, Step("add", value))), after

    def _read_cast(self, cast: tirx.Cast) -> _Reading | None:
        if (found := self.read(cast.value)) is None:
            return None
        codes, state = found
        if isinstance(state, range):
            return found if holds(dtype_of(cast), np.array(state)) else None
        if dtype_of(cast) == self.dtype:
            return codes, "narrow"
        return found if state == "narrow" and is_lossless(self.dtype, dtype_of(cast)) else None

    def _state_after(self, expr: Expr, state: _State, other: Expr) -> _State | None:
        """Return the state after `expr`, or None if doing it in the operand's type could give another result."""
        span = small_range(other)
        if isinstance(state, range) and span is not None:
            function, _ = _tir.operator(expr) or (np.add, ())
            corners = np.array([[state[0]], [state[-1]]]), np.array([span[0], span[-1]])
            ends = function(*(reversed(corners) if self._has_word(expr.b) else corners))
            result = range(int(ends.min()), int(ends.max()) + 1)
            if np.abs(ends).max() <= EXACT_INTEGER and holds(dtype_of(expr), np.array(result)):
                return result
        if state == "wide" or is_integer(expr):
            return None
        if dtype_of(expr) == self.dtype:
            return "narrow"
        fits = is_lossless(dtype_of(without_widening(other)), self.dtype)
        if not fits and (values := possible_values(other, self.side)) is not None:
            fits = holds(self.dtype, values)
        # float32 has over twice the digits of a 16-bit float, so rounding through it changes nothing.
        return "wide" if fits and is_lossless(self.dtype, dtype_of(expr)) else None

    def _read_field(self, expr: Expr) -> _Reading | None:
        field = fields.of_known_values(expr, self.side)
        if field is None or field.values is None or not holds(self.dtype, field.values):
            return None
        if field.decoder != "integer":
            return Codes(field=field), "narrow"
        lowest = float(field.values[0])
        if lowest in _FOLDED_OFFSETS:
            return Codes(field=field, lowest=int(lowest)), range(int(lowest), int(field.values[-1]) + 1)
        if not holds(self.dtype, field.values - lowest):
            return None
        return Codes(field=field, steps=(Step("add", tirx.const(lowest, self.dtype)),)), "narrow"

    def _read_table(self, expr: Expr) -> _Reading | None:
        if not is_lossless(dtype_of(without_widening(expr)), self.dtype):
            return None
        field = fields.of_a_table(without_widening(expr).astype(self.dtype), self.side)
        return (Codes(field=field), "narrow") if field else None


def _tail(rest: Expr, decoded: Var) -> Tail | None:
    """Name the largest parts of `rest` that are neither constants nor depend on the code."""
    values: dict[Var, Expr] = {}
    for part in sorted(_tir.parts_without(rest, decoded), key=lambda part: -len(find(part, Expr))):
        if not find(part, Var) or not any(same(node, part) for node in find(rest, type(part))):
            continue
        if bits_of(part) > 32:
            return None
        stored = part if bits_of(part) == 32 else part.astype("float32" if "float" in dtype_of(part) else "int32")
        values[name := Var("value", dtype_of(stored))] = stored
        rest = _tir.replace_part(rest, part, name)
    return None if find(rest, Load) or not uses(rest, decoded) else Tail(decoded, values, rest)
