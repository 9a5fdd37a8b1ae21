"""An operand's elements from the user's own expression, for what cannot be copied."""

import numpy as np
from tvm import tirx

from carver._staging import is_only_moved
from carver._tir import Expr, Load, bits_of, branches, cast, constant, dtype_of, find, substitute, uses
from carver.analysis.layout import ALIGNMENT, Axis
from carver.analysis.match import Match
from carver.analysis.operands import Source
from carver.formats import E8M0, _type_bits
from carver.intrinsics.catalogue import Instruction
from carver.intrinsics.emit import Index, kept_if, u32


def side_of(match: Match, operand: str) -> tuple[Source, Axis]:
    """Return what the instruction's operand "a" or "b" is."""
    return (match.b, match.n) if operand == "a" else (match.a, match.m)


def at(match: Match, operand: str, value: Expr, batch: Index, row: Index, k: Index) -> Expr:
    """Return a function of an operand's fused indices at a place."""
    return substitute(value, {match.batch.index: batch, side_of(match, operand)[1].index: row, match.k.index: k})


def last(axis: Axis, index: Index, step: int = 1) -> Expr:
    """Clamp a count of `step` elements to the last that begins within the axis, and return its first element."""
    return tirx.min(index, cast("int32", (axis.extent - 1) // step)) * step


def element_or_zero(match: Match, operand: str, batch: Index, row: Index, k: Index) -> Expr:
    source, axis = side_of(match, operand)
    unfolded = source.scales and not source.scales.folded
    value = at(
        match, operand, source.value.astype("float32") * source.scale if unfolded else source.value, batch, row, k
    )
    value = value.astype("float32") if dtype_of(value) == E8M0 else value  # It has no zero.
    return tirx.if_then_else(tirx.all(row < axis.extent, k < match.k.extent), value, tirx.const(0, dtype_of(value)))


def words(
    match: Match, row: Instruction, operand: str, batch: Index, index: Index, first_k: Index, count: int
) -> list[Expr]:
    """Return `count` words of a row as the instruction reads them. They must begin within the operand."""
    source, dtype, result = side_of(match, operand)[0], row.dtype(operand), [u32(0)] * count
    if row.bits == 64:
        values = (element_or_zero(match, operand, batch, index, first_k + i).astype(dtype) for i in range(count // 2))
        return [u32(_bits(x) >> cast("uint64", shift)) for x in values for shift in (0, 32)]
    if source.elements and row.bits < 16:
        code = source.elements.code_as(dtype)
    else:
        code = u32(_bits(source.value.astype(dtype)))
    length = count * 32 // row.bits
    for i in range(length):
        k = first_k + i
        if match.k.size and i < (match.k.size - 1) % length + 1:
            value = at(match, operand, code, batch, index, k)
        else:  # With no branch, the loads of all the elements can be in flight together.
            value = kept_if(k < match.k.extent, at(match, operand, code, batch, index, last(match.k, k)))
        word, bit = divmod(row.bit_of(operand, i), 32)
        result[word] |= value << u32(bit)
        if bit + _type_bits(dtype) > 32:
            result[word + 1] |= value >> u32(32 - bit)
    return result


def _bits(value: Expr) -> Expr:
    """Return a float's bits. Where a condition leaves a constant, TVM's CUDA would take that constant's address."""
    dtype, size, inner = dtype_of(value), bits_of(value), value.value if isinstance(value, tirx.Cast) else value
    if size >= 32 and (parts := branches(inner)):
        return tirx.if_then_else(parts[0], *(_bits(part.astype(dtype)) for part in parts[1:]))
    if size >= 32 and isinstance(value, tirx.FloatImm):
        return tirx.const(int(np.array(value.value, dtype).view(f"uint{size}")), f"uint{size}")
    return tirx.reinterpret(f"uint{size}", value)


def piece_bytes(match: Match, row: Instruction, operand: str, value: Expr) -> int:
    """Return how much of a row a thread takes at a time. With little, neighbouring threads read neighbouring elements.

    It takes more if several elements share a word, or must be packed together.
    """
    is_plain = lies_along_k(match, value) and is_only_moved(match.problem, row, operand)
    return max(4, row.bits // 8) if is_plain else ALIGNMENT


def lies_along_k(match: Match, value: Expr) -> bool:
    """Whether neighbours along k are nearer in memory than those in other rows, in the largest buffer that is read."""
    loads = (load for load in find(value, Load) if load.indices)
    largest = max(loads, key=lambda load: sum(constant(size) or 1 for size in load.source.shape), default=None)
    return largest is None or uses(largest.indices[-1], match.k.index)
