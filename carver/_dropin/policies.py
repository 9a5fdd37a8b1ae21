"""Hints for a function, or for two that are joined in a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from carver._api import _prim_func, hint_count
from carver._dropin import attention, nests, products
from carver._dropin.devices import TileDevice, get_arch
from carver._dropin.hints import FusedHints, Hint
from carver._dropin.nests import Nest
from carver._dropin.products import Product
from carver._environment import require_tir
from carver.errors import InvalidArgument, Unsupported, _shown

_FORWARDED_TAGS = ("input_transform_kind", "weight_transform_kind")


@dataclass
class Edge:
    src_node: "PrimFuncNode"
    dst_node: "PrimFuncNode | OutputNode"
    src_id: int
    dst_id: int


class PrimFuncNode:
    """A function in a graph. Of its tags, planning reads `opt_shapes` and the transform kinds of `intrin_info`."""

    def __init__(self, prim_func: Any, tags: Mapping[str, Any] | None = None, name: str = "PrimFuncNode") -> None:
        self._func = _prim_func(retrieve_func_from_module(prim_func) if hasattr(prim_func, "functions") else prim_func)
        self._start(name, dict(self._func.attrs or {}) | _tags(tags))

    def _start(self, name: str, tags: dict[str, Any]) -> None:
        self.name, self._tags = name, tags
        self._in_edges: dict[int, Edge] = {}

    @property
    def prim_func(self) -> Any:
        return self._func

    def get_tag(self, k: str) -> Any:
        return self._tags.get(k)

    def set_inputs(self, i: int, edge: Edge) -> None:
        self._in_edges[i] = edge

    def _product(self) -> Product | None:
        from carver._dropin import functions

        return functions.product_of(self.prim_func, self.get_tag("opt_shapes") or {})

    def _nest(self) -> Nest:
        from carver._dropin import functions

        return functions.nest_of(self.prim_func, self.get_tag("opt_shapes") or {})

    def __repr__(self) -> str:
        return f"<Node, {self.name}>"


class ProductNode(PrimFuncNode):
    """A template's product, which is planned without its function and so without a TVM."""

    def __init__(self, name: str, product: Product, build: Callable[[], Any], tags: dict[str, Any]) -> None:
        self._start(name, tags)
        self._described, self._build = product, build

    @cached_property
    def prim_func(self) -> Any:
        return self._build()

    def _product(self) -> Product:
        return self._described


class OutputNode:
    def __init__(self, node: PrimFuncNode, id: int = 0) -> None:
        if not isinstance(node, PrimFuncNode):
            raise InvalidArgument(f"an OutputNode takes a PrimFuncNode, got {type(node).__name__}")
        self.inputs = [Edge(node, self, id, 0)]


class DefaultPolicy:
    """Tiles that threads share, for any function that is one nest of loops."""

    def __init__(self, arch: TileDevice, tags: Mapping[str, Any] | None = None) -> None:
        self.arch, self.tags = get_arch(arch), _tags(tags)
        self.ordered_nodes: list[PrimFuncNode] = []

    @classmethod
    def from_prim_func(
        cls, func: Any, arch: TileDevice, tags: Mapping[str, Any] | None = None, name: str = "PrimFuncNode"
    ) -> Self:
        return cls.from_output_nodes([OutputNode(PrimFuncNode(func, name=name))], arch, tags)

    @classmethod
    def from_output_nodes(
        cls, nodes: Sequence[OutputNode], arch: TileDevice, tags: Mapping[str, Any] | None = None
    ) -> Self:
        if not isinstance(nodes, Sequence) or not nodes or not all(isinstance(node, OutputNode) for node in nodes):
            raise InvalidArgument(f"expected a list of OutputNodes, got {nodes!r}")
        policy, last = cls(arch, tags), nodes[0].inputs[0].src_node
        policy.ordered_nodes = [*(edge.src_node for edge in last._in_edges.values()), last]
        if nodes[1:] or set(last._in_edges) - {0} or policy.ordered_nodes[0]._in_edges:
            raise Unsupported(_GRAPHS)
        for node in policy.ordered_nodes:
            node._tags |= policy.tags
        return policy

    def emit_config(self, topk: int) -> list[Any]:
        """Return up to `topk` hints, best first. For two nodes, each is a dict with the hint of either node."""
        top = hint_count("topk", topk)
        if not self.ordered_nodes:
            raise InvalidArgument("the policy has no function; make it with from_prim_func or from_output_nodes")
        if self.ordered_nodes[1:]:
            return self._fused(top)
        return _tagged(self._alone(self.ordered_nodes[0], top), self.ordered_nodes[0])

    def _alone(self, node: PrimFuncNode, top: int) -> list[Hint]:
        return nests.rank(node._nest(), self.arch, top)

    def _fused(self, top: int) -> list[FusedHints]:
        raise Unsupported("DefaultPolicy plans one function; give two joined matmuls to TensorCorePolicy")


class TensorCorePolicy(DefaultPolicy):
    """Tiles that warps share, for a product that `T.gemm` serves. Any other function gets `DefaultPolicy`'s."""

    def _alone(self, node: PrimFuncNode, top: int) -> list[Hint]:
        product = node._product()
        return (product and products.rank(product, self.arch, top)) or super()._alone(node, top)

    def _fused(self, top: int) -> list[FusedHints]:
        first, second = (node._product() for node in self.ordered_nodes)
        if not first or not second or (first.problem.m, first.problem.n) != (second.problem.m, second.problem.k):
            raise Unsupported(_GRAPHS)
        pairs = attention.rank(first, second, self.arch, top, causal=bool(self.ordered_nodes[0].get_tag("is_causal")))
        return [FusedHints(zip(self.ordered_nodes, pair, strict=True)) for pair in pairs]


_GRAPHS = "carver plans one function, or a matmul whose result is another's first operand; plan the others one by one"


def _tags(given: Any) -> dict[str, Any]:
    try:
        return dict(given or {})
    except (TypeError, ValueError):
        raise InvalidArgument(f"tags must be a dict, got {_shown(given)}") from None


def _tagged(hints: list[Hint], node: PrimFuncNode) -> list[Hint]:
    kinds = node._tags | dict(node.get_tag("intrin_info") or {})
    for hint in hints:
        hint.opt_shapes = node.get_tag("opt_shapes")
        for name in set(_FORWARDED_TAGS) & set(kinds):
            setattr(hint.intrin_info, name, int(kinds[name]))
    return hints


def get_roller_hints_from_func(
    func_or_module: Any, arch: TileDevice, topk: int = 10, tensorcore_only: bool = False, allow_gemv: bool = False
) -> list[Hint] | None:
    """Return the best hints, with `use_tc` if `T.gemm` serves the function. One row or column needs `allow_gemv`.

    With `tensorcore_only`, return None in place of hints without `use_tc`.
    """
    node, arch, top = PrimFuncNode(func_or_module), get_arch(arch), hint_count("topk", topk)
    product = node._product()
    is_vector = product and 1 in (product.problem.m, product.problem.n)
    if product and (allow_gemv or not is_vector) and (hints := products.rank(product, arch, top)):
        return _tagged(hints, node)
    return None if tensorcore_only else _tagged(nests.rank(node._nest(), arch, top), node)


def get_roller_hints_from_output_nodes(
    output_nodes: Sequence[OutputNode], arch: TileDevice, topk: int = 10, extra_tags: Any = None
) -> list[Any]:
    """Return `TensorCorePolicy`'s hints for a graph. As in tilelang, `extra_tags` has no effect."""
    return TensorCorePolicy.from_output_nodes(output_nodes, arch).emit_config(topk)


def retrieve_func_from_module(ir_module: Any) -> Any:
    """Return the only function of a module."""
    require_tir()
    import tvm

    if not isinstance(ir_module, tvm.IRModule):
        raise InvalidArgument(f"expected an IRModule, got {type(ir_module).__name__}")
    if len(functions := list(ir_module.functions.values())) != 1:
        raise InvalidArgument(f"the module has {len(functions)} functions; pass the one to plan")
    return functions[0]
