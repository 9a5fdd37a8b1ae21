"""The iterators of a matmul block by kind, and the index maps that fuse each kind into one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import tvm
from tvm import tirx
from tvm.tirx import IndexMap

from carver._tir import Expr, SBlock, Var, buffer_of, buffers_of, cast, constant, dtype_of, uses
from carver.analysis.blocks import Block
from carver.analysis.layout import analyzer_over
from carver.analysis.product import iterator_kinds, split_product, term_of
from carver.analysis.tables import is_lossless, without_widening
from carver.errors import InvalidArgument
from carver.matmul_analysis._loads import data_load, iterators_in
from carver.matmul_analysis._reading import read_block


class IterKind(Enum):
    """An iterator's part in C[S, I, J] += A[S, I, K] * B[S, J, K]. T is a spatial iterator of extent 1."""

    kIter_S = 0
    kIter_I = 1
    kIter_J = 2
    kIter_K = 3
    kIter_T = 4


@dataclass
class IterTrait:
    kind: IterKind
    extent: Expr


_S, _I, _J, _K, _T = IterKind
_UNTRANSPOSED = ((_I, _K), (_K, _J), (_I, _J))  # the layout "n" of A, B and C


@dataclass(frozen=True, kw_only=True, eq=False)
class Product:
    """A matmul block. A is the operand that it reads first, so that callers can name it as ("read", 0)."""

    statement: SBlock
    block: Block
    operands: tuple[Expr, Expr]
    swapped: bool  # whether that makes A the analysis's B
    traits: dict[Var, IterTrait]

    @property
    def is_gemm(self) -> bool:
        return {_I, _J, _K} <= {trait.kind for trait in self.traits.values()}

    def traits_of(self, operand: int) -> list[IterTrait]:
        """Return the axes of the buffer that `Schedule.reindex` makes for A, B or C, which are 0, 1 and 2."""
        if operand == 2:
            regions = self.statement.writes
        else:
            regions = [r for r in self.statement.reads if buffer_of(r) in buffers_of(self.operands[operand])]
        # reindex keeps an iterator of extent 1 only in an index that has nothing else.
        simplify = analyzer_over({var: trait.extent for var, trait in self.traits.items()}).simplify
        units = [axis.min for region in regions for axis in region.region if constant(simplify(axis.min)) is not None]
        kinds = (_S, *_UNTRANSPOSED[operand])
        return [
            trait
            for var, trait in self.traits.items()
            if (trait.kind in kinds if var in self.block.extents else uses(units, var))
        ]

    def has_k_last(self, operand: int) -> bool:
        value = self.operands[operand]
        load = data_load(value, iterators_in(value, self.block.extents))
        assert load is not None
        indices = [index for index in load.indices if uses(index, *self.block.extents)]
        return bool(indices) and uses(indices[-1], *self.block.reduced)

    def order(self, operand: int, layout: str) -> list[IterKind]:
        rows, columns = _UNTRANSPOSED[operand]
        if layout == "a":
            layout = "n" if operand == 2 or self.has_k_last(operand) == (columns == _K) else "t"
        return [_S, rows, columns] if layout == "n" else [_S, columns, rows]

    def block_map(self) -> IndexMap:
        return make_iter_fusion_index_map(list(self.traits.values()), [_S, _I, _J, _K])


def read_product(statement: SBlock) -> Product | None:
    block = read_block(statement)
    term = term_of(block)
    if term is None or (sides := split_product(block, term)) is None:
        return None
    groups = iterator_kinds(block, *sides)
    first = [buffer_of(region) for region in statement.reads[:1]]
    swapped = not buffers_of(sides[0]).intersection(first) and bool(buffers_of(sides[1]).intersection(first))
    names = {"batch": _S, "m": _J if swapped else _I, "n": _I if swapped else _J, "k": _K}
    kinds = {var: names[name] for name, group in groups.items() for var in group}
    if not all(var in kinds and uses(term, var) for var in block.extents):
        return None
    traits = {}
    for iterator in statement.iter_vars:
        unit = _K if iterator.iter_type == tirx.IterVar.CommReduce else _T
        traits[iterator.var] = IterTrait(kinds.get(iterator.var, unit), iterator.dom.extent)
    operands = (sides[1], sides[0]) if swapped else sides
    return Product(statement=statement, block=block, operands=operands, swapped=swapped, traits=traits)


def read_layout(layout: Sequence[str] | None, default: str) -> Sequence[str]:
    if layout is None:
        return default
    if not isinstance(layout, Sequence) or len(layout) != 3 or any(x not in ("n", "t", "a") for x in layout):
        raise InvalidArgument(f"layout must be one of 'n', 't' and 'a' for each of A, B and C, got {layout!r}")
    return layout


def make_iter_fusion_index_map(traits: Sequence[IterTrait], kind_order: Sequence[IterKind]) -> IndexMap:
    """Return the map from one index per trait to one per kind. Earlier traits are outer, and an absent kind is 0."""
    for values, kind in ((traits, IterTrait), (kind_order, IterKind)):
        if not isinstance(values, Sequence) or not all(isinstance(value, kind) for value in values):
            raise InvalidArgument(f"expected a list of {kind.__name__}, got {values!r}")
    dtypes = ["int32" if isinstance(trait.extent, int) else dtype_of(trait.extent) for trait in traits]
    widest = "int64" if "int64" in dtypes else "int32"
    indices = [Var(f"i{i}", dtype) for i, dtype in enumerate(dtypes)]
    fused = dict.fromkeys(kind_order, cast(widest, 0))
    for index, trait in zip(indices, traits, strict=True):
        if trait.kind == _T:
            continue
        if trait.kind not in fused:
            raise InvalidArgument(f"a trait is a {trait.kind}, which kind_order lacks; add it")
        fused[trait.kind] = fused[trait.kind] * cast(widest, trait.extent) + cast(widest, index)
    return IndexMap(indices, [fused[kind] for kind in kind_order], None)


def detect_iter_traits(block: SBlock) -> tuple[list[IterTrait], ...] | None:
    """Return the traits of A's, B's, C's and the block's iterators, or None unless it sums products over I, J and K."""
    product = read_product(block)
    if product is None or not product.is_gemm:
        return None
    return *map(product.traits_of, range(3)), list(product.traits.values())


def get_index_map(block: SBlock, layout: Sequence[str] | None = None) -> tuple[IndexMap, ...] | None:
    """Return the maps that fuse the block's, A's, B's and C's iterators, or None as `detect_iter_traits` does.

    `layout` has a letter for each of A, B and C: "n" for [I, K], [K, J] and [I, J], "t" for their transposes, and "a"
    to keep K last where it is last. The default is ["n", "t", "n"].
    """
    letters, product = read_layout(layout, "ntn"), read_product(block)
    if product is None or not product.is_gemm:
        return None
    maps = (make_iter_fusion_index_map(product.traits_of(i), product.order(i, x)) for i, x in enumerate(letters))
    return product.block_map(), *maps


def get_in_out_dtypes(block: SBlock) -> tuple[str, str]:
    """Return the types of the first buffers read and written. A matmul's input type holds both of its operands."""
    product = read_product(block)
    if not block.reads or not block.writes:
        raise InvalidArgument(f"block {block.name_hint!r} must both read and write a buffer to have these types")
    dtype = dtype_of(buffer_of(block.reads[0]))
    if product is not None:
        own = [dtype_of(without_widening(operand)) for operand in product.operands]
        holders = (wide for wide in own if all(each == wide or is_lossless(each, wide) for each in own))
        dtype = next(holders, dtype_of(product.operands[0]))
    return tvm.DataType(dtype), tvm.DataType(dtype_of(buffer_of(block.writes[0])))
