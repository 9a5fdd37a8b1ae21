"""Normalising a function to C[S, I, J] += A[S, I, K] * B[S, J, K], with its producers and its epilogue."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm import tirx

from carver._tir import (
    Buffer,
    Expr,
    Var,
    bits_of,
    buffers_of,
    constant,
    dtype_of,
    is_buffer,
    is_integer,
    parameters_of,
    uses,
)
from carver.analysis.blocks import Block, Equations, read_blocks
from carver.analysis.experts import Experts, find_experts
from carver.analysis.layout import Axis, Side, as_matrix
from carver.analysis.limits import check_emitted, may_hold_a_sum
from carver.analysis.operands import Source, read_operands
from carver.analysis.outputs import Output, cropped, output_of
from carver.analysis.product import iterator_kinds, split_product, term_of
from carver.analysis.selects import as_search_trees
from carver.analysis.simplifying import simplified
from carver.analysis.spans import with_hidden_wraps
from carver.analysis.tables import without_widening
from carver.errors import Unsupported
from carver.formats import _type_name
from carver.problem import _LARGEST_EXTENT, Problem


@dataclass(frozen=True, kw_only=True, eq=False)
class Match:
    func: tirx.PrimFunc
    problem: Problem
    batch: Axis  # or the experts, if there are any
    m: Axis
    n: Axis
    k: Axis
    a: Source
    b: Source
    total: Var  # the finished sum
    outputs: tuple[Output, ...]
    experts: Experts | None = None

    @property
    def tokens(self) -> Axis:
        """The axis whose extent picks a kernel: m, or n if only that is symbolic."""
        return self.n if self.m.size is not None and self.n.size is None else self.m

    def with_constants(self, constants: Iterable[str], *, tf32: bool = False) -> "Match":
        return replace(self, problem=replace(self.problem._with_constants(constants), tf32=tf32))

    def transposed(self) -> "Match":
        return replace(self, problem=self.problem._transposed(), m=self.n, n=self.m, a=self.b, b=self.a)

    def reads(self, source: Source) -> tuple[Buffer, ...]:
        """Return the parameters that an operand is made from."""
        return _parameters(self.func, [source.value, source.scale])


def match(func: tirx.PrimFunc, *, plainly: bool = False) -> Match | None:
    """Return the matmul in `func`, or None if it has none. Raise `Unsupported` if the rest cannot fuse with it.

    `plainly` finds no code that is spread over words, and no scale that divides or lies among its codes.
    """
    if not may_hold_a_sum(func):
        return None
    # One token is still a row that offsets can route, though other axes of extent 1 are best forgotten.
    if any(is_buffer(p) and len(p.shape) == 1 and is_integer(p) and bits_of(p) >= 32 for p in parameters_of(func)):
        with suppress(Unsupported):
            if (found := _match(func, read_blocks(func, keep_units=True), plainly, grouped=True)) is not None:
                return found
    return _match(func, read_blocks(func), plainly)


class _Product(NamedTuple):
    main: Block  # without the expert's iterator, if it is grouped
    left: Expr
    right: Expr
    experts: Experts | None


def _match(func: tirx.PrimFunc, blocks: list[Block | None], plainly: bool, *, grouped: bool = False) -> Match | None:
    if not any(block and term_of(block) is not None for block in blocks):
        return None
    every_store = [block.store for block in blocks if block and block.store]
    read = {buffer for store in every_store for buffer in buffers_of(store.value) - {store.buffer}}
    equations, values, found = Equations(), {}, None
    for block in filter(None, blocks):
        if block.store is None:
            continue
        if block.is_elementwise or (block.writes_corner and block.store.buffer not in read):
            values[block] = equations.define(block)
        elif found is not None:
            continue
        elif (term := term_of(block)) is not None and (found := _product(block, equations.inline(term))):
            values[original := block] = block.store.value
        elif (unrolled := block.unrolled()) is not None:
            values[block] = equations.define(unrolled)
    if found is None or (grouped and found.experts is None):
        return None
    _check_fusable(func, blocks, found.main, values, {store.buffer for store in every_store}, read)

    parameters = set(parameters_of(func))
    stores = {block: value for block, value in values.items() if block.store and block.store.buffer in parameters}
    if not stores:
        raise Unsupported("the matmul's result reaches no parameter of the function; make it an output")
    for buffer in (block.store.buffer for block in stores if block.store):
        if bits_of(buffer) < 8 and dtype_of(buffer) != "bool":  # TVM's store would overwrite the neighbours.
            raise Unsupported(f"the output {buffer.name} is {dtype_of(buffer)}; store each code in a byte or wider")
    return _normalised(func, found, original, stores, plainly)


def _normalised(
    func: tirx.PrimFunc, found: _Product, original: Block, stores: dict[Block, Expr], plainly: bool
) -> Match:
    """`original` is the sum as it was written, and `stores` has the value of each block that writes a parameter."""
    main, left, right, experts = found
    main = main if original in stores or experts else cropped(main, stores)
    left, right = (with_hidden_wraps(as_search_trees(simplified(side, main.extents))) for side in (left, right))
    check_emitted("the product", [left, right])
    check_emitted("the epilogue", [value for block, value in stores.items() if block is not original])
    batch, m, n, k = _axes(main, left, right, experts)
    for name, axis in (("the batch", batch), ("m", m), ("n", n), ("k", k)):
        if not 0 <= (axis.size or 0) <= _LARGEST_EXTENT:
            raise Unsupported(f"{name} is {axis.size} and an extent is from 0 to {_LARGEST_EXTENT}; split the product")
    assert main.store is not None
    sum_dtype = dtype_of(main.store.buffer)
    (a, b), outer = read_operands((left, right), (Side(batch, m, k), Side(batch, n, k)), sum_dtype, plainly=plainly)

    total = Var("total", sum_dtype if is_integer(main.store.buffer) or bits_of(main.store.buffer) == 64 else "float32")
    finished = (total if outer is None else total * outer).astype(sum_dtype)
    if experts and experts.summed is not None:
        finished = tirx.Select(experts.summed, finished, tirx.const(0, sum_dtype))
    parts = batch.parts() | m.parts() | n.parts() | k.parts()
    stores = {block: with_hidden_wraps(value) for block, value in stores.items()}
    outputs = tuple(output_of(main, block, value, finished).substituted(parts) for block, value in stores.items())
    reads = _parameters(func, [left, right, experts and experts.edge, *(output.value for output in outputs)])
    a_names, b_names = (tuple(x.name for x in _parameters(func, [source.value, source.scale])) for source in (a, b))
    problem = Problem(
        batch=1 if experts else batch.size,
        m=m.size,
        n=n.size,
        k=k.size,
        a=a.operand(a_names),
        b=b.operand(b_names),
        out_dtype=dtype_of(total if bits_of(total) == 64 else outputs[-1].buffer),
        buffers=tuple(buffer.name for buffer in reads),
        experts=experts.count if experts else 0,
    )
    axes = {"batch": batch, "m": m, "n": n, "k": k}
    return Match(func=func, problem=problem, **axes, a=a, b=b, total=total, outputs=outputs, experts=experts)


def _product(block: Block, term: Expr) -> _Product | None:
    """Return the block and its two operands if it is a matmul, which may be grouped."""
    term = simplified(term, block.extents)
    if grouped := find_experts(block, term):
        main, inner, experts = grouped
        for left, right in (sides, sides[::-1]) if (sides := split_product(main, inner)) else ():
            kinds = iterator_kinds(main, left, right)
            if not uses(left, experts.var) and not kinds["batch"] and set(kinds["m"]) == {experts.row}:
                return _Product(main, left, right, experts)
    sides = split_product(block, term)
    return sides and _Product(block, *sides, None)


def _check_fusable(
    func: tirx.PrimFunc,
    blocks: list[Block | None],
    main: Block,
    understood: Iterable[Block],
    written: set[Buffer],
    read: set[Buffer],
) -> None:
    remedy = "carver fuses one matmul with elementwise blocks, so move the rest to a function of its own"
    assert main.store is not None
    whole = main.fills_buffer or (main.fits_buffer and main.store.buffer not in read)
    if not main.covers_domain or not whole or main.condition is not None:
        raise Unsupported(
            f"block {main.name!r} is already tiled or writes only part of its buffer; pass it unscheduled"
        )
    touched: set[Buffer] = set()
    for block in blocks:
        if block is None:
            raise Unsupported(f"the function has a statement that is neither a loop nor a block; {remedy}")
        if block.store is None or block not in understood:
            raise Unsupported(f"block {block.name!r} is not elementwise; {remedy}")
        if block.store.buffer in touched:
            raise Unsupported(f"block {block.name!r} overwrites {block.store.buffer.name!r}; give it its own buffer")
        touched |= {block.store.buffer, *buffers_of(block.store.value)}
    for buffer in read - written - set(parameters_of(func)):
        raise Unsupported(f"{buffer.name!r} is read but is neither a parameter nor computed; make it a parameter")
    for buffer in (buffer for buffer in touched if _type_name(dtype_of(buffer)) is None):
        raise Unsupported(f"{buffer.name!r} has the type {dtype_of(buffer)}; give it scalar elements of a usual type")
    for buffer in filter(is_buffer, parameters_of(func)):
        if constant(buffer.elem_offset) != 0:
            raise Unsupported(
                f"{buffer.name!r} is declared with an offset; declare none, and pass a view that starts there"
            )


def _axes(main: Block, left: Expr, right: Expr, experts: Experts | None) -> list[Axis]:
    kinds, extents = iterator_kinds(main, left, right), dict(main.extents)
    # With the user's index type, the simplifier sees no casts between their arithmetic and ours.
    dtype = "int64" if any(dtype_of(var) == "int64" for var in extents) else "int32"

    def axes(kinds: dict[str, list[Var]]) -> list[Axis]:
        return [Axis({var: extents[var] for var in group}, Var(name, dtype)) for name, group in kinds.items()]

    def is_matrix(kinds: dict[str, list[Var]]) -> bool:
        (batch, _, n, k), value = axes(kinds), without_widening(right)
        return bool(as_matrix(value, batch, n, k) or as_matrix(value, batch, k, n))

    if experts:
        extents[experts.var] = tirx.const(experts.count, dtype_of(experts.var))
        return axes(kinds | {"batch": [experts.var]})
    # Against a broadcast A, the leading axes of a B that is stored [k, n] cannot join n. They are a batch.
    batched = kinds | {"batch": kinds["batch"] + kinds["n"][:-1], "n": kinds["n"][-1:]}
    return axes(batched if kinds["n"][1:] and not is_matrix(kinds) and is_matrix(batched) else kinds)


def _parameters(func: tirx.PrimFunc, values: list[Expr | None]) -> tuple[Buffer, ...]:
    read = buffers_of([value for value in values if value is not None])
    return tuple(parameter for parameter in parameters_of(func) if parameter in read)
