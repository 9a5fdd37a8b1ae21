"""Steering a finished function round the faults of TVM's code generators."""

import json
import math
import re
from operator import mul

import numpy as np
import tvm
from tvm import tirx
from tvm_ffi import serialization

from carver import _tir
from carver._tir import Buffer, Expr, Load, cast, constant
from carver.errors import Unsupported
from carver.formats import E4M3, E5M2, E8M0, FP4
from carver.schedules import narrow_floats
from carver.schedules.functions import with_known_functions
from carver.targets import Target

_NOT_IN_CUDA = re.compile(rf"(?!({E4M3}|{E5M2}|{E8M0})(x\d+)?$)float8")
_OVERFLOWING = (tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift, tirx.BitwiseNot)


def for_codegen(func: tirx.PrimFunc, target: Target, *, users_loops: bool = False) -> tirx.PrimFunc:
    """Return a copy with variables of its own, 64-bit offsets where they are needed, and nothing that is not C++.

    Unless the GPU converts 8-bit floats, TVM would do so in software: it skips roundings and misreads subnormals.
    """
    func = _with_strides_as_tvm_binds_them(func)
    converts_fp8, body = "fp8" in target.features, with_known_functions(func.body, target)
    body = narrow_floats.in_software(body) if target.kind == "rocm" else _with_cudas_floats(body, converts_fp8)
    large = {parameter for parameter in func.params if tirx.is_buffer_var(parameter) and _may_pass_int32(parameter)}

    def change(node: Load | tirx.BufferStore | tirx.FloatImm | tirx.Cast) -> Expr | tirx.Stmt:
        if isinstance(node, Load) and node.source in large:
            return tirx.BufferLoad(node.source, [cast("int64", index) for index in node.indices])
        if isinstance(node, tirx.BufferStore) and node.buffer in large:
            return tirx.BufferStore(node.buffer, node.value, [cast("int64", index) for index in node.indices])
        if isinstance(node, tirx.FloatImm) and _tir.dtype_of(node) == "bfloat16" and not math.isfinite(node.value):
            bits = np.array(node.value, _tir.numpy_dtype("bfloat16")).view(np.uint16)  # TVM would print `inff`.
            return tirx.reinterpret("bfloat16", cast("uint16", int(bits)))
        source = _tir.dtype_of(node.value) if isinstance(node, tirx.Cast) else ""
        if source.startswith("float8") and not (converts_fp8 and source in (E4M3, E5M2)):
            return _widened(node.value).astype(_tir.dtype_of(node))
        return node

    sizes = [size for buffer in filter(_tir.is_buffer, func.params) for size in (*buffer.shape, *buffer.strides)]
    loops = [loop.loop_var for loop in _tir.find(body, tirx.For)] if users_loops else []
    numbers = {var.name for var in (*func.params, *_tir.find(sizes, _tir.Var), *loops) if not _tir.is_buffer(var)}
    body = _tir.rewrite(body, (Load, tirx.BufferStore, tirx.FloatImm, tirx.Cast), change)
    body = _tir.rewrite(body, _OVERFLOWING, _wrapped) if target.kind == "cuda" else body
    return _with_plain_names(func.with_body(body), numbers)


def _with_cudas_floats(body: tirx.Stmt, converts_fp8: bool) -> tirx.Stmt:
    """Round in software to each type that the GPU lacks, and leave no value of one that CUDA cannot name."""
    native, nodes = ("bfloat16", FP4, *(E4M3, E5M2) * converts_fp8), _tir.find(body, (Expr, tirx.BufferStore))
    for buffer in (
        x.source if isinstance(x, Load) else x.buffer for x in nodes if isinstance(x, Load | tirx.BufferStore)
    ):
        # With no fp8 on the GPU, TVM makes bytes of such a buffer.
        if converts_fp8 and _NOT_IN_CUDA.match(dtype := _tir.dtype_of(buffer)):
            raise Unsupported(f"{buffer.name} is {dtype}, which CUDA lacks; declare it as uint8, and reinterpret that")
    calls = (x for x in nodes if isinstance(x, _tir.Call) and _tir.is_scalar(x))
    is_foreign = any(_NOT_IN_CUDA.match(_tir.dtype_of(x)) for x in calls)
    if is_foreign or any(narrow_floats.is_rounded(x, native) for x in nodes):
        return narrow_floats.in_software(body, native)
    return body


def _wrapped(node: Expr) -> Expr:
    """C computes with a narrow integer as an `int`, and TVM does not cut the result: `q << 4 >> 4` would be `q`."""
    dtype, is_unary = _tir.dtype_of(node), isinstance(node, tirx.BitwiseNot)
    if dtype == "bool" and is_unary:
        return tirx.Not(node.a)
    if dtype not in ("int8", "uint8", "int16", "uint16"):
        return node
    if is_unary:  # From a uint32, TVM would take the result for positive, and `with_hidden_wraps` would be undone.
        return (~node.a.astype("int32")).astype(dtype)
    return type(node)(node.a.astype("uint32"), node.b.astype("uint32")).astype(dtype)


def _with_strides_as_tvm_binds_them(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM's host code fails unless each stride has the widest type among its axis's size and the later ones."""
    buffers = list(filter(_tir.is_buffer, func.params))
    bound = {*func.params, *(size for buffer in buffers for size in buffer.shape)}
    numbers: dict[_tir.Var, _tir.Var] = {}
    changed = {}
    for buffer in buffers:
        steps = []
        for axis, step in enumerate(buffer.strides):
            dtype = _tir.dtype_of(max(buffer.shape[axis:], key=_tir.bits_of))
            if isinstance(step, _tir.Var) and step not in bound:  # The array gives it, so it must stay a bare variable.
                bound.add(step)
                numbers |= {} if dtype == _tir.dtype_of(step) else {step: _tir.Var(step.name, dtype)}
            steps.append((numbers[step] if step in numbers else _tir.substitute(step, numbers)).astype(dtype))
        if not all(map(_tir.same, steps, buffer.strides)):
            options = {"strides": steps, "data_alignment": buffer.data_alignment, "layout": None}
            changed[buffer] = tirx.decl_buffer(buffer.shape, _tir.dtype_of(buffer), buffer.name, **options)
    if not changed:
        return func
    body = _tir.substitute(func.body, changed | numbers)
    return tirx.PrimFunc([changed.get(parameter, parameter) for parameter in func.params], body, attrs=func.attrs)


def identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def _widened(value: Expr) -> Expr:
    """Return an 8-bit float as float32."""
    if parts := _tir.branches(value):  # TVM would widen both sides of the condition itself.
        return tirx.if_then_else(parts[0], _widened(parts[1]), _widened(parts[2]))
    if isinstance(value, tirx.FloatImm):
        return tirx.const(value.value, "float32")
    return narrow_floats.widened(tirx.reinterpret("uint8", value), _tir.dtype_of(value))


def _may_pass_int32(buffer: Buffer) -> bool:
    sizes, steps = ([constant(value) or 2**31 for value in values] for values in (buffer.shape, buffer.strides))
    return (sum(map(mul, sizes, steps)) if steps else math.prod(sizes)) >= 2**31


def _with_plain_names(func: tirx.PrimFunc, numbers: set[str]) -> tirx.PrimFunc:
    """Make each variable's name an identifier. The copy goes through JSON: `renew_defs` misses a launch's extent.

    The user's `numbers` get a prefix, or one called `min` or `NULL` would meet CUDA's. TVM gives arrays a suffix.
    """
    graph = json.loads(tvm.ir.save_json(func))
    nodes = graph["nodes"]
    for node in [node for node in nodes if node["type"] == "ir.Var"]:
        name = nodes[node["data"]["name"]]["data"]
        if (plain := identifier("v_" * (name in numbers) + name)) != name:
            node["data"]["name"] = len(nodes)
            nodes.append({"type": "ffi.String", "data": plain})
    return serialization.from_json_graph_str(json.dumps(graph))  # `tvm.ir.load_json` first upgrades it, slowly.
