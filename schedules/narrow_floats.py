"""Arithmetic on bfloat16 and on floats of 8 bits or fewer, by their fields, for a code generator that lacks them.

TVM's own software casts skip roundings of bfloat16, and misread zero and the subnormals of the rest.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from carver import _tir
from carver._tir import Call, Expr, Load, Var, bits_of, cast, dtype_of
from carver.analysis.layout import offset_of
from carver.analysis.tables import values_of
from carver.formats import E8M0, FP4
from carver.intrinsics import emit

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def is_rounded(node: Any, native: Collection[str]) -> bool:
    """Whether a node rounds to a narrow float that is not `native`."""
    return isinstance(node, (tirx.Cast, *_ARITHMETIC)) and _is_narrow(node, native)


def in_software(body: tirx.Stmt, native: Collection[str] = ()) -> tirx.Stmt:
    """Leave other narrow floats only as what is loaded and stored. Each operation is done in float32 and rounded."""
    views: dict[_tir.Buffer, _tir.Buffer] = {}
    lacks = partial(_is_narrow, native=native)

    def change(node: Any) -> Expr:
        if isinstance(node, Call) and getattr(node.op, "name", "").endswith(("reinterpret", "address_of")):
            inner = node.args[0]
            return _typed(dtype_of(node), _bits(inner, views)) if lacks(inner) and _tir.is_scalar(node) else node
        if isinstance(node, tirx.FloatImm) and lacks(node):
            bits = np.array(node.value).astype(_tir.numpy_dtype(dtype_of(node)))
            return _typed(dtype_of(node), cast(_word(dtype_of(node)), int(bits.view(f"u{bits.itemsize}"))))
        if (parts := _tir.branches(node)) and lacks(node):
            choose = tirx.Select if isinstance(node, tirx.Select) else tirx.if_then_else
            return _typed(dtype_of(node), choose(parts[0], *(_bits(part, views) for part in parts[1:])))
        operands = [node.value] if isinstance(node, tirx.Cast) else node.args if isinstance(node, Call) else None
        operands = [getattr(node, side) for side in "ab" if hasattr(node, side)] if operands is None else list(operands)
        if not any(map(lacks, [node, *operands])):
            return node
        wide = [widened(_bits(x, views), dtype_of(x)) if lacks(x) else x for x in operands]
        dtype = "float32" if lacks(node) else dtype_of(node)
        if isinstance(node, Call):
            result = tirx.call_intrin(dtype, node.op, *wide)
        else:
            result = wide[0].astype(dtype) if isinstance(node, tirx.Cast) else type(node)(*wide)
        return _typed(dtype_of(node), _rounded(result, dtype_of(node))) if lacks(node) else result

    body = _tir.rewrite(body, (tirx.FloatImm, tirx.Cast, tirx.Select, Call, *_ARITHMETIC, *_COMPARISONS), change)
    return emit.declaring(views, _tir.rewrite(body, Call, _folded))


def _folded(call: Call) -> Expr:
    """Compute the bits of a constant now. TVM's code generator takes those of a zero for a null pointer."""
    is_cast = getattr(call.op, "name", "").endswith("reinterpret") and _tir.is_scalar(call) and not _is_narrow(call)
    if not is_cast or tvm.DataType(dtype_of(call)).lanes > 1 or _tir.find(call, (Var, tirx.Shuffle)):
        return call
    return tirx.const(_tir.evaluate(call, lambda _: 0).item(), dtype_of(call))


def widened(code: Expr, dtype: str) -> Expr:
    """Return the float32 that a narrow float's bits stand for. The few that its fields do not describe are patched."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", code.astype("uint32") << cast("uint32", 16))
    limits, var = ml_dtypes.finfo(_tir.numpy_dtype(dtype)), Var("code", "int32")
    signed, width = dtype != E8M0, limits.nexp + limits.nmant
    size = var & (1 << width) - 1
    normal = (size << 23 - limits.nmant) + (127 + limits.minexp - signed << 23)
    subnormal = tirx.reinterpret("int32", size.astype("float32") * _f32(limits.smallest_subnormal))
    bits = tirx.Select(size < 1 << limits.nmant, subnormal, normal) | var >> width << 31 if signed else normal
    expected = values_of(dtype).astype(np.float32).view(np.int32)
    for wrong in np.flatnonzero(_tir.evaluate(bits, lambda _: np.arange(len(expected))) != expected).tolist():
        bits = tirx.Select(var == wrong, int(expected[wrong]), bits)
    if isinstance(code, tirx.Let):  # It was just rounded, and `bits` would repeat that several times.
        return tirx.reinterpret("float32", tirx.Let(var, code.astype("int32"), bits))
    return tirx.reinterpret("float32", _tir.substitute(bits, {var: code}))


def _rounded(value: Expr, dtype: str) -> Expr:
    """Return the bits of the nearest value, with ties to even, and with what ml_dtypes gives for an overflow."""
    narrow, limits = _tir.numpy_dtype(dtype), ml_dtypes.finfo(_tir.numpy_dtype(dtype))
    dropped, width = 23 - limits.nmant, limits.nexp + limits.nmant

    def code_of(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, np.float32).astype(narrow).view(f"u{narrow.itemsize}"))

    def of_bits(bits: Expr) -> Expr:
        size = bits & 0x7FFFFFFF
        code = size + (size >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
        if dtype != "bfloat16":
            # Beside this power of two, the unit of a float32 is the narrow type's least value.
            anchor = _f32(float(limits.smallest_subnormal) * 2**23)
            small = tirx.reinterpret("int32", tirx.reinterpret("float32", size) + anchor) - tirx.reinterpret(
                "int32", anchor
            )
            code = code - (126 + limits.minexp << limits.nmant)
            code = tirx.Select(tirx.reinterpret("float32", size) < _f32(limits.smallest_normal), small, code)
            code = tirx.min(code, code_of(np.inf))
        sign = (bits >> 31 & 1) << width
        sign = sign if code_of(-0.0) else tirx.Select(code == 0, 0, sign)
        return tirx.Select(size > 0x7F800000, code_of(np.nan), code | sign).astype(_word(dtype))

    def exponent(bits: Expr) -> Expr:
        """e8m0 has no sign and no zero, and its least value is a subnormal float32."""
        code = tirx.Select(bits < 3 << 21, 0, bits + (1 << 22) >> 23)
        return tirx.Select(tirx.all(bits > 0, bits < 0x7F800000), code, code_of(np.nan)).astype("uint8")

    return _named(tirx.reinterpret("int32", value), exponent if dtype == E8M0 else of_bits)


def _named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """Use a value several times. Written out, nested roundings would grow exponentially."""
    return tirx.Let(name := Var("bits", dtype_of(value)), value, use(name))


def _bits(value: Expr, views: dict[_tir.Buffer, _tir.Buffer]) -> Expr:
    word = _word(dtype_of(value))
    if isinstance(value, Load) and dtype_of(value) == FP4:  # Two share a byte, the first in its low half.
        offset, view = (
            offset_of(value.source, value.indices),
            views.setdefault(value.source, emit.bytes_of(value.source)),
        )
        return (view[offset // 2] >> (offset % 2 * 4).astype(word)) & cast(word, 15)
    inner = value.args[0] if isinstance(value, Call) and not _is_narrow(value.args[0]) else value
    return inner if dtype_of(inner) == word else tirx.reinterpret(word, inner)


def _typed(dtype: str, bits: Expr) -> Expr:
    return bits if dtype_of(bits) == dtype else Call("tirx.reinterpret", [bits], ret_ty=dtype)


def _word(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else "uint8"


def _is_narrow(value: Any, native: Collection[str] = ()) -> bool:
    if not _tir.is_scalar(value) or (dtype := dtype_of(value)) in native:
        return False
    return "float" in dtype and (bits_of(value) < 16 or dtype == "bfloat16")


def _f32(value: Any) -> Expr:
    return tirx.const(float(value), "float32")
