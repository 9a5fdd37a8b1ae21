"""Reading a PrimFunc as a product, or as a nest of loops."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

from tvm import tirx

from carver._dropin.nests import Access, Nest
from carver._dropin.products import Product
from carver._tir import Analyzer, Expr, Load, Var, bits_of, buffer_of, dtype_of, find, is_buffer, substitute, uses
from carver.analysis.blocks import Equations, read_blocks
from carver.analysis.layout import Axis
from carver.analysis.product import term_of
from carver.errors import Unsupported, _integer
from carver.matmul_analysis._loads import data_load, loads_in
from carver.matmul_analysis._tags import match_product
from carver.policy.search import TYPICAL_EXTENT


def _size(extent: Expr, opt_shapes: Mapping[str, Any]) -> int:
    """Return an extent with each variable at the size that the user expects, or else at a typical one."""
    variables = [var for var in find(extent, Var) if not is_buffer(var)]
    sizes = {x: _integer(f"opt_shapes[{x.name!r}]", opt_shapes.get(x.name, TYPICAL_EXTENT), 1) for x in variables}
    size = Analyzer().simplify(substitute(extent, sizes))
    return max(1, int(size)) if isinstance(size, tirx.IntImm) else TYPICAL_EXTENT


def product_of(func: tirx.PrimFunc, opt_shapes: Mapping[str, Any]) -> Product | None:
    try:
        found = match_product(func)
    except Unsupported:
        return None
    if found is None:
        return None

    def has_k_last(value: Expr, rows: Axis) -> bool:
        load = data_load(value, [axis.index for axis in (rows, found.k) if uses(value, axis.index)])
        indices = [
            index for index in (load.indices if load is not None else ()) if uses(index, rows.index, found.k.index)
        ]
        return not indices or uses(indices[-1], found.k.index)

    batch, m, n, k = (_size(axis.extent, opt_shapes) for axis in (found.batch, found.m, found.n, found.k))
    sums = next(block.store for block in read_blocks(found.func) if block and term_of(block) is not None)
    assert sums is not None
    return Product(
        problem=replace(found.problem, batch=1 if found.experts else batch, m=m, n=n, k=k),
        sum_dtype=dtype_of(sums.buffer),
        trans_a=not has_k_last(found.a.value, found.m),
        trans_b=has_k_last(found.b.value, found.n),
        channels=_size(list(found.k.extents.values())[-1], opt_shapes) if len(found.k.extents) > 1 else 0,
    )


def nest_of(func: tirx.PrimFunc, opt_shapes: Mapping[str, Any]) -> Nest:
    """Return the loops of the last reduction, or else of the last block, over the buffers that its producers read."""
    blocks = [block for block in read_blocks(func, keep_units=True) if block and block.store is not None]
    if not blocks:
        raise Unsupported("the function has no block that stores one value; pass it unscheduled, as TE makes it")
    main, equations = ([block for block in blocks if block.reduced] or blocks)[-1], Equations()
    for block in blocks[: blocks.index(main)]:
        if block.is_elementwise:
            equations.define(block)
    assert main.store is not None
    spatial = [var for var in main.extents if var not in set(main.reduced)]
    iterators = [*spatial, *main.reduced]
    extents = tuple(_size(main.extents[var], opt_shapes) for var in iterators)

    def access(load: Load) -> Access:
        buffer = buffer_of(load)
        dimensions = tuple(tuple(i for i, var in enumerate(iterators) if uses(index, var)) for index in load.indices)
        plain = Access(buffer.name, max(bits_of(buffer), 8 * (dtype_of(buffer) == "bool")), dimensions)
        share = prod(_size(size, opt_shapes) for size in buffer.shape) / prod(plain.shape(extents))
        return plain._replace(bits=plain.bits * min(1, share))

    loads = [x for x in loads_in(equations.inline(main.store.value)) if not buffer_of(x).same_as(main.store.buffer)]
    return Nest(
        spatial=extents[: len(spatial)],
        reduced=extents[len(spatial) :],
        reads=tuple(dict.fromkeys(map(access, loads))),
        write=access(tirx.BufferLoad(main.store.buffer, main.store.indices)),
    )
