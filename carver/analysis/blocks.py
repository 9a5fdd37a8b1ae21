"""A PrimFunc as equations: each buffer's element as an expression of the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tvm import tirx

from carver._tir import (
    SHIFTS_AND_MASKS,
    Analyzer,
    Buffer,
    Expr,
    Load,
    SBlockRealize,
    Var,
    bare,
    buffer_of,
    buffers_of,
    constant,
    dtype_of,
    find,
    is_integer,
    is_scalar,
    operator,
    rewrite,
    same,
    substitute,
    uses,
    with_indices,
)
from carver.analysis.limits import MOST_OPERATIONS, Size, check_inlined, sizes_of
from carver.analysis.signs import with_hidden_signs

_MOST_UNROLLED = 512


@dataclass(frozen=True, kw_only=True, eq=False)
class Block:
    """An innermost block."""

    name: str
    extents: dict[Var, Expr]
    reduced: tuple[Var, ...]
    store: tirx.BufferStore | None  # None if the body is anything but one store
    init: tirx.Stmt | None
    covers_domain: bool  # whether its loops visit each value of its iterators once
    condition: Expr | None = None  # on data: it runs only where this holds

    @property
    def is_elementwise(self) -> bool:
        """Whether it defines each element of its buffer once, by a formula of that element's indices."""
        return self.writes_corner and self.fills_buffer

    @property
    def writes_corner(self) -> bool:
        """Whether it would be elementwise if its buffer were no larger than its iterators."""
        if self.store is None or self.init is not None or self.reduced or self.condition is not None:
            return False
        return self.covers_domain and self.fits_buffer and not uses(self.store.value, self.store.buffer)

    @property
    def fills_buffer(self) -> bool:
        """Whether the store's indices are the spatial iterators, in any order, over the buffer's whole shape."""
        return self._spans(whole=True)

    @property
    def fits_buffer(self) -> bool:
        return self._spans(whole=False)

    def unrolled(self) -> "Block | None":
        """Return a short reduction of integers, such as a search of offsets, as an elementwise block."""
        store, init = self.store, self.init
        if store is None or not isinstance(init, tirx.BufferStore) or not is_integer(store.buffer):
            return None
        combine, total = type(store.value), tirx.BufferLoad(store.buffer, store.indices)
        if combine not in (tirx.Add, tirx.Max, tirx.Min) or len(self.reduced) != 1 or not same(store.value.a, total):
            return None
        (var,), extents = self.reduced, dict(self.extents)
        if (count := constant(extents.pop(var))) is None or count > _MOST_UNROLLED:
            return None
        if count * sizes_of(store.value)[store.value].nodes > 2 * MOST_OPERATIONS:
            return None
        terms = [init.value, *(substitute(store.value.b, {var: i}) for i in range(count))]
        while terms[1:]:  # as a tree, which recursion can walk
            terms = [*map(combine, terms[::2], terms[1::2]), *terms[len(terms) // 2 * 2 :]]
        value = tirx.BufferStore(store.buffer, terms[0], store.indices)
        block = replace(self, extents=extents, reduced=(), init=None, store=value)
        return block if block.is_elementwise and same(tirx.BufferLoad(init.buffer, init.indices), total) else None

    def _spans(self, *, whole: bool) -> bool:
        assert self.store is not None
        left = {var: extent for var, extent in self.extents.items() if var not in set(self.reduced)}
        analyzer = Analyzer()
        for index, size in zip(self.store.indices, self.store.buffer.shape, strict=True):
            extent = 1 if constant(index) == 0 else left.pop(index, None)
            if extent is None or (whole and not analyzer.can_prove(size == extent)):
                return False
        return not left

    def at(self, indices: Sequence[Expr]) -> dict[Var, Expr]:
        """Return the values of the iterators at which the block writes `indices`."""
        assert self.store is not None
        return {var: index for var, index in zip(self.store.indices, indices, strict=True) if isinstance(var, Var)}


def read_blocks(func: tirx.PrimFunc, *, keep_units: bool = False) -> list[Block | None]:
    """Return the innermost blocks in order, with None for each statement that is neither a loop nor a block.

    Iterators of extent 1 are replaced by 0, unless they are to be kept.
    """
    body = func.body.block.body if _is_root(func.body) else func.body
    return list(_walk(body, (), keep_units))


def _is_root(statement: tirx.Stmt) -> bool:
    return isinstance(statement, SBlockRealize) and statement.block.name_hint == "root"


def _walk(statement: tirx.Stmt, loops: tuple[tirx.For, ...], keep_units: bool) -> Iterator[Block | None]:
    if isinstance(statement, tirx.SeqStmt):
        values: dict[Var, Expr] = {}
        written = [store.buffer for store in find(statement, tirx.BufferStore)]
        for child in (substitute(child, values) if values else child for child in statement.seq):
            if isinstance(child, tirx.Bind) and is_scalar(child.var) and not uses(child.value, *written):
                values[child.var] = child.value
            elif not isinstance(child, tirx.AllocBuffer):
                yield from _walk(child, loops, keep_units)
    elif isinstance(statement, tirx.For):
        yield from _walk(statement.body, (*loops, statement), keep_units)
    elif isinstance(statement, SBlockRealize) and _only_nests(statement):
        block = statement.block
        yield from _walk(substitute(block.body, _bindings(statement)), loops, keep_units)
    elif isinstance(statement, SBlockRealize):
        on_data = find([statement.predicate, *(x for loop in loops for x in (loop.min, loop.extent))], Load)
        yield (_read_ragged_block if on_data else _read_block)(statement, loops, keep_units)
    else:
        yield None


def _only_nests(realize: SBlockRealize) -> bool:
    block = realize.block
    plain = block.init is None and not block.match_buffers and not block.alloc_buffers
    return plain and constant(realize.predicate) == 1 and bool(find(block.body, SBlockRealize))


def _bindings(realize: SBlockRealize) -> dict[Var, Expr]:
    return dict(zip((iterator.var for iterator in realize.block.iter_vars), realize.iter_values, strict=True))


def _read_ragged_block(realize: SBlockRealize, loops: tuple[tirx.For, ...], keep_units: bool) -> Block:
    """Read a block whose predicate or loop bounds depend on data, with a condition on whole loops for those bounds."""
    block, bindings = _read_block(realize, loops, keep_units), _bindings(realize)
    if block.store is None or block.init is None:
        return replace(block, covers_domain=False)
    parts, covers = substitute([block.store, block.init, realize.predicate], bindings), True
    extents: dict[Var, Expr] = {}
    rows: list[Var] = []
    for loop in loops:
        var, store = loop.loop_var, parts[0]
        if not find([loop.min, loop.extent], Load):
            covers &= constant(loop.min) == 0
            extents |= {var: loop.extent} if keep_units or constant(loop.extent) != 1 else {}
            parts = parts if var in extents else substitute(parts, {var: 0})
            continue
        axis = next((i for i, index in enumerate(store.indices) if uses(index, var)), 0)
        row, offset = Var("row", "int64"), _exactly(store.indices[axis] - var)
        covers &= not uses(offset, var)
        rows.append(row)
        extents[row] = store.buffer.shape[axis]
        store, init, condition = substitute(parts, {var: row - offset})
        first, end = (_exactly(loop.min + offset + steps) for steps in (0, loop.extent))
        parts = [store, init, tirx.all(condition, first <= row, row < end)]

    def simplified(node: Load | tirx.BufferStore) -> Load | tirx.BufferStore:
        indices = [
            index if uses(index, *words) or not uses(index, *rows) else _exactly(index) for index in node.indices
        ]
        return with_indices(node, (bare(index) if bare(index) in extents else index for index in indices))

    words = buffers_of(block.store) - buffers_of(parts[2])
    store, init, condition = rewrite(parts, (Load, tirx.BufferStore), simplified)
    reduced = tuple(var for var in extents if uses([bindings[iterator] for iterator in block.reduced], var))
    return replace(
        block, extents=extents, reduced=reduced, store=store, init=init, covers_domain=covers, condition=condition
    )


def _exactly(index: Expr) -> Expr:
    """Simplify a sum of indices in 64 bits. Casts between its parts would keep them from cancelling."""

    def widened(part: Expr) -> Expr:
        part = bare(part)
        if isinstance(part, tirx.Add | tirx.Sub):
            return type(part)(widened(part.a), widened(part.b))
        return part.astype("int64")

    return Analyzer().simplify(widened(index))


def _read_block(realize: SBlockRealize, loops: tuple[tirx.For, ...], keep_units: bool) -> Block:
    block = realize.block
    units = {iterator.var: 0 for iterator in block.iter_vars if constant(iterator.dom.extent) == 1 and not keep_units}
    iterators = [iterator for iterator in block.iter_vars if iterator.var not in units]
    store = None if block.match_buffers else _single_store(block.body)
    return Block(
        name=block.name_hint,
        extents={iterator.var: iterator.dom.extent for iterator in iterators},
        reduced=tuple(iterator.var for iterator in iterators if iterator.iter_type == tirx.IterVar.CommReduce),
        store=None if store is None else substitute(store, units),
        init=None if block.init is None else substitute(block.init, units),
        covers_domain=_covers_domain(realize, loops),
    )


def _single_store(body: tirx.Stmt) -> tirx.BufferStore | None:
    """Return the body's store with the named values before it inlined, or None if it does anything else."""
    *names, last = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    if isinstance(last, tirx.IfThenElse) and last.else_case is None:
        last = _masked(last.condition, _single_store(last.then_case))
    if not isinstance(last, tirx.BufferStore) or not all(isinstance(name, tirx.Bind) for name in names):
        return None
    for name in reversed(names):
        last = substitute(last, {name.var: name.value})
    last = rewrite(last, tirx.Let, lambda let: substitute(let.body, {let.var: let.value}))
    return rewrite(last, SHIFTS_AND_MASKS, _as_arithmetic)


def _masked(condition: Expr, store: tirx.BufferStore | None) -> tirx.BufferStore | None:
    """Return `if condition: C += term` as a store that adds zero elsewhere."""
    if store is None or not isinstance(store.value, tirx.Add):
        return None
    if not same(store.value.a, tirx.BufferLoad(store.buffer, store.indices)):
        return None
    term = tirx.if_then_else(condition, store.value.b, tirx.const(0, dtype_of(store.value)))
    return tirx.BufferStore(store.buffer, store.value.a + term, store.indices)


def _as_arithmetic(node: Expr) -> Expr:
    """Write `k >> 3` and `k & 7` on indices as the division and the remainder that the simplifier understands."""
    function, operands = operator(node) or (None, ())
    if function not in (np.right_shift, np.bitwise_and):
        return node
    index, value = operands[0], constant(operands[1])
    if value is None or not 0 <= value < 2**30 or find(index, Load) or not dtype_of(node).startswith("int"):
        return node
    if function is np.right_shift:
        return index // (1 << value) if value < 30 else node
    return index % (value + 1) if (value + 1).bit_count() == 1 else node


def _covers_domain(realize: SBlockRealize, loops: tuple[tirx.For, ...]) -> bool:
    analyzer = Analyzer()
    if constant(realize.predicate) != 1 or any(constant(iterator.dom.min) != 0 for iterator in realize.block.iter_vars):
        return False
    left = {loop.loop_var: loop for loop in loops}
    for iterator, value in zip(realize.block.iter_vars, realize.iter_values, strict=True):
        loop = left.pop(value, None)
        if loop is None:
            if constant(value) != 0 or constant(iterator.dom.extent) != 1:
                return False
        elif constant(loop.min) != 0 or not analyzer.can_prove(loop.extent == iterator.dom.extent):
            return False
    return all(constant(loop.extent) == 1 for loop in left.values())


class Equations:
    """The values of the elementwise blocks seen so far, with their producers inlined."""

    def __init__(self) -> None:
        self._definitions: dict[Buffer, tuple[Block, Expr]] = {}
        self._nodes: dict[Buffer, int] = {}

    def define(self, block: Block) -> Expr:
        assert block.store is not None
        value, self._nodes[block.store.buffer] = self._inlined(f"block {block.name!r}", block.store.value)
        self._definitions[block.store.buffer] = block, value
        return value

    def inline(self, expr: Expr) -> Expr:
        return self._inlined("the sum's term", expr)[0]

    def _inlined(self, subject: str, expr: Expr) -> tuple[Expr, int]:
        """A chain in which each block reads its input twice doubles the expression each time."""

        def expand(load: Load) -> Expr:
            if buffer_of(load) not in self._definitions:
                return load
            block, value = self._definitions[buffer_of(load)]
            return substitute(value, block.at(load.indices)).astype(dtype_of(load))

        check_inlined(subject, Size(sum(self._nodes.get(buffer_of(load), 0) for load in find(expr, Load))))
        size = sizes_of(value := rewrite(expr, Load, expand))[value]
        check_inlined(subject, size)
        return with_hidden_signs(value), size.nodes
