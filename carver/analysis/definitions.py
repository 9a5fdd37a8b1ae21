"""A function as one formula for each buffer, with every sum written over axes of its own."""

from dataclasses import replace

from tvm import tirx

from carver._tir import (
    Analyzer,
    Buffer,
    Expr,
    Load,
    SBlock,
    SBlockRealize,
    Var,
    bare,
    buffer_of,
    buffers_of,
    constant,
    dtype_of,
    find,
    is_buffer,
    parameters_of,
    rewrite,
    substitute,
    uses,
)
from carver.analysis.blocks import Block, Equations, read_blocks
from carver.analysis.layout import analyzer_over
from carver.analysis.product import term_of
from carver.analysis.simplifying import simplified

# Each buffer's block with its value, or the term that it sums, after those that it reads. Elementwise producers are
# inlined.
Definitions = dict[Buffer, tuple[Block, Expr]]


def definitions_of(func: tirx.PrimFunc) -> Definitions | None:
    """Return None unless each buffer is written once and whole, elementwise or as a sum, before it is read."""
    equations, definitions = Equations(), {}
    unwritten = {store.buffer for store in find(func.body, tirx.BufferStore)}
    known = {parameter for parameter in parameters_of(func) if is_buffer(parameter)}
    if any(constant(buffer.elem_offset) != 0 for buffer in known):
        return None
    known -= unwritten
    for block in read_blocks(func.with_body(rewrite(func.body, SBlockRealize, _apart)), keep_units=True):
        if block is None or block.store is None or block.store.buffer in known:
            return None
        if block.is_elementwise:
            value = equations.define(block)
        elif (term := term_of(block)) is not None and block.covers_domain and block.fills_buffer:
            value = equations.inline(term)
        else:
            return None
        if block.condition is not None or not buffers_of(value) <= known:
            return None
        definitions[block.store.buffer] = _defined(block, value)
        known.add(block.store.buffer)
    while merged := _merged_axis(definitions):
        definitions = _split(definitions, *merged)
    return definitions


def _defined(block: Block, value: Expr) -> tuple[Block, Expr]:
    # The simplifier would replace the iterator of a single element by zero.
    extents = {var: size + int(constant(size) == 1) for var, size in block.extents.items()}
    analyzer = analyzer_over(extents)

    def unwrapped(node: tirx.FloorMod) -> Expr:
        """A reshape takes its index modulo `elements * points`, which TVM keeps."""
        size = analyzer.simplify(node.b)
        if not isinstance(size, tirx.Mul) or (constant(size.b) or 0) < 1:
            return node
        element = analyzer.simplify(node.a // size.b)
        return node.a if analyzer.can_prove(tirx.all(element >= 0, element < size.a)) else node

    return block, simplified(rewrite(value, tirx.FloorMod, unwrapped), extents)


def _apart(realize: SBlockRealize) -> tirx.Stmt:
    """Return a block that makes several sums at once as a block for each, unless one reads another."""
    block = realize.block
    if not isinstance(block.init, tirx.SeqStmt) or not isinstance(block.body, tirx.SeqStmt) or block.match_buffers:
        return realize
    values: dict[Var, Expr] = {}
    stores, inits = [], list(block.init.seq)
    for statement in block.body.seq:
        if isinstance(statement, tirx.Bind):
            values[statement.var] = substitute(statement.value, values)
        else:
            stores.append(substitute(statement, values))
    if len(stores) != len(inits) or not all(isinstance(store, tirx.BufferStore) for store in (*stores, *inits)):
        return realize
    written, starts = {store.buffer for store in stores}, {init.buffer: init for init in inits}
    if set(starts) != written or any(buffers_of(store.value) & written != {store.buffer} for store in stores):
        return realize
    parts = (SBlock(block.iter_vars, [], [], block.name_hint, store, starts[store.buffer]) for store in stores)
    return tirx.SeqStmt([SBlockRealize(realize.iter_values, realize.predicate, part) for part in parts])


def _merged_axis(definitions: Definitions) -> tuple[Buffer, Var, int] | None:
    """Return a sum with an iterator that its indices divide, as after a reshape, and the divisor."""
    for buffer, (block, term) in definitions.items():
        indices = [index for load in find(term, Load) for index in load.indices] if block.reduced else []
        for node in find(indices, (tirx.FloorDiv, tirx.FloorMod)):
            for var in (var for var in block.extents if bare(node.a).same_as(var) and (constant(node.b) or 0) > 1):
                size, divisor = block.extents[var], int(node.b)
                if constant(size) != divisor and Analyzer().can_prove(size % divisor == 0):
                    return buffer, var, divisor
    return None


def _split(definitions: Definitions, buffer: Buffer, var: Var, divisor: int) -> Definitions:
    """Return the same values, with one iterator of a sum as two. If it is an axis, a new buffer has both."""
    block, term = definitions[buffer]
    assert block.store is not None
    high, low = (Var(f"{var.name}_{part}", dtype_of(var)) for part in ("high", "low"))
    parts = {high: Analyzer().simplify(block.extents[var] // divisor), low: tirx.const(divisor, dtype_of(var))}
    extents = {x: size for old, whole in block.extents.items() for x, size in _replaced(old, whole, var, parts)}
    term = substitute(term, {var: high * divisor + low})
    if not uses(block.store.indices, var):
        reduced = tuple(x for x in extents if x in {*block.reduced, *parts})
        return definitions | {buffer: _defined(replace(block, extents=extents, reduced=reduced), term)}
    pairs = zip(block.store.indices, buffer.shape, strict=True)
    indices, shape = zip(*(pair for index, size in pairs for pair in _replaced(index, size, var, parts)), strict=True)
    new, axis = tirx.decl_buffer(shape, dtype_of(buffer), buffer.name), [x.same_as(high) for x in indices].index(True)

    def moved(load: Load) -> Load:
        if not buffer_of(load).same_as(buffer):
            return load
        old = list(load.indices)
        return tirx.BufferLoad(new, [*old[:axis], old[axis] // divisor, old[axis] % divisor, *old[axis + 1 :]])

    result = {}
    for other, (own, value) in definitions.items():
        if other.same_as(buffer):
            result[new] = _defined(replace(block, extents=extents, store=tirx.BufferStore(new, term, indices)), term)
            spatial = {x: size for x, size in block.extents.items() if x not in set(block.reduced)}
            own, value = replace(block, extents=spatial, reduced=()), tirx.BufferLoad(buffer, block.store.indices)
        result[other] = _defined(own, rewrite(value, Load, moved)) if uses(value, buffer) else (own, value)
    return result


def _replaced(index: Expr, size: Expr, var: Var, parts: dict[Var, Expr]) -> list[tuple[Expr, Expr]]:
    return list(parts.items()) if index.same_as(var) else [(index, size)]
