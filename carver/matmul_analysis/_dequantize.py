"""Finding the block that turns codes into numbers, by what it computes."""

from collections.abc import Iterable

from tvm import tirx
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import SBlockRV

from carver._tir import Buffer, Expr, Load, SBlock, Var, bits_of, buffer_of, buffers_of, find, same
from carver.analysis.blocks import Block, Equations
from carver.analysis.product import split_product, term_of
from carver.analysis.tables import without_widening
from carver.matmul_analysis._loads import CODE_BITS, code_bits, iterators_in, loads_in, own_loads
from carver.matmul_analysis._reading import function_of, read_block, statements_of, without_casts


def get_dequantize_block(sch: Schedule, blocks: Iterable[SBlockRV]) -> SBlockRV | None:
    """Return the one of `blocks` that dequantizes, or None if there is none or there are several unrelated ones.

    Of a chain of blocks it is the last that computes, and of a matmul's two operands it is B's. Where no producer
    dequantizes, it is the matmul that decodes inside its sum, or else the block that scales a sum of codes.
    """
    handles, flow = statements_of(sch, blocks), _Flow(function_of(sch))
    asked = {flow.blocks[statement]: handle for statement, handle in handles.items() if statement in flow.blocks}
    for kind in (flow.producers, flow.decoding_sums, flow.epilogues):
        if len(found := flow.last([block for block in kind if block in asked])) == 1:
            return asked[found[0]]
    return None


class _Flow:
    """A function's blocks, sorted by their part in dequantizing."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        self.blocks: dict[SBlock, Block] = {}
        self.producers: list[Block] = []
        self.decoding_sums: list[Block] = []
        self.epilogues: list[Block] = []
        self._equations = Equations()
        self._sources: dict[Buffer, set[Buffer]] = {}  # everything that a buffer is computed from
        self._decoded: set[Buffer] = set()
        self._unscaled: set[Buffer] = set()  # sums of codes, and what is computed from them
        self._operands: list[tuple[set[Buffer], set[Buffer]]] = []  # the sources of each matmul's A and B
        for statement in find(func.body, SBlock):
            self.blocks[statement] = self._add(read_block(statement))

    def _add(self, block: Block) -> Block:
        if block.store is None:
            return block
        buffer, value, term = block.store.buffer, block.store.value, term_of(block)
        self._sources[buffer] = self._sources_of(value)
        if term is not None and not buffers_of(term) & self._unscaled and (sides := _sides(block, term)):
            self._operands.append((self._sources_of(sides[0]), self._sources_of(sides[1])))
            inlined = [self._equations.inline(side) for side in sides]
            if any(
                _decodes(whole, iterators_in(whole, block.extents)) and not self._only_moves(side)
                for side, whole in zip(sides, inlined, strict=True)
            ):
                self.decoding_sums.append(block)
            if any(bits_of(without_widening(whole)) <= CODE_BITS for whole in inlined):
                self._unscaled.add(buffer)
        elif buffers_of(value) & self._unscaled:
            if self._scales(value, list(block.extents)):
                self.epilogues.append(block)
            else:
                self._unscaled.add(buffer)
        elif not block.reduced:
            whole = self._equations.define(block) if block.is_elementwise else self._equations.inline(value)
            if self._only_moves(value):
                self._decoded.add(buffer)
            elif _decodes(whole, list(block.extents)):
                self._decoded.add(buffer)
                self.producers.append(block)
        return block

    def _sources_of(self, value: Expr) -> set[Buffer]:
        read = buffers_of(value)
        return read.union(*(self._sources.get(buffer, ()) for buffer in read))

    def _only_moves(self, value: Expr) -> bool:
        """Whether it transposes, reshapes, gathers or converts what another block has decoded."""
        value = without_casts(value)
        # What decoded values index is a table, even if that table was itself decoded.
        is_element = isinstance(value, Load) and not buffers_of(value.indices) & self._decoded
        return is_element and buffer_of(value) in self._decoded

    def _scales(self, value: Expr, iterators: list[Var]) -> bool:
        """Whether it multiplies a sum of codes by a factor that elements share and that is given at run time."""
        for node in find(value, (tirx.Mul, tirx.Div)):
            for total, factor in ((node.a, node.b), (node.b, node.a)):
                apart = buffers_of(total) & self._unscaled and not buffers_of(factor) & self._unscaled
                if apart and find(factor, Var) and not own_loads(factor, iterators):
                    return True
        return False

    def last(self, blocks: list[Block]) -> list[Block]:
        """Drop the blocks that feed another of them, and those of A if the rest belong to B of the same matmul."""
        written = {block: block.store.buffer for block in blocks if block.store is not None}
        feeding = set().union(*(self._sources[buffer] - {buffer} for buffer in written.values()))
        ends = {block: buffer for block, buffer in written.items() if buffer not in feeding}
        for a, b in self._operands:
            if len(ends) > 1 and set(ends.values()) <= a | b:
                return [block for block, buffer in ends.items() if buffer in b]
        return list(ends)


def _sides(block: Block, term: Expr) -> tuple[Expr, Expr] | None:
    """Return the operands of a sum, even if their product stands under a condition, as in a mixture of experts."""
    products = [(node.a, node.b) for node in find(term, tirx.Mul) if buffers_of(node.a) and buffers_of(node.b)]
    return split_product(block, term) or (products[-1] if products else None)


def _decodes(value: Expr, iterators: list[Var]) -> bool:
    """Whether each element is a wider number made from a code of its own and from values that elements share."""
    own = own_loads(value, iterators)
    # A load that is only converted keeps its number, so it is no code.
    loads = [load for load in own or loads_in(value) if not same(load, without_casts(value))]
    widths = (code_bits(value, load, iterators) for load in loads)
    return len(own) <= 1 and any(bits is not None and bits < bits_of(value) for bits in widths)
