"""From a schedule's handles and statements to the blocks that the analysis reads."""

from collections.abc import Iterable
from typing import Any

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from carver._tir import Buffer, Expr, Load, SBlock, SBlockRealize, Var, buffer_of, dtype_of, find, is_buffer, rewrite
from carver.analysis.blocks import Block, read_blocks
from carver.errors import InvalidArgument


def expect(value: Any, kind: Any, what: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgument(f"expected {what}, got {type(value).__name__}")


def expect_buffer(buffer: Buffer) -> None:
    if not is_buffer(buffer):
        raise InvalidArgument(f"expected a buffer, got {type(buffer).__name__}")


def function_of(sch: Schedule) -> tirx.PrimFunc:
    expect(sch, Schedule, "a Schedule")
    if sch.func_working_on is None:
        raise InvalidArgument("the schedule has several functions and none is 'main'; choose one with sch.work_on")
    return sch.mod[sch.func_working_on]


def statement_of(sch: Schedule, block: SBlockRV) -> SBlock:
    expect(sch, Schedule, "a Schedule")
    expect(block, SBlockRV, "a block's handle, as from sch.get_sblock(name)")
    try:
        return sch.get(block)
    except (IndexError, ValueError) as error:
        raise InvalidArgument("the block is not in this schedule: it was inlined, or is another's") from error


def statements_of(sch: Schedule, blocks: Iterable[SBlockRV]) -> dict[SBlock, SBlockRV]:
    expect(blocks, Iterable, "a list of blocks' handles")
    return {statement_of(sch, block): block for block in blocks}


def in_loops(statement: SBlock) -> tirx.Stmt:
    """Return the block in a loop for each of its iterators."""
    loops = {Var(f"i{i}", dtype_of(iterator.var)): iterator.dom for i, iterator in enumerate(statement.iter_vars)}
    body = SBlockRealize(list(loops), True, statement)
    for var, domain in reversed(loops.items()):
        body = tirx.For(var, domain.min, domain.extent, tirx.ForKind.SERIAL, body)
    return body


def alone(statement: SBlock) -> tirx.PrimFunc:
    """Return a function of this block only, whose parameters are the buffers that it reads and writes."""
    buffers = dict.fromkeys(buffer_of(region) for region in (*statement.reads, *statement.writes))
    return tirx.PrimFunc(list(buffers), SBlockRealize([], True, SBlock([], [], [], "root", in_loops(statement))))


def read_block(statement: SBlock) -> Block:
    """Read a block over the whole domain of its iterators, whatever loops it stands in."""
    expect(statement, SBlock, "a block's statement, as from sch.get(block)")
    if find(statement.body, SBlock):  # What the inner blocks compute is theirs, not its own.
        statement = SBlock(statement.iter_vars, [], [], statement.name_hint, tirx.Evaluate(0))
    (block,) = read_blocks(alone(statement))
    assert block is not None
    return block


def without_casts(value: Expr) -> Expr:
    while isinstance(value, tirx.Cast):
        value = value.value
    return value


def collect_vars_from_expr(prim_expr: Expr) -> list[Var]:
    """Return the variables of an expression, each once, from left to right. Buffers are not among them."""
    expect(prim_expr, (Expr, int, float), "a TIR expression")
    # A walk would enter each load's buffer and find the variables of its shape.
    bare = rewrite(prim_expr, Load, lambda load: tirx.call_pure_extern(dtype_of(load), "load", *load.indices))
    return list(dict.fromkeys(find(bare, Var)))
