"""What dlight's rules take for granted and do not test. A function that breaks it would compute something else."""

import math
from collections.abc import Iterator, Sequence

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from carver._tir import Analyzer, Expr, Load, NotEvaluable, Var, bare, buffer_of, constant, evaluate, find, uses
from carver.analysis.blocks import Block, read_blocks
from carver.analysis.product import term_of

_GEMV_ROWS = 16  # the most that one block of dlight's `GEMV` takes
_MATMUL_TILE = 128  # each tile of dlight's `Matmul` divides it


def suits(rule: dlight.ScheduleRule, func: tirx.PrimFunc) -> bool:
    """Whether the schedule that `rule` has found for `func` can be trusted."""
    if isinstance(rule, dlight.gpu.Matmul):
        return _may_be_padded(func) and all(_can_be_inverted(*read) for read in _later_reads(_inlined(func)))
    if isinstance(rule, dlight.gpu.GEMV):
        return _reads_sums_in_place(blocks := _inlined(func)) and all(map(_deals_rows_in_order, blocks))
    return not isinstance(rule, dlight.gpu.Reduction) or _reads_sums_in_place(_inlined(func))


def _may_be_padded(func: tirx.PrimFunc) -> bool:
    """Whether each reduction is a sum to which zero operands add nothing. dlight's `Matmul` pads k with those."""

    def zero(leaf: Expr) -> int:
        if not isinstance(leaf, Load):
            raise NotEvaluable
        return 0

    terms = [term_of(block) for block in read_blocks(func) if block and block.reduced]
    try:
        return all(term is not None and evaluate(term, zero) == 0 for term in terms)
    except NotEvaluable:
        return False


def _inlined(func: tirx.PrimFunc) -> list[Block]:
    """Return the blocks as the rules see them."""
    schedule = s_tir.Schedule(func)
    dlight.base.try_inline_contiguous_spatial(schedule, dlight.analysis.normalize_prim_func(schedule))
    return [block for block in read_blocks(schedule.mod["main"]) if block]


def _spatial(block: Block) -> list[Var]:
    return [var for var in block.extents if var not in set(block.reduced)]


def _later_reads(blocks: Sequence[Block]) -> Iterator[tuple[Block, Load, Block]]:
    """Yield each read of a reduction's result, or of what follows from that, between its reader and its writer."""
    writers: dict[Var, Block] = {}
    for block in blocks:
        if block.store is not None:
            loads = [load for load in find(block.store, Load) if buffer_of(load) in writers]
            yield from ((block, load, writers[buffer_of(load)]) for load in loads)
            if loads or block.reduced:
                writers[block.store.buffer] = block


def _can_be_inverted(reader: Block, load: Load, writer: Block) -> bool:
    """`Matmul` stores each sum where it is read. Through a division it misses repeats, and lets padding wrap round."""
    if not find(load.indices, (tirx.FloorDiv, tirx.FloorMod)):
        return True
    read, written = ([constant(block.extents[var]) or 1 for var in _spatial(block)] for block in (reader, writer))
    return math.prod(read) == math.prod(written) and all(size % _MATMUL_TILE == 0 for size in written)


def _reads_sums_in_place(blocks: Sequence[Block]) -> bool:
    """Whether what follows a reduction reads it at its own indices: a thread has only its own sums in registers."""
    return all(block.store is not None for block in blocks) and all(
        _is_in_place(reader, load) and _is_in_place(writer, writer.store)
        for reader, load, writer in _later_reads(blocks)
    )


def _is_in_place(block: Block, access: Load | tirx.BufferStore) -> bool:
    """Whether the indices are axes of the block, in its order, each over a whole dimension."""
    analyzer, positions = Analyzer(), {var: position for position, var in enumerate(block.extents)}
    for var, extent in block.extents.items():
        analyzer.bind(var, tvm.ir.Range(extent))
    shape, order = (buffer_of(access) if isinstance(access, Load) else access.buffer).shape, []
    for index, size in zip(access.indices, shape, strict=True):
        if constant(size) != 1:
            var = bare(analyzer.simplify(index))
            if var not in positions or not analyzer.can_prove(block.extents[var] == size):
                return False
            order.append(positions[var])
    return sorted(set(order)) == order


def _deals_rows_in_order(block: Block) -> bool:
    """`GEMV` deals rows to threads batch by batch, else as the matrix lies, but sums them in the order of the axes."""
    if not block.reduced or len(spatial := _spatial(block)) != 2:
        return True
    if (constant(block.extents[spatial[0]]) or 0) % _GEMV_ROWS == 0:
        return True  # In either order a block of threads stays on one line. With a symbolic size it has one row.
    places = [
        [next((i for i, index in enumerate(load.indices) if uses(index, var)), None) for var in spatial]
        for load in find(block.store, Load)
    ]
    first_is_batch, second_is_batch = (None not in column for column in zip(*places, strict=True))
    if first_is_batch != second_is_batch:
        return first_is_batch
    return all(first < second for first, second in places if first is not None and second is not None)
