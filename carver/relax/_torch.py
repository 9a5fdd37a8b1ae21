"""The operators that TVM's importer of `torch.export` programs lacks or mistypes, and that quantized models use."""

import operator
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from tvm import relax, te, tirx

from carver._tir import Expr, dtype_of
from carver.errors import Unsupported

_MATMULS = "mm.default", "bmm.default", "matmul.default"
_CONVOLUTIONS = "convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d"
# Each product with the position of its bias.
_PRODUCTS = {
    **dict.fromkeys(_MATMULS),
    **dict.fromkeys(("linear.default", "conv_transpose2d.input", *(f"{name}.default" for name in _CONVOLUTIONS)), 2),
    "addmm.default": 0,
}


def torch_converters() -> dict[str, Callable[[Any, Any], Expr]]:
    """Return a `custom_convert_map` for `from_exported_program`.

    TVM's importer has no shifts, and gives every product a float32 result. A 16-bit bias is then a type error, and
    each later layer is float32. It also reads out of bounds at a negative index, and ignores an attention's scale.
    With these, all of those are imported as PyTorch computes them.
    """
    converters: dict[str, Callable[[Any, Any], Expr]] = {}
    for side, on_numbers in (("left", operator.lshift), ("right", operator.rshift)):
        names = [f"__{side[0]}shift__.{kind}" for kind in ("Scalar", "Tensor")]
        names += [f"bitwise_{side}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
        converters |= dict.fromkeys(names, partial(_binary, getattr(relax.op, f"{side}_shift"), on_numbers))
    for name, bias in _PRODUCTS.items():
        converters[name] = partial(_product, name, bias)
    for name in ("index.Tensor", "index_put.default", "index_put_.default"):
        converters[name] = partial(_indexing, name)
    converters |= {"take.default": _take, "scaled_dot_product_attention.default": _attention}
    converters["cond"] = partial(_cond, converters)
    return converters


def _cond(converters: dict[str, Callable[..., Expr]], node: Any, importer: Any) -> Expr:
    """Within a branch the importer does not pass itself to a custom converter."""
    outer = importer.convert_map
    importer.convert_map = outer | {name: partial(convert, importer=importer) for name, convert in converters.items()}
    try:
        return importer.create_convert_map()["cond"](node)
    finally:
        importer.convert_map = outer


def _attention(node: Any, importer: Any) -> Expr:
    """TVM's own converter ignores `scale`. It ends with an attention and one call that puts the axes back."""
    builder, result = importer.block_builder, importer._scaled_dot_product_attention(node)
    if (scale := node.kwargs.get("scale")) is None:
        return result
    last = builder.lookup_binding(result)
    call = builder.lookup_binding(last.args[0])
    scaled = relax.op.nn.attention(
        *call.args, scale=tirx.FloatImm("float32", scale), causal_mask=call.attrs.causal_mask
    )
    return builder.emit(relax.Call(last.op, [builder.emit(scaled)], last.attrs))


def _indexing(name: str, node: Any, importer: Any) -> Expr:
    """Run TVM's own converter on indices that are not negative."""
    data, indices, *others = importer.retrieve_args(node)
    if all(index is None or dtype_of(index).startswith("int") for index in indices):  # A mask may span several axes.
        indices = [
            index if index is None or _may_be_a_group_index(source) else _from_the_start(importer, index, size)
            for source, index, size in zip(node.args[1], indices, data.ty.shape, strict=False)
        ]
    changed = SimpleNamespace(args=(node.args[0], indices, *others), kwargs=node.kwargs, target=node.target)
    result = importer.create_convert_map()[name](changed)
    if result.ty.ndim not in (-1, node.meta["val"].ndim):
        raise Unsupported(f"TVM's importer misreads {node.name}, with several indices and a slice; use one at a time")
    return result


def _may_be_a_group_index(node: Any) -> bool:
    """Whether it is a vector among the parameters and buffers. Weights are repacked only if that is read as it is."""
    while getattr(node.target, "__name__", None) in ("to.dtype", "_to_copy.default"):
        node = node.args[0]
    return node.op == "placeholder" and node.name.startswith(("p_", "b_")) and node.meta["val"].ndim == 1


def _take(node: Any, importer: Any) -> Expr:
    data, index = importer.retrieve_args(node)
    flat = importer.block_builder.emit(relax.op.flatten(data))
    return importer.block_builder.emit(relax.op.take(flat, _from_the_start(importer, index, flat.ty.shape[0]), 0))


def _from_the_start(importer: Any, index: Expr, size: Expr) -> Expr:
    def from_the_start(index: te.Tensor, size: Expr) -> te.Tensor:
        size = size.astype(index.dtype)
        return te.compute(index.shape, lambda *i: tirx.Select(index(*i) < 0, index(*i) + size, index(*i)), "index")

    return importer.block_builder.emit_te(from_the_start, index, size)


def _binary(on_tensors: Callable[..., Expr], on_numbers: Callable[..., int], node: Any, importer: Any) -> Expr:
    return importer._binary_op(on_tensors, on_numbers)(node)


def _product(name: str, bias_position: int | None, node: Any, importer: Any) -> Expr:
    """Run TVM's own converter with the bias in float32, and round its result."""
    emit, values = importer.block_builder.emit, importer.env
    dtype = importer._convert_data_type(node.meta["val"].dtype)
    if dtype not in ("float16", "bfloat16", "float32"):
        return emit(_in_its_own_type(name, dtype, importer.retrieve_args(node), node.kwargs))
    bias = dict(enumerate(node.args)).get(bias_position) if bias_position is not None else None
    kept = {} if bias is None else {bias: values[bias]}
    values |= {key: emit(relax.op.astype(value, "float32")) for key, value in kept.items()}
    result = importer.create_convert_map()[name](node)
    values |= kept
    return result if str(result.ty.dtype) == dtype else emit(relax.op.astype(result, dtype))


def _in_its_own_type(name: str, dtype: str, arguments: list[Expr], factors: dict[str, float]) -> Expr:
    """Return a product of integers or of float64, whose digits float32 would lose."""
    if name in _MATMULS:
        return relax.op.matmul(*arguments)
    if name == "linear.default":
        return relax.op.linear(*arguments)
    if name != "addmm.default":
        raise Unsupported(f"TVM's importer would round a convolution of {dtype} to float32; cast its operands first")
    alpha, beta = (factors.get(key, 1) for key in ("alpha", "beta"))
    product = relax.op.matmul(*arguments[1:]) * relax.const(alpha, dtype)
    return product + arguments[0] * relax.const(beta, dtype) if beta else product
