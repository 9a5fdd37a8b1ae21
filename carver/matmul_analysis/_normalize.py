"""Rewriting a matmul block, within its schedule, to C[S, I, J] += A[S, I, K] * B[S, J, K]."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.ir import Range
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import SBlockRV

from carver._tir import (
    Expr,
    Load,
    SBlock,
    Var,
    buffer_of,
    cast,
    dtype_of,
    find,
    rewrite,
    substitute,
    uses,
    with_indices,
)
from carver.analysis.blocks import read_blocks
from carver.errors import Unsupported
from carver.matmul_analysis._loads import is_looked_up, iterators_in
from carver.matmul_analysis._reading import function_of, in_loops, statement_of
from carver.matmul_analysis._traits import Product, make_iter_fusion_index_map, read_layout, read_product

_NORMALIZED = "dlight.tensorcore_prenormlized"  # spelled as BitBLAS's rules look for it


def normalize_to_matmul(sch: Schedule, main_block: SBlockRV, layout: Sequence[str] | None = None) -> Schedule | None:
    """Give the block the iterators S, I, J and K over buffers in `layout`, which is as for `get_index_map`.

    Returns `sch`, or None, with `sch` unchanged, for a block that `detect_iter_traits` refuses.
    """
    letters, product = read_layout(layout, "ntn"), read_product(statement_of(sch, main_block))
    if product is None or not product.is_gemm:
        return None
    normalize(sch, main_block, letters)
    return sch


def normalize(sch: Schedule, main_block: SBlockRV, letters: Sequence[str]) -> None:
    refusal = Unsupported(f"block {sch.get(main_block).name_hint!r} is tiled or shares its loops; pass it unscheduled")
    # A copy goes first, so that a refusal halfway leaves the caller's schedule as it was.
    for schedule in (sch.copy(), sch):
        if not _widen(schedule, main_block):
            raise refusal
        product = read_product(schedule.get(main_block))
        assert product is not None
        try:
            _stage(schedule, main_block, product, letters)
            schedule.transform_block_layout(main_block, product.block_map())
        except ScheduleError as error:
            raise refusal from error
    sch.mod[sch.func_working_on] = function_of(sch).with_attr(_NORMALIZED, True)


def _widen(sch: Schedule, main_block: SBlockRV) -> bool:
    """Make iterators of mixed types all int64, as TVM's layout primitives take one type. Return whether that worked."""
    old = sch.get(main_block)
    if len({dtype_of(iterator.var) for iterator in old.iter_vars}) == 1:
        return True
    outermost = sch.get_loops(main_block)[0]
    nest = read_blocks(tirx.PrimFunc([], sch.get(outermost)))
    if len(nest) != 1 or nest[0] is None or not nest[0].covers_domain:
        return False
    wide = {iterator.var: Var(iterator.var.name, "int64") for iterator in old.iter_vars}

    def bare(index: Expr) -> Expr:
        return index.value if isinstance(index, tirx.Cast) and index.value in set(wide.values()) else index

    def widened(node: Any) -> Any:
        accesses = Load, tirx.BufferStore
        return rewrite(substitute(node, wide), accesses, lambda x: with_indices(x, map(bare, x.indices)))

    iterators = [
        tirx.IterVar(Range(cast("int64", 0), cast("int64", it.dom.extent)), wide[it.var], it.iter_type)
        for it in old.iter_vars
    ]
    reads, writes, body, init = map(widened, (old.reads, old.writes, old.body, old.init))
    new = SBlock(iterators, reads, writes, old.name_hint, body, init, annotations=old.annotations)
    sch.state.replace(sch.get_sref(outermost), in_loops(new), {old: new})
    return True


def _stage(sch: Schedule, main_block: SBlockRV, product: Product, letters: Sequence[str]) -> None:
    """Copy the result, and each buffer that an operand reads once for each of its elements, to the layout."""
    accesses = {("write", 0): 2}
    for i, region in enumerate(product.statement.reads):
        loads = [
            (operand, load)
            for operand, value in enumerate(product.operands)
            for load in find(value, Load)
            if buffer_of(load).same_as(buffer_of(region))
        ]
        if len(loads) == 1 and not is_looked_up(loads[0][1]):
            operand, load = loads[0]
            if all(uses(load, var) for var in iterators_in(product.operands[operand], product.block.extents)):
                accesses["read", i] = operand
    for (access, i), operand in sorted(accesses.items()):
        sch.reindex(main_block, (access, i))
        statement = sch.get(main_block)
        # The new buffer's axes are whichever iterators TVM chose to keep.
        traits = dict(zip((iterator.var for iterator in statement.iter_vars), product.traits.values(), strict=True))
        axes = [traits[axis.min] for axis in (statement.reads if access == "read" else statement.writes)[i].region]
        index_map = make_iter_fusion_index_map(axes, product.order(operand, letters[operand]))
        sch.transform_layout(main_block, (access, i), index_map)
