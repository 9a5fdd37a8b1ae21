"""Mathematical functions that TIR has and a code generator lacks."""

from tvm import tirx

from carver import _tir
from carver._tir import Call, Expr, dtype_of
from carver.errors import Unsupported
from carver.formats import HALVES
from carver.targets import Target

# TVM leaves these to a C library. CUDA's has them for float32 and float64, and an AMD kernel links none.
_IN_A_LIBRARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh"),
    *("copysign", "fmod", "hypot", "ldexp", "log1p", "nextafter"),
)
_NOT_IN_16_BITS = (*_IN_A_LIBRARY, "nearbyint")
_NOT_ON_AMD = (*_IN_A_LIBRARY, "clz", "exp10", "popcount", "tan")


def with_known_functions(body: tirx.Stmt, target: Target) -> tirx.Stmt:
    def change(call: Call) -> Expr:
        name = getattr(call.op, "name", "").partition(".")[2]
        if name in _NOT_IN_16_BITS and dtype_of(call) in HALVES:
            operands = (x if _tir.is_integer(x) else x.astype("float32") for x in call.args)
            return change(tirx.call_intrin("float32", call.op, *operands)).astype(dtype_of(call))
        return _on_amd(name, call) if target.kind == "rocm" and name in _NOT_ON_AMD else call

    return _tir.rewrite(body, Call, change)


def _on_amd(name: str, call: Call) -> Expr:
    dtype, x = dtype_of(call), call.args[0]
    if name in ("copysign", "ldexp"):
        other = call.args[1].astype("int32" if name == "ldexp" else dtype)
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", x, other)
    if name == "log1p":
        # Near 0, the sum with 1 would lose x's digits, and four terms of the series have them all.
        one, limit = tirx.const(1, dtype), tirx.const(2.0 ** -(6 if dtype == "float32" else 13), dtype)
        series = x * (one - x * (one / 2 - x * (one / 3 - x / 4)))
        correction = tirx.Select(x < one, x / (one + x - one), one)
        return tirx.Select(tirx.abs(x) < limit, series, tirx.log(one + x) * correction)
    raise Unsupported(f"an AMD kernel has no {name}; write it with arithmetic, exp, log, sqrt, sin, cos, tanh or erf")
