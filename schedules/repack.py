"""Rewriting constant weights so that a thread loads its operand of several instructions with one read.

docs/formats.md has the layouts. They depend on the instruction's types but not on its tile, so every kernel of a
function shares one copy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from tvm import sym, tirx
from tvm.tirx.script import builder as T

from carver import _tir
from carver._config import CHUNK_BYTES, CHUNK_ROWS
from carver._rounding import ceil_div, round_up
from carver._stage import BAND, stored_group
from carver._staging import SHORTEST_ROW_IN_LINES, software_scales
from carver._tir import Buffer, Expr, Load, Var, substitute
from carver.analysis.layout import Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.catalogue import LINE, SLAB, Instruction, Scaling, mma_of
from carver.schedules import decoding, elements, scales, sorting
from carver.schedules.arrays import Sum, words_matrix
from carver.schedules.codegen import for_codegen
from carver.schedules.sorting import Sorting
from carver.targets import Target

# Users store repacked weights. A new layout needs a new version, arrays of another shape so that none is misread, and
# a step in carver.relax.upgrade_params.
VERSION = 2
_THREADS = 256


@dataclass(frozen=True, kw_only=True, eq=False)
class Repack:
    sources: tuple[Buffer, ...]  # the user's parameters that it reads
    matrices: tuple[Matrix, ...]  # the codes, the per-group values, then any others. Each may read those after it.
    words: tuple[Expr | Sum, ...]  # each matrix's element at (band, column)
    band: Var
    column: Var
    table: Buffer | None = None
    scales: Matrix | None = None  # those that multiply partial sums
    sorting: Sorting | None = None
    columns_in_version_1: int | None = None  # of a repack into rows, which has only gained zeros since

    @property
    def buffers(self) -> list[Buffer]:
        return [matrix.buffer for matrix in self.matrices]


def words_per_slab(row: Instruction, bits: int) -> int:
    """Return how many words of codes a lane has for 64 of k."""
    return row.band * SLAB * bits // (32 * row.lanes)


def plan(match: Match, row: Instruction) -> Repack:
    """Return the repack into fragment order. Past the end of n and k the last element repeats."""
    row = row if row.llvm else mma_of(row.a_dtype)
    n, k = int(match.n.extent), int(match.k.extent)
    field, decoder = decoding.field_of(match, row), decoding.decoder_of(match, row)
    band, column = Var("band", "int32"), Var("column", "int32")
    codes = match.b.codes if row.bits == 16 else None
    order, sums = sorting.plan(match, codes, column) if codes and codes.index else (None, {})

    def at(value: Expr, i: Expr, j: Expr, group: Expr | None = None, height: int = BAND) -> Expr:
        bands = ceil_div(n, height)
        j = elements.last(match.k, j)
        if order and codes and codes.index:
            value, j = (
                substitute(value, {codes.index.var: order.group_at(j) if group is None else group}),
                order.k_at(j),
            )
        return elements.at(match, "a", value, band // bands, elements.last(match.n, band % bands * height + i), j)

    def values(groups: int, j: Expr, group: Expr | None = None) -> dict[Matrix, Expr]:
        assert codes is not None
        pairs = ([emit.u32(at(x, column % 8 + i, j, group)) for i in (0, 8)] for x in codes.group_values)
        return {
            words_matrix(ceil_div(n, BAND), 8 * groups, _batches(match)): low | high << emit.u32(16)
            for low, high in pairs
        }

    per_slab = words_per_slab(row, decoder.bits)
    together = min(4, per_slab)  # words of one lane
    lane, index = column // together % row.lanes, column // (together * row.lanes) * together + column % together
    word = emit.u32(0)
    for register, element in product(range(decoder.registers), range(decoder.per_register)):
        i, j = row.held(lane, index * decoder.registers + register, element)
        word |= decoder.place(at(field.code, i, j, height=row.band), register, element)
    width = ceil_div(k, SLAB) * row.lanes * per_slab
    arrays: dict[Matrix, Expr | Sum] = {words_matrix(ceil_div(n, row.band), width, _batches(match)): word}
    table, in_software = None, None
    if codes:
        arrays |= values(ceil_div(k, codes.group_size), column // 8 * codes.group_size)
    if found := software_scales(match.problem, row).get("a"):
        group = stored_group(found.group_size)
        groups = ceil_div(k, group)
        scale = elements.at(
            match, "a", match.b.scale, band // groups, elements.last(match.n, column), band % groups * group
        )
        arrays[in_software := words_matrix(groups, round_up(n, BAND), _batches(match))] = tirx.reinterpret(
            "uint32", scale
        )
    if field.entry is not None:
        arrays[table := words_matrix(1, decoding.TABLE_ENTRIES)] = decoding.table_entry(field, column)
    if order and codes and codes.index:
        arrays |= (by_group := values(codes.index.count, column * 0, column // 8))
        arrays |= sums
        order = replace(order, values=tuple(by_group))
    return replace(
        _repack(match, arrays, band, column), table=table and table.buffer, scales=in_software, sorting=order
    )


def plan_rows(match: Match, row: Instruction) -> Repack:
    """Return the repack into rows of the instruction's type, which zeros fill up to 16 bytes or to whole lines."""
    index, column, n = Var("row", "int32"), Var("column", "int32"), int(match.n.extent)
    count, k = ceil_div(row.bits, 32), int(match.k.extent)  # words that are computed together
    first_k = column // count * (32 * count // row.bits)
    low, *high = elements.words(match, row, "a", index // n, index % n, first_k, count)
    word = tirx.if_then_else(first_k < k, tirx.Select(column % 2 == 0, low, high[0]) if high else low, emit.u32(0))
    least = ceil_div(k * row.bits, 128) * 4
    width = round_up(least, LINE // 4) if k * row.bits // 8 >= SHORTEST_ROW_IN_LINES else least
    rows = _repack(match, {words_matrix(n, width, _batches(match)): word}, index, column)
    return replace(rows, columns_in_version_1=least)


def plan_scales(match: Match, scaling: Scaling) -> Repack:
    """Return the repack of the weights' scales into the chunks that are copied to tensor memory."""
    band, column, per_chunk = Var("band", "int32"), Var("column", "int32"), CHUNK_BYTES // 4
    word = scales.word(match, "a", scaling, 0, band * CHUNK_ROWS + scales.row_of_word(column), column // per_chunk)
    width = ceil_div(int(match.k.extent), 4 * scaling.block) * per_chunk
    return _repack(match, {words_matrix(ceil_div(int(match.n.extent), CHUNK_ROWS), width): word}, band, column)


def _batches(match: Match) -> int:
    return (
        int(match.batch.extent)
        if _tir.uses([x for x in (match.b.value, match.b.scale) if x is not None], match.batch.index)
        else 1
    )


def _repack(match: Match, arrays: Mapping[Matrix, Expr | Sum], band: Var, column: Var) -> Repack:
    read = set(_tir.find([word.term if isinstance(word, Sum) else word for word in arrays.values()], Var))
    sources = tuple(parameter for parameter in match.func.params if parameter in read)
    return Repack(sources=sources, matrices=tuple(arrays), words=tuple(arrays.values()), band=band, column=column)


def on_device(repack: Repack, target: Target) -> tirx.PrimFunc:
    """Return the kernels that fill the repacked arrays. The parameters are the sources, then those arrays."""

    def kernels() -> None:
        for matrix, word in zip(repack.matrices[::-1], repack.words[::-1], strict=True):
            blocks = ceil_div(matrix.columns, _THREADS)
            with T.launch_thread("blockIdx.x", matrix.buffer.shape[0] * blocks) as block:
                with T.launch_thread("threadIdx.x", _THREADS) as thread:
                    band, column = block // blocks, block % blocks * _THREADS + thread
                    with emit.when(column < matrix.columns):
                        value = _emit_word(word, {repack.band: band, repack.column: column})
                        T.buffer_store(matrix.buffer, value, [band, column])
        # A dependent launch reads repacked weights without waiting for the kernel before it. That must be this one.
        if target.kind == "cuda":
            with T.launch_thread("blockIdx.x", 1), T.launch_thread("threadIdx.x", 1):
                emit.ptx("fence.sc.gpu")

    return for_codegen(emit.function([*repack.sources, *repack.buffers], kernels), target)


def _emit_word(word: Expr | Sum, place: dict[Var, Expr]) -> Expr:
    if not isinstance(word, Sum):
        return substitute(word, place)
    total = emit.hidden("total", emit.u32(0))
    with T.serial(word.extent) as i:
        emit.assign(total, total + substitute(word.term, place | {word.var: i}))
    return total


def on_host(repack: Repack, sources: Mapping[Buffer, np.ndarray]) -> list[np.ndarray]:
    """Return the repacked arrays, computed by NumPy."""
    known = dict(sources)
    for matrix, word in zip(repack.matrices[::-1], repack.words[::-1], strict=True):
        # A sum's terms take the place of the bands.
        index, count, term = word if isinstance(word, Sum) else (repack.band, int(matrix.buffer.shape[0]), word)
        term, columns = sym.Analyzer().simplify(term), np.arange(matrix.columns)[None, :]
        at_once, parts = max(1, (1 << 18) // matrix.columns), []  # rows whose temporaries stay in the cache
        for first in range(0, count, at_once):
            rows = np.arange(first, min(count, first + at_once))[:, None]
            part = _evaluate(term, {**known, index: rows, repack.column: columns}).astype(np.uint32)
            part = np.broadcast_to(part, (len(rows), matrix.columns))
            parts.append(part.sum(0, np.uint32, keepdims=True) if isinstance(word, Sum) else part)
        whole = np.concatenate(parts)
        known[matrix.buffer] = whole.sum(0, np.uint32, keepdims=True) if isinstance(word, Sum) else whole
    return [known[buffer] for buffer in repack.buffers]


def _evaluate(expr: Expr, values: Mapping[Var, np.ndarray]) -> np.ndarray:
    def leaf(node: Expr) -> np.ndarray:
        if not isinstance(node, Load):
            return values[node]
        # Both sides of a condition are evaluated, and the side not taken may be out of bounds.
        array = values[node.source]
        indices = (_tir.evaluate(index, leaf) for index in node.indices)
        return array[tuple(index.clip(0, size - 1) for index, size in zip(indices, array.shape, strict=True))]

    return _tir.evaluate(expr, leaf)
