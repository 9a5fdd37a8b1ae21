"""Where dlight's rules, or TVM after them, would silently compute something other than the function."""

from functools import partial

import tvm
from tvm import tirx

from carver._tir import SBlock, SBlockRealize, Var, constant, find, replace_part, rewrite, uses
from carver.analysis.signs import with_hidden_offsets, with_hidden_signs


def before_rules(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(rewrite(_hiding_signs(func.body), SBlock, _without_a_lone_term))


def after_rules(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Signs are hidden again, since inlining makes new divisions."""
    threads = {loop.loop_var for loop in find(func.body, tirx.For) if loop.thread_binding is not None}
    return func.with_body(rewrite(_hiding_signs(func.body), SBlockRealize, partial(_keeping_its_guard, threads)))


def _hiding_signs(body: tirx.Stmt) -> tirx.Stmt:
    """Bindings and bounds stay as they are: TVM sums over threads only if it can read those."""
    bindings = (pair for x in find(body, SBlockRealize) for pair in zip(x.block.iter_vars, x.iter_values, strict=True))
    remainders = [axis.var for axis, value in bindings if find(value, tirx.FloorMod)]
    accesses = tirx.BufferStore, tvm.ir.TensorRegion
    return rewrite(body, accesses, lambda access: with_hidden_offsets(with_hidden_signs(access), remainders))


def _without_a_lone_term(block: SBlock) -> SBlock:
    """Write a reduction of one term as a formula. dlight takes it for one, and inlines its consumer into the `init`."""
    init, store = block.init, block.body
    reduced = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
    if not isinstance(init, tirx.BufferStore) or not isinstance(store, tirx.BufferStore):
        return block
    if any(constant(axis.dom.extent) != 1 for axis in reduced):
        return block
    axes = [tirx.IterVar(axis.dom, axis.var, tirx.IterVar.DataPar) for axis in block.iter_vars]
    store = replace_part(store, tirx.BufferLoad(init.buffer, init.indices), init.value)
    return SBlock(
        axes, block.reads, block.writes, block.name_hint, store, None, None, block.match_buffers, block.annotations
    )


def _keeping_its_guard(threads: set[Var], realize: SBlockRealize) -> SBlockRealize:
    """TVM guards the store of a sum over threads only by the terms of an `and`, so it loses a lone bound on the row."""
    block, guard = realize.block, realize.predicate
    pairs = zip(block.iter_vars, realize.iter_values, strict=True)
    summed = find([value for axis, value in pairs if axis.iter_type == tirx.IterVar.CommReduce], Var)
    is_lone_bound = not isinstance(guard, tirx.IntImm | tirx.And) and not uses(guard, *summed)
    if threads.isdisjoint(summed) or not is_lone_bound or block.writes[0].source.scope() == "local":
        return realize
    # With `True` for the other term TVM could not read the guard, and would not sum over the threads at all.
    return SBlockRealize(realize.iter_values, tirx.And(guard, guard), block)
