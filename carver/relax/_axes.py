"""Blocks whose axes misdescribe them. dlight's rules make new loops from the axes, and drop the old ones."""

from collections.abc import Iterator

import tvm
from tvm import sym, tirx

from carver._tir import Analyzer, Load, SBlock, SBlockRealize, Var, constant, find, rewrite, same, substitute, uses

Loops = dict[Var, tvm.ir.Range]


def with_true_axes(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Give axes that are plain loops the ranges of those, and move their block's predicate into its body."""
    mended = {
        realize: _following(realize, loops)
        for realize, loops in _outermost(func.body, {})
        if same(realize.iter_values, list(loops))
        and _is_a_grid(realize.block, loops)
        and not _spans_its_axes(realize, loops)
    }
    return func.with_body(rewrite(func.body, SBlockRealize, lambda x: mended.get(x, x))) if mended else func


def misdescriptions(func: tirx.PrimFunc) -> Iterator[str]:
    """Yield each reason why a function would compute something else if its axes were believed."""
    written = [store.buffer for store in find(func.body, tirx.BufferStore)]
    scratch = set(written) - set(func.params)
    for realize, loops in _outermost(func.body, {}):
        block, store = realize.block, realize.block.body
        # `compute_at` leaves such producers with loops of any shape. To compute more or less of them does no harm.
        is_producer = isinstance(store, tirx.BufferStore) and store.buffer in scratch and block.init is None
        is_sole_producer = is_producer and sum(store.buffer.same_as(other) for other in written) == 1
        if not is_sole_producer and not _spans_its_axes(realize, loops):
            yield f"the loops of block {block.name_hint!r} do not visit each value of its axes once"
        if _races(block):
            yield f"block {block.name_hint!r} writes one element from several values of a spatial axis"


def _outermost(statement: tirx.Stmt, loops: Loops) -> Iterator[tuple[SBlockRealize, Loops]]:
    """Yield the outermost blocks that have axes, each with the loops around it."""
    if isinstance(statement, tirx.SeqStmt):
        for child in statement.seq:
            yield from _outermost(child, loops)
    elif isinstance(statement, tirx.For):
        span = tvm.ir.Range.from_min_extent(statement.min, statement.extent)
        yield from _outermost(statement.body, loops | {statement.loop_var: span})
    elif isinstance(statement, SBlockRealize) and statement.block.iter_vars:
        yield statement, loops
    elif isinstance(statement, SBlockRealize):
        yield from _outermost(statement.block.body, loops)


def _is_a_grid(block: SBlock, loops: Loops) -> bool:
    """Whether the loops could be a grid of threads: it is not empty, and its size is known at the launch."""
    bounds = [bound for span in loops.values() for bound in (span.min, span.extent)]
    pairs = zip(block.iter_vars, loops.values(), strict=True)
    is_empty = any(axis.iter_type == tirx.IterVar.DataPar and constant(span.extent) == 0 for axis, span in pairs)
    return not is_empty and not uses(bounds, *loops) and not find(bounds, Load)


def _spans_its_axes(realize: SBlockRealize, loops: Loops) -> bool:
    axes, values, analyzer = realize.block.iter_vars, realize.iter_values, Analyzer()
    if constant(realize.predicate) == 1 and same(values, list(loops)):
        spans = [(span.min, span.extent) for span in loops.values()]
    else:
        used = set(find([*values, realize.predicate], Var))
        ranges = {var: span for var, span in loops.items() if var in used}
        found = sym.detect_iter_map(values, ranges, realize.predicate, "bijective").indices
        spans = [(value.base, value.args[0].extent if value.args else 1) for value in found]
    return len(spans) == len(axes) and all(
        analyzer.can_prove(axis.dom.min == first) and analyzer.can_prove(axis.dom.extent == extent)
        for axis, (first, extent) in zip(axes, spans, strict=True)
    )


def _following(realize: SBlockRealize, loops: Loops) -> SBlockRealize:
    block = realize.block
    own = {loop: axis.var for loop, axis in zip(loops, block.iter_vars, strict=True)}
    axes = [tirx.IterVar(loops[loop], x.var, x.iter_type) for loop, x in zip(loops, block.iter_vars, strict=True)]
    body, init = block.body, block.init
    if constant(condition := substitute(realize.predicate, own)) != 1:
        body, init = (None if part is None else tirx.IfThenElse(condition, part, None) for part in (body, init))
    parts = block.alloc_buffers, block.match_buffers, block.annotations
    block = SBlock(axes, block.reads, block.writes, block.name_hint, body, init, *parts)
    return SBlockRealize(realize.iter_values, True, block)


def _races(block: SBlock) -> bool:
    """Whether the first two values of a spatial axis, which become two threads, disagree about one element."""
    analyzer = Analyzer()
    stores = [part for part in (block.body, block.init) if isinstance(part, tirx.BufferStore)]
    for axis in block.iter_vars:
        if axis.iter_type != tirx.IterVar.DataPar or analyzer.can_prove(axis.dom.extent <= 1):
            continue
        for store in (store for store in stores if not any(index.same_as(axis.var) for index in store.indices)):
            parts = (substitute([store.value, *store.indices], {axis.var: axis.dom.min + step}) for step in (0, 1))
            first, second = ([analyzer.simplify(x) for x in part] for part in parts)
            is_summed = block.init is not None
            if same(first[1:], second[1:]) and (is_summed or not same(first[0], second[0])):
                return True
    return False
