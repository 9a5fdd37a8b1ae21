"""The ready templates. They plan from their parameters, and build their function only if it is asked for."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

from carver._api import hint_count
from carver._dropin import extent, nests, products
from carver._dropin.base_template import BaseTemplate
from carver._dropin.devices import TileDevice, element_type, get_arch
from carver._dropin.nests import Access, Nest, along
from carver._dropin.policies import (
    Edge,
    OutputNode,
    ProductNode,
    get_roller_hints_from_func,
    get_roller_hints_from_output_nodes,
)
from carver._dropin.products import Product
from carver._environment import require_tir
from carver._examples import Example
from carver.errors import InvalidArgument, Unsupported, _integer
from carver.formats import _DENSE_TYPES, E4M3, SMALL_FLOATS, _type_bits
from carver.policy.search import TYPICAL_EXTENT
from carver.targets import Target

_MOST_AXES = 8
# Elements that are planned as the 8-bit type that holds their values.
_WIDENED = {f"{kind}{bits}": f"{kind}8" for kind in ("int", "uint") for bits in (1, 2, 4)} | {
    dtype: E4M3 for dtype in SMALL_FLOATS if _type_bits(dtype) < 8
}


def _equivalents() -> Any:
    require_tir()
    return import_module("carver._dropin.equivalents")


def _types(template: Any, row: Target | None = None) -> list[str]:
    return [element_type(name, getattr(template, name), row) for name in ("in_dtype", "accum_dtype", "out_dtype")]


def _product(types: list[str], m: int, n: int, k: int, *, batch: int = 1, **layout: Any) -> Product | None:
    if (dtype := _WIDENED.get(types[0], types[0])) not in _DENSE_TYPES or "float64" in types[:2]:
        return None
    problem = Example(m=m, n=n, k=k, a=dtype, b=dtype).problem()
    # A kernel that keeps narrow elements as they are needs 32 bytes of them for an instruction.
    plain = Product(problem=problem, sum_dtype=types[1], least_step=256 // _type_bits(types[0]), **layout)
    a, b = (
        side if k_last else replace(side, layout="mn_major", run_bytes=0)
        for side, k_last in ((problem.a, not plain.trans_a), (problem.b, plain.trans_b))
    )
    return replace(plain, problem=replace(problem, batch=batch, a=a, b=b, out_dtype=types[2]))


class _Ready(BaseTemplate):
    @abstractmethod
    def _build(self) -> Any: ...

    @abstractmethod
    def _nest(self) -> Nest: ...

    def _product(self, row: Target) -> Product | None:
        return None

    def initialize_function(self) -> None:
        self._nest()  # It checks the parameters.

    def equivalent_function(self) -> Any:
        return self._build() if self._func is None else self._func

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Any]:
        arch, top = self.arch if arch is None else get_arch(arch), hint_count("topk", topk)
        if self._func is not None:
            return get_roller_hints_from_func(self._func, arch, top, allow_gemv=True) or []
        product = self._product(arch._row())
        return (product and products.rank(product, arch, top)) or nests.rank(self._nest(), arch, top)


class _Multiplies(_Ready):
    """Reads the parameters of `MatmulTemplate`."""

    def _extents(self: Any) -> list[int]:
        """TIR expressions are planned at a typical size, as is an M of None."""
        sizes = {name: getattr(self, name) for name in "MNK"}
        unknown = [name for name, x in sizes.items() if hasattr(x, "same_as") and not hasattr(x, "value")]
        unknown += ["M"] * (self.M is None)
        return [TYPICAL_EXTENT if name in unknown else extent(name, size) for name, size in sizes.items()]

    def _product(self: Any, row: Target) -> Product | None:
        return _product(_types(self, row), *self._extents(), trans_a=bool(self.trans_A), trans_b=bool(self.trans_B))

    def _nest(self: Any) -> Nest:
        (m, n, k), (bits, _, out_bits) = self._extents(), map(_type_bits, _types(self))
        a, b = along(2, 0) if self.trans_A else along(0, 2), along(1, 2) if self.trans_B else along(2, 1)
        reads = Access("A", bits, a), Access("B", bits, b)
        return Nest(spatial=(m, n), reduced=(k,), reads=reads, write=Access("C", out_bits, along(0, 1)))

    def _build(self: Any) -> Any:
        extents = [int(x) if hasattr(x, "__index__") else x for x in (self.M, self.N, self.K)]
        return _equivalents().matmul(extents, (self.trans_A, self.trans_B), _types(self), self.with_bias)


@dataclass
class MatmulTemplate(_Multiplies):
    """C[M, N] = A[M, K] @ B[K, N], where `trans_A` and `trans_B` say that an operand is stored transposed."""

    M: Any = None
    N: Any = None
    K: Any = None
    trans_A: bool = False
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False


@dataclass
class GEMVTemplate(_Multiplies):
    """A matmul with one row, for a kernel of threads. `MatmulTemplate` with M=1 plans it for `T.gemm`."""

    M, trans_A = 1, False
    N: Any = None
    K: Any = None
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False

    def _product(self, row: Target) -> None:
        return None


@dataclass
class ConvTemplate(_Ready):
    """NHWC images and F filters of K x K x C, with stride S, dilation D and padding P, as an implicit matmul."""

    N: int
    C: int
    H: int
    W: int
    F: int
    K: int
    S: int
    D: int
    P: int
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False

    def _shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the images', the result's and the window's."""
        n, c, h, w, f, size, stride, dilation = (extent(name, getattr(self, name)) for name in "NCHWFKSD")
        padding, span = _integer("P", self.P, 0), dilation * (size - 1) + 1
        if span > min(h, w) + 2 * padding:
            raise InvalidArgument(f"the window spans {span} pixels, more than the {h} x {w} image padded by {padding}")
        rows, columns = ((side + 2 * padding - span) // stride + 1 for side in (h, w))
        return (n, h, w, c), (n, rows, columns, f), (size, stride, dilation, padding)

    def _product(self, row: Target) -> Product | None:
        (*_, channels), (*pixels, filters), (size, *_) = self._shapes()
        return _product(_types(self, row), prod(pixels), filters, size**2 * channels, trans_b=False, channels=channels)

    def _nest(self) -> Nest:
        (image, result, (size, *_)), (bits, _, out_bits) = self._shapes(), map(_type_bits, _types(self))
        reads = Access("A", bits, ((0,), (1, 4), (2, 5), (6,))), Access("B", bits, along(4, 5, 6, 3))
        write = Access("C", out_bits, along(0, 1, 2, 3))
        return Nest(spatial=result, reduced=(size, size, image[3]), reads=reads, write=write)

    def _build(self) -> Any:
        return _equivalents().convolution(*self._shapes(), _types(self), self.with_bias)


def _shape(shape: Any) -> tuple[int, ...]:
    if isinstance(shape, str) or not hasattr(shape, "__len__") or not len(shape):
        raise InvalidArgument(f"shape must be a list of extents, got {shape!r}")
    if len(shape) > _MOST_AXES:
        raise Unsupported(f"the shape has {len(shape)} axes and the limit is {_MOST_AXES}; merge adjacent ones")
    return tuple(extent("each extent of shape", size) for size in shape)


def _sum_over(shape: Sequence[int], reduced: Sequence[int], dtype: Any) -> Nest:
    kept, bits = [i for i in range(len(shape)) if i not in reduced], _type_bits(element_type("dtype", dtype))
    return Nest(
        spatial=tuple(shape[i] for i in kept),
        reduced=tuple(shape[i] for i in reduced),
        reads=(Access("A", bits, along(*map([*kept, *reduced].index, range(len(shape))))),),
        write=Access("C", bits, along(*range(len(kept)))),
    )


@dataclass
class ElementwiseTemplate(_Ready):
    """One input and one output of the same shape."""

    shape: Any = None
    dtype: Any = "float16"

    def _nest(self) -> Nest:
        return _sum_over(_shape(self.shape), (), self.dtype)

    def _build(self) -> Any:
        return _equivalents().elementwise(_shape(self.shape), element_type("dtype", self.dtype))


@dataclass
class GeneralReductionTemplate(_Ready):
    """A sum over the axes that have an R in `structure`. Those with an S are kept."""

    structure: Any = None
    shape: Any = None
    dtype: Any = "float16"

    def _reduced(self) -> list[int]:
        letters = [str(x).upper() for x in self.structure] if isinstance(self.structure, Sequence) else []
        if len(letters) != len(_shape(self.shape)) or not set(letters) <= {"S", "R"}:
            raise InvalidArgument(
                f"structure must have an S or an R for each axis of {self.shape}, got {self.structure!r}"
            )
        return [i for i, letter in enumerate(letters) if letter == "R"]

    def _nest(self) -> Nest:
        return _sum_over(_shape(self.shape), self._reduced(), self.dtype)

    def _build(self) -> Any:
        return _equivalents().reduction(_shape(self.shape), self._reduced(), element_type("dtype", self.dtype))


def _batched_matmul(extents: Sequence[int], types: Sequence[str]) -> Any:
    return _equivalents().matmul(extents, (False, True), types)


@dataclass
class FlashAttentionTemplate(BaseTemplate):
    """Each hint is a dict from the nodes MMA0 (the scores) and MMA1 (the output) to their hints."""

    batch_size: int = 1
    num_heads: int = 1
    head_dim: int = 1
    seq_length: int = 1
    seq_kv_length: int = 1
    is_causal: bool = False
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"

    def initialize_function(self) -> None:
        names = ("batch_size", "num_heads", "head_dim", "seq_length", "seq_kv_length")
        batch, heads, depth, queries, keys = (extent(name, getattr(self, name)) for name in names)
        types, nodes = _types(self), []
        for name, extents in (("MMA0", (queries, keys, depth)), ("MMA1", (queries, depth, keys))):
            if (product := _product(types, *extents, batch=batch * heads)) is None:
                raise Unsupported(f"T.gemm does not sum {types[0]} in {types[1]}; use a type of 16 bits and float32")
            build = partial(_batched_matmul, (batch * heads, *extents), types)
            nodes.append(ProductNode(name, product, build, {"is_causal": self.is_causal}))
        nodes[1].set_inputs(0, Edge(nodes[0], nodes[1], 0, 0))
        self._nodes = nodes
        self.set_output_nodes([OutputNode(nodes[1])])

    def equivalent_function(self) -> Any:
        """Return the functions of the two products."""
        return self._func or [node.prim_func for node in self._nodes]

    def get_hardware_aware_configs(self, arch: TileDevice | None = None, topk: int = 10) -> list[Any]:
        return get_roller_hints_from_output_nodes(self.output_nodes or (), arch or self.arch, topk)
