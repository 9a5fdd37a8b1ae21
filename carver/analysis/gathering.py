"""Codes that are no field of one word: they straddle two, lie in planes, or share a buffer with their scales.

The small integers that change along k are set side by side in a byte, which then stands for the stored word.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from tvm import tirx

from carver import _tir
from carver._tir import Expr, Load, bare, buffer_of, cast, find, same, uses
from carver.analysis.layout import Side, choices, is_in_bounds
from carver.analysis.spans import spans_of
from carver.analysis.tables import run_length

_BITS = 8
_MOST_COVERS = 8  # that are kept for each node
# Parts, by their numbers, that decide a value together with what its group shares.
_Cover = frozenset[int]
_SHARED: list[_Cover] = [frozenset()]


class Gathered(NamedTuple):
    value: Expr  # in terms of `word`
    word: Load  # of a buffer that does not exist
    byte: Expr  # what it holds, from the user's own buffers

    def restored(self, expr: Expr) -> Expr:
        return _tir.rewrite(expr, Load, lambda x: self.byte if buffer_of(x).same_as(buffer_of(self.word)) else x)


class _Part(NamedTuple):
    value: Expr
    lowest: int
    bits: int


def gather(value: Expr, side: Side, group_size: int) -> Gathered | None:
    """Return `value` as a function of one byte and of what `group_size` of k share, or None if it needs more."""
    parts = _fewest_bits(value, side, group_size)
    if not parts:
        return None
    # It is the largest buffer, and so the likeliest to hold codes.
    word = tirx.BufferLoad(tirx.decl_buffer((2**31 - 1,) * 2, "uint8", "gathered"), [side.k.index] * 2)
    byte, first = cast("int32", 0), 0
    for part in sorted(parts, key=lambda part: -len(find(part.value, Expr))):  # One may be within another.
        value = _tir.replace_part(value, part.value, (word.astype("int32") >> first & 2**part.bits - 1) + part.lowest)
        byte |= part.value.astype("int32") - part.lowest << first
        first += part.bits
    if choices(value) and not is_in_bounds(byte, {axis.index: axis.extent for axis in side}):
        byte = _tir.within_bounds(byte)  # A part may have been under a condition.
    return Gathered(value, word, byte.astype("uint8"))


def _fewest_bits(value: Expr, side: Side, group_size: int) -> list[_Part]:
    spans = spans_of(value)
    parts: list[_Part] = []
    covers: dict[Expr, list[_Cover]] = {}  # of each node that reads memory

    def bits(cover: _Cover) -> int:
        return sum(parts[i].bits for i in cover)

    def best(found: Iterable[_Cover]) -> list[_Cover]:
        fitting = {cover for cover in found if bits(cover) <= _BITS}
        return sorted(fitting, key=lambda cover: (bits(cover), len(cover), sorted(cover)))[:_MOST_COVERS]

    def covers_of(node: Expr) -> list[_Cover]:
        if node in covers:
            return covers[node]
        return _SHARED if not uses(node, side.k.index) or run_length(node, side.k, side.rows) >= group_size else []

    def joined(firsts: list[_Cover], node: Expr) -> list[_Cover]:
        return best(first | second for first in firsts for second in covers_of(node))

    def is_group_index(index: Expr) -> bool:
        return isinstance(bare(index), Load) and not uses(index, side.rows.index)

    for node in find(value, Expr):
        _, operands = _tir.operator(node) or (None, ())
        if isinstance(node, Load):
            operands = [index for index in node.indices if not is_group_index(index)]
        elif not any(x in covers for x in operands):
            continue
        found = reduce(joined, operands, _SHARED)
        low, high = spans.get(node, (0, 1 << _BITS))
        if found != _SHARED and high - low < 1 << _BITS and max(-low, high) < 2**30:
            if (number := next((i for i, x in enumerate(parts) if same(x.value, node)), len(parts))) == len(parts):
                parts.append(_Part(node, low, (high - low).bit_length()))
            found = best([*found, frozenset({number})])
        covers[node] = found
    return [parts[i] for cover in covers.get(value, [])[:1] for i in sorted(cover)]
