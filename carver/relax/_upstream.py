"""The elementwise calls and the small constants that lead to a value, as far back as they may be fused."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

import numpy as np
import tvm
from tvm import relax, tirx
from tvm_ffi import StructuralKey

from carver._tir import Expr, is_integer
from carver.analysis.blocks import read_blocks
from carver.relax._calls import Site, site_of

_LARGEST_INLINED = 32  # elements: a shift or a mask for each bit of a word
_LONGEST_CHAIN = 48  # calls. Unpacking AWQ with PyTorch's operators takes about a third of that.


class _Trace(NamedTuple):
    origin: Expr | None = None  # the matmul, or the call that joins several, that the value descends from
    length: int = 0  # of the longest chain of calls that may be fused and that ends with it


class Upstream:
    """A chain ends where the results of two matmuls meet. Else each layer would follow a residual to the first."""

    def __init__(self, is_matmul: Callable[[tirx.PrimFunc], bool]) -> None:
        self._is_matmul, self.is_elementwise = is_matmul, cache(_is_elementwise)
        self.pinned: set[Expr] = set()  # calls that are never fused
        self._traces: dict[Expr | None, _Trace] = {}

    def producer(self, builder: relax.BlockBuilder, value: Expr) -> Site | None:
        """Return the call that makes a value, if it may be fused with a reader."""
        pending = [call := definition(builder, value)[0]]
        while pending:
            last = pending.pop()
            if last in self._traces:
                continue
            site = site_of(builder.get(), last)
            if site is None or last in self.pinned or not self.is_elementwise(site.func):
                self._traces[last] = _Trace(last if site and self._is_matmul(site.func) else None)
                continue
            sources = [definition(builder, argument)[0] for argument in site.arguments]
            if unknown := [source for source in sources if source not in self._traces]:
                pending += [last, *unknown]
                continue
            traces = [self._traces[source] for source in sources]
            origins = {trace.origin for trace in traces if trace.origin is not None}
            length = 1 + max((trace.length for trace in traces), default=0)
            ends = len(origins) > 1 or length > _LONGEST_CHAIN
            self._traces[last] = _Trace(last) if ends else _Trace(next(iter(origins), None), length)
        return site_of(builder.get(), call) if self._traces[call].length else None

    def outline(
        self, builder: relax.BlockBuilder, site: Site, is_weight: Callable[[Expr], bool]
    ) -> tuple[Hashable, list[Expr]]:
        """Return all that fusing into a call depends on, which identical layers share, and the values that it names."""
        places: dict[Expr, int] = {}

        def of_call(site: Site) -> Hashable:
            return site.name, StructuralKey(site.call.ty), *map(of_value, site.arguments)

        def of_value(value: Expr) -> Hashable:
            if value in places:
                return places[value]
            places[value], (source, index) = len(places), definition(builder, value)
            if not isinstance(value.ty, relax.TensorType):
                return StructuralKey(value)
            if isinstance(source, tvm.ir.GenericConst):
                return StructuralKey(value.ty), inlined_numbers(source)
            producer = self.producer(builder, value)
            return StructuralKey(value.ty), is_weight(value), producer and (index, of_call(producer))

        return of_call(site), list(places)


def _is_elementwise(func: tirx.PrimFunc) -> bool:
    return all(block is not None and block.is_elementwise for block in read_blocks(func))


def definition(builder: relax.BlockBuilder, value: Expr | None) -> tuple[Expr | None, int]:
    """Return the call or the constant that a value comes from, and which of its results it is."""
    while isinstance(value, relax.Var):
        value = builder.lookup_binding(value)
    if value is not None and isinstance(value, relax.TupleGetItem):
        return definition(builder, value.tuple_value)[0], value.index
    return value, 0


def inlined_numbers(value: tvm.ir.GenericConst) -> bytes | None:
    """Return a scalar, a few integers or a row of zeros, which the analysis should see, or None for other data."""
    shape = list(map(int, value.value.shape))
    size = int(np.prod(shape))
    if size > 1 and size in shape and not value.value.numpy().any():  # the zero points of a symmetric format
        return bytes(value.value.numpy().itemsize)
    if not 0 < size <= (_LARGEST_INLINED if is_integer(value) else 1):
        return None
    numbers = value.value.numpy()
    if size not in (1, *shape) and not ((numbers >= 0) & (numbers < 64)).all():
        return None  # Neither a row of masks nor shifts: packed zero points, say, which are better left as data.
    return numbers.tobytes()  # As numbers, 0.0 would equal -0.0.
