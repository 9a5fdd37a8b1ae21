"""Iterators fused into the axes of a matmul, and operands that are plain matrices over those axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import tvm
from tvm import tirx

from carver._rounding import ceil_div, round_up
from carver._tir import (
    Analyzer,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    bare,
    bits_of,
    branches,
    buffer_of,
    cast,
    constant,
    dtype_of,
    find,
    is_zero,
    substitute,
    uses,
)

ALIGNMENT = 16  # bytes, for TMA and cp.async


@dataclass(frozen=True, eq=False)
class Axis:
    """Iterators of the user's block that act as one, outermost first."""

    extents: dict[Var, Expr]
    index: Var  # the fused iterator

    @property
    def extent(self) -> Expr:
        return Analyzer().simplify(size_of(self.extents.values()))

    @property
    def size(self) -> int | None:
        return constant(self.extent)

    def fused(self) -> Expr:
        """Return the fused index in terms of the user's iterators."""
        return flatten(self.extents, self.extents.values())

    def parts(self) -> dict[Var, Expr]:
        """Return the user's iterators in terms of the fused index."""
        return dict(zip(self.extents, unflatten(self.index, list(self.extents.values())), strict=True))


class Side(NamedTuple):
    """The axes of one operand."""

    batch: Axis
    rows: Axis
    k: Axis

    def fused(self, value: Expr) -> Expr:
        return substitute(value, self.batch.parts() | self.rows.parts() | self.k.parts())


@dataclass(frozen=True, eq=False)
class Runs:
    """An operand whose aligned runs of k are each `size` aligned bytes of a buffer, or else zeros."""

    load: Load
    condition: Expr | None
    size: int
    matrix: "Matrix | None"  # if they make up the rows of one


@dataclass(frozen=True, kw_only=True, eq=False)
class Matrix:
    """A buffer as [batch, rows, contiguous columns]. Sizes count its elements, or bytes if those are smaller."""

    buffer: Buffer
    rows: Expr | int
    columns: int
    pitch: int
    batch: Expr | int = 1
    batch_pitch: Expr | int = 0

    @property
    def element_bytes(self) -> int:
        return max(1, bits_of(self.buffer) // 8)


def size_of(extents: Iterable[Expr]) -> Expr:
    return prod((cast("int64", extent) for extent in extents), start=cast("int64", 1))


def flatten(indices: Iterable[Expr], extents: Iterable[Expr | int]) -> Expr:
    flat = cast("int64", 0)
    for index, extent in zip(indices, extents, strict=True):
        flat = flat * cast("int64", extent) + cast("int64", index)
    return flat


def unflatten(index: Expr, extents: Sequence[Expr]) -> list[Expr]:
    parts = []
    for extent in reversed(extents[1:]):
        parts.append(index % extent)
        index = index // extent
    return [index, *reversed(parts)][: len(extents)]


def flat_index(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Return the offset of an element in a compact buffer."""
    return flatten(indices, buffer.shape)


def offset_of(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Return the offset of an element in memory, by the buffer's strides if it has any."""
    if not buffer.strides:
        return flat_index(buffer, indices)
    terms = (cast("int64", index) * cast("int64", step) for index, step in zip(indices, buffer.strides, strict=True))
    return sum(terms, cast("int64", 0))


def without_padding(value: Expr) -> tuple[Expr, Expr | None]:
    """Return x and c for a value that is x where c holds and zero elsewhere, or else the value and None."""
    if (found := branches(value)) is None or not (is_zero(found[1]) or is_zero(found[2])):
        return value, None
    condition, (inner, more) = found[0], without_padding(found[1] if is_zero(found[2]) else found[2])
    condition = condition if is_zero(found[2]) else tirx.Not(condition)
    return inner, condition if more is None else tirx.if_then_else(condition, more, tirx.const(False))


def choices(root: Expr | list[Expr]) -> list[Sequence[Expr]]:
    """Return the condition and the two values of each select and `if_then_else`."""
    return [parts for node in find(root, (tirx.Select, Call)) if (parts := branches(node))]


def has_windows(value: Expr, side: Side) -> bool:
    """Whether one index of a load moves with both the rows and k, in a function of the user's iterators."""
    indices = (index for load in find(value, Load) if len(load.indices) > 1 for index in load.indices)
    return any(uses(index, *side.rows.extents) and uses(index, *side.k.extents) for index in indices)


def analyzer_over(*extents: dict[Var, Expr]) -> Analyzer:
    analyzer = Analyzer()
    for group in extents:
        for var, extent in group.items():
            analyzer.bind(var, tvm.ir.Range.from_min_extent(cast(dtype_of(var), 0), cast(dtype_of(var), extent)))
    return analyzer


def is_in_bounds(value: Expr, extents: dict[Var, Expr]) -> bool:
    """Whether every load is sure to be within its buffer, whatever conditions it is under."""
    analyzer = analyzer_over(extents)
    pairs = (pair for load in find(value, Load) for pair in zip(load.indices, buffer_of(load).shape, strict=True))
    return all(analyzer.can_prove(tirx.all(index >= 0, index < size)) for index, size in pairs)


def _exactly(offset: Expr, analyzer: Analyzer) -> Expr:
    """Simplify each part of an offset in the type of its variables, as the simplifier does not see through casts."""

    def restated(node: Expr) -> Expr:
        node = bare(node)
        if not isinstance(node, tirx.Add | tirx.Sub | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
            return node
        parts = restated(node.a), restated(node.b)
        dtype = max(map(dtype_of, (node, *parts)), key=lambda name: tvm.DataType(name).bits)
        return analyzer.simplify(type(node)(*(part.astype(dtype) for part in parts)))

    return restated(offset).astype("int64")


def as_matrix(
    load: Expr,
    batch: Axis,
    rows: Axis,
    columns: Axis,
    *,
    per_element: int = 1,
    per_row: int = 1,
    alignment: int = ALIGNMENT,
) -> Matrix | None:
    """Return the aligned matrix that `load` reads at (batch, row // per_row, column // per_element), if any."""
    if not isinstance(load, Load) or not columns.size or bits_of(load) not in (4, 8, 16, 32, 64):
        return None
    extents = batch.extents | rows.extents | columns.extents
    analyzer = analyzer_over(extents)
    offset = offset_of(buffer_of(load), load.indices)
    per_line = alignment * 8 // bits_of(load)
    width = ceil_div(columns.size, per_element)

    def stride(axis: Axis, length: int = 1) -> Expr:
        step = dict.fromkeys(extents, 0) | {list(axis.extents)[-1]: length}
        return analyzer.simplify(substitute(offset, step))

    def index(axis: Axis, length: int) -> Expr:
        return cast("int64", (next(iter(axis.extents)) if len(axis.extents) == 1 else axis.fused()) // length)

    has_rows = not 0 < (rows.size or 0) <= per_row
    pitch = constant(stride(rows, per_row)) if has_rows else round_up(width, per_line)
    batch_pitch = stride(batch) if batch.extents else cast("int64", 0)
    if pitch is None or pitch < width or pitch % per_line or not analyzer.can_prove(batch_pitch % per_line == 0):
        return None
    # A copy takes whole lines. Codes may have spare words after them; other data there might be NaN.
    if width % per_line and (per_element == 1 or not has_rows or constant(buffer_of(load).shape[-1]) != pitch):
        return None
    expected = batch.fused() * batch_pitch + index(rows, per_row) * pitch + index(columns, per_element)
    if not analyzer.can_prove_equal(_exactly(offset, analyzer), expected):
        return None
    per_byte = max(1, 8 // bits_of(load))
    return Matrix(
        buffer=buffer_of(load),
        rows=(rows.extent + (per_row - 1)) // per_row,
        columns=width // per_byte,
        pitch=pitch // per_byte,
        batch=1 if constant(batch_pitch) == 0 else batch.extent,
        batch_pitch=batch_pitch // per_byte,
    )


def as_runs(value: Expr, side: Side) -> Runs | None:
    """Return the longest runs that cp.async can copy of a function of the iterators, or None if there are none."""
    (load, condition), k = without_padding(side.fused(value)), side.k
    if not isinstance(load, Load) or bits_of(load) < 8:
        return None
    run, i = Var("run", dtype_of(k.index)), Var("i", dtype_of(k.index))
    for size in (16, 8, 4):
        count = size * 8 // bits_of(load)
        analyzer = analyzer_over({axis.index: axis.extent for axis in side[:2]}, {run: k.extent // count, i: count})
        offset = offset_of(buffer_of(load), load.indices)
        first, any_ = (_exactly(substitute(offset, {k.index: run * count + j}), analyzer) for j in (0, i))
        if (
            analyzer.can_prove(k.extent % count == 0)
            and analyzer.can_prove_equal(any_, first + i)
            and analyzer.can_prove(first % count == 0)
            and (condition is None or not uses(analyzer.simplify(substitute(condition, {k.index: run * count + i})), i))
        ):
            return Runs(load, condition, size, as_matrix(value, *side, alignment=size))
    return None
