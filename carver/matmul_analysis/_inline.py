"""Recognising copies, and inlining the blocks around a matmul."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tvm import tirx
from tvm.s_tir import Schedule, ScheduleError
from tvm.s_tir.schedule import SBlockRV

from carver._tir import Load, SBlock, Var, buffer_of
from carver.analysis.layout import analyzer_over, flat_index, size_of
from carver.matmul_analysis._loads import is_looked_up
from carver.matmul_analysis._reading import read_block, statement_of, statements_of


def is_identity_or_transpose_block(block_stmt: SBlock) -> tuple[bool, bool]:
    """Return whether the block copies a whole buffer in order, and whether it does so with the last two axes swapped.

    Axes of extent 1 do not count, and a reshape keeps the order.
    """
    block = read_block(block_stmt)
    store = block.store
    if store is None or block.reduced or not isinstance(store.value, Load) or is_looked_up(store.value):
        return False, False
    analyzer, source = analyzer_over(block.extents), buffer_of(store.value)
    shapes = (source.shape, store.buffer.shape)
    if not all(analyzer.can_prove_equal(size_of(shape), size_of(block.extents.values())) for shape in shapes):
        return False, False
    if analyzer.can_prove_equal(flat_index(source, store.value.indices), flat_index(store.buffer, store.indices)):
        return True, False
    indices = [analyzer.simplify(index) for index in store.value.indices]
    if not block.fills_buffer or not replace(block, store=tirx.BufferStore(source, store.value, indices)).fills_buffer:
        return False, False
    read, written = ([index for index in side if isinstance(index, Var)] for side in (indices, store.indices))
    return False, read[-1].same_as(written[-2]) and read[-2].same_as(written[-1])


def is_identity_block(block_stmt: SBlock) -> bool:
    """Whether the block copies a whole buffer and keeps the order of its elements."""
    return is_identity_or_transpose_block(block_stmt)[0]


def is_transpose_block(block_stmt: SBlock) -> bool:
    """Whether the block permutes the axes of a whole buffer, swapping the last two."""
    return is_identity_or_transpose_block(block_stmt)[1]


def inline_transpose_block(sch: Schedule, blocks: Iterable[SBlockRV]) -> list[SBlockRV]:
    """Inline each transpose among `blocks` into its consumers, or else its producer. Return the blocks that remain."""
    return [
        block
        for block in statements_of(sch, blocks).values()
        if not (is_transpose_block(sch.get(block)) and _inline(block, sch.compute_inline, sch.reverse_compute_inline))
    ]


def auto_inline_producers(sch: Schedule, block: SBlockRV, skip_blocks: Iterable[SBlockRV] | None = None) -> None:
    """Inline every block that `block` depends on, where TVM allows it, except `skip_blocks`."""
    statement_of(sch, block)
    skipped = list(statements_of(sch, skip_blocks or ()).values())

    def inline_one() -> bool:
        kept = statements_of(sch, skipped)
        producers = _reachable(sch, block, sch.get_producers)
        return any(_inline(other, sch.compute_inline) for other in producers if sch.get(other) not in kept)

    while inline_one():
        pass


def auto_inline_consumers(sch: Schedule, block: SBlockRV) -> None:
    """Merge the blocks that depend on `block` with each other and with it, where TVM allows it."""
    statement_of(sch, block)
    while any(
        _inline(consumer, primitive)
        for primitive in (sch.compute_inline, sch.reverse_compute_inline)
        for consumer in _reachable(sch, block, sch.get_consumers)
    ):
        pass


def auto_inline_consumer_chain(sch: Schedule, block: SBlockRV) -> None:
    """Do `auto_inline_consumers`, also inlining the consumers' other producers, which would keep them apart."""
    auto_inline_consumers(sch, block)
    while any(
        _inline(producer, sch.compute_inline)
        for consumer in sch.get_consumers(block)
        for producer in sch.get_producers(consumer)
        if not sch.get(producer).same_as(sch.get(block))
    ):
        pass
    auto_inline_consumers(sch, block)


def _inline(block: SBlockRV, *primitives: Callable[[SBlockRV], None]) -> bool:
    """Apply the first primitive that TVM accepts. Inlining ends the block's handle, so callers then look again."""
    for primitive in primitives:
        try:
            primitive(block)
        except ScheduleError:
            continue
        return True
    return False


def _reachable(sch: Schedule, block: SBlockRV, neighbours: Callable[[SBlockRV], list[SBlockRV]]) -> list[SBlockRV]:
    """Return the blocks that repeated steps to `neighbours` reach, the nearest first."""
    seen, queue = {sch.get(block)}, [block]
    for current in queue:
        for statement, neighbour in statements_of(sch, neighbours(current)).items():
            if statement not in seen:
                seen.add(statement)
                queue.append(neighbour)
    return queue[1:]
