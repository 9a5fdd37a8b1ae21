"""Reading TIR, of apache-tvm or of tilelang's own TVM: traversal, substitution, and what operators mean in NumPy.

Whatever differs between the two is decided here, by `_IS_APACHE`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm_ffi import serialization

from carver.errors import InvalidArgument, Unavailable, Unsupported

# Else one that is raised within a pass would come out of it as a RuntimeError.
for _error in (InvalidArgument, Unavailable, Unsupported):
    tvm_ffi.register_error(f"carver.{_error.__name__}", _error)

# In apache-tvm a buffer is a variable of buffer type. In tilelang's TVM it is no expression, and has a handle.
_IS_APACHE = hasattr(tvm.ir, "TensorLoad")
if TYPE_CHECKING or _IS_APACHE:
    from tvm.ir import Call, Expr, Var
    from tvm.ir import TensorLoad as Load
    from tvm.ir import Var as Buffer
    from tvm.s_tir import SBlock as SBlock
    from tvm.s_tir import SBlockRealize as SBlockRealize
    from tvm.sym import Analyzer as Analyzer
else:
    from tvm.arith import Analyzer as Analyzer
    from tvm.tirx import Buffer, Call, Var
    from tvm.tirx import BufferLoad as Load
    from tvm.tirx import PrimExpr as Expr
    from tvm.tirx import SBlock as SBlock
    from tvm.tirx import SBlockRealize as SBlockRealize


def is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer) and (not _IS_APACHE or tirx.is_buffer_var(node))


def is_scalar(expr: Expr) -> bool:
    return isinstance(expr.ty, tvm.ir.PrimType) if _IS_APACHE else expr.dtype != "handle"


def dtype_of(expr: Expr) -> str:
    """Return the type of a value, or the element type of a buffer."""
    if _IS_APACHE:
        return str(expr.ty.dtype)
    # tilelang compiles its float8_e4m3 as the finite type, and not as the one that ml_dtypes has by that name.
    return "float8_e4m3fn" if expr.dtype == "float8_e4m3" else str.__str__(expr.dtype)


def buffer_of(access: Any) -> Buffer:
    """Return the buffer of a load or a region."""
    return access.source if _IS_APACHE else access.buffer


def parameters_of(func: tirx.PrimFunc) -> list[Buffer | Var]:
    return list(func.params) if _IS_APACHE else [func.buffer_map.get(handle, handle) for handle in func.params]


def tvm_target(arch: str, lanes: int) -> tvm.target.Target:
    if arch.startswith("sm_"):
        return tvm.target.Target({"kind": "cuda", "arch": arch})
    return tvm.target.Target({"kind": "rocm" if _IS_APACHE else "hip", "mcpu": arch, "thread_warp_size": lanes})


def bits_of(expr: Expr) -> int:
    return tvm.DataType(dtype_of(expr)).bits


def is_integer(expr: Expr) -> bool:
    return dtype_of(expr).startswith(("int", "uint"))


def constant(expr: Expr | int) -> int | None:
    """Return the value of an integer constant, or None for any other expression."""
    return int(expr) if isinstance(expr, int | tirx.IntImm) else None


def cast(dtype: str, value: Expr | int) -> Expr:
    return tirx.const(value, dtype) if isinstance(value, int) else value.astype(dtype)


def find(root: Any, kind: type | tuple[type, ...]) -> list[Any]:
    """Return the nodes of type `kind` under `root`, children first. Buffers count as variables."""
    found: list[Any] = []

    def visit(node: Any) -> None:
        if kind is Var and isinstance(node, Load | tirx.BufferStore):
            found.append(node.buffer)
        elif isinstance(node, kind):
            found.append(node)

    if _IS_APACHE:
        tvm_ffi.structural_walk(root, (kind, found.append))
    elif isinstance(root, Sequence):
        return [node for part in root for node in find(part, kind)]
    elif isinstance(root, Expr | tirx.Stmt):
        tirx.stmt_functor.post_order_visit(root, visit)
    return found


def uses(root: Any, *variables: Var) -> bool:
    return not set(variables).isdisjoint(find(root, Var))


def buffers_of(root: Any) -> set[Buffer]:
    """Return the buffers that are read under `root`."""
    return {buffer_of(load) for load in find(root, Load)}


def rewrite(root: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Replace each node of type `kind` with `change(node)`, children first."""
    if _IS_APACHE:
        return tvm_ffi.structural_map(root, (kind, change))
    if isinstance(root, Sequence):
        return [rewrite(part, kind, change) for part in root]
    if isinstance(root, tirx.BufferRegion):
        axes = (tvm.ir.Range.from_min_extent(*rewrite([r.min, r.extent], kind, change)) for r in root.region)
        return tirx.BufferRegion(root.buffer, list(axes))
    if isinstance(root, Expr):
        return rewrite(tirx.Evaluate(root), kind, change).value
    if isinstance(root, tirx.Stmt):
        return tirx.stmt_functor.ir_transform(root, None, lambda node: change(node) if isinstance(node, kind) else None)
    return root


def substitute(root: Any, values: Mapping[Var, Expr | int]) -> Any:
    """Replace variables, all at once. An index is cast to the type of the variable that it replaces."""
    typed = {var: value if is_buffer(var) else cast(dtype_of(var), value) for var, value in values.items()}
    return rewrite(root, Var, lambda var: typed.get(var, var))


def replace_part(root: Expr, part: Expr, value: Expr) -> Expr:
    """Replace everything that equals `part` with `value`, cast to its type."""
    return rewrite(root, type(part), lambda node: value.astype(dtype_of(part)) if same(node, part) else node)


def parts_without(expr: Expr, var: Var) -> Iterator[Expr]:
    """Yield the largest operands within `expr` that do not depend on `var`."""
    if not uses(expr, var):
        yield expr
    elif found := operator(expr):
        for operand in found[1]:
            yield from parts_without(operand, var)


def with_indices(access: Load | tirx.BufferStore, indices: Iterable[Expr]) -> Any:
    if isinstance(access, Load):
        return tirx.BufferLoad(buffer_of(access), list(indices))
    return tirx.BufferStore(access.buffer, access.value, list(indices))


def within_bounds(expr: Expr) -> Expr:
    """Clamp the indices of every load to its buffer."""

    def clamp(load: Load) -> Load:
        ends = (cast("int64", size) - 1 for size in buffer_of(load).shape)
        indices = (tirx.max(tirx.min(cast("int64", i), end), 0) for i, end in zip(load.indices, ends, strict=True))
        return with_indices(load, indices)

    return rewrite(expr, Load, clamp)


def bare(index: Expr) -> Expr:
    """Return an index without the casts that widen it."""
    while isinstance(index, tirx.Cast) and is_integer(index.value) and bits_of(index) >= 32:
        index = index.value
    return index


def is_zero(expr: Expr) -> bool:
    return is_zero(expr.value) if isinstance(expr, tirx.Cast) else getattr(expr, "value", None) == 0


def branches(expr: Expr) -> Sequence[Expr] | None:
    """Return the condition and the two values of a select or an `if_then_else`, or None for any other node."""
    found = operator(expr)
    return found[1] if found and found[0] is np.where else None


def has_threads(func: tirx.PrimFunc) -> bool:
    """Whether any loop of a function is bound to a GPU's blocks or threads."""
    bound = (loop.thread_binding is not None for loop in find(func.body, tirx.For))
    return any(bound) or any(node.attr_key == "thread_extent" for node in find(func.body, tirx.AttrStmt))


def fresh_copy(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Copy a function with variables of its own. TVM's `renew_defs` misses those in a launch's extent."""
    return serialization.from_json_graph_str(tvm.ir.save_json(func))  # `tvm.ir.load_json` first upgrades it, slowly.


def same(left: Any, right: Any) -> bool:
    equal = tvm_ffi.structural_equal(left, right)
    if _IS_APACHE or not equal:
        return equal
    # tilelang's TVM takes two buffers of one shape and type for equal.
    lefts, rights = (dict.fromkeys(filter(is_buffer, find(side, Var))) for side in (left, right))
    return list(lefts) == list(rights)


def numpy_dtype(name: str) -> np.dtype:
    """Return NumPy's type for a scalar TIR type. Narrow floats are as ml_dtypes defines them."""
    return np.dtype(getattr(ml_dtypes, name, name))


def _truncated_divide(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b if np.asarray(a).dtype.kind in "iu" else a / b


_BINARY: dict[type, Callable[..., Any]] = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.Div: _truncated_divide,
    tirx.Mod: np.fmod,
    tirx.FloorDiv: np.floor_divide,
    tirx.FloorMod: np.mod,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
    tirx.EQ: np.equal,
    tirx.NE: np.not_equal,
    tirx.LT: np.less,
    tirx.LE: np.less_equal,
    tirx.GT: np.greater,
    tirx.GE: np.greater_equal,
    tirx.And: np.logical_and,
    tirx.Or: np.logical_or,
}
_UNARY: dict[type, Callable[..., Any]] = {tirx.Not: np.logical_not}
# These are calls in tilelang's TVM, and nodes in apache-tvm.
_BITWISE: dict[str, Callable[..., Any]] = {
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
}
if _IS_APACHE:
    _nodes = (tirx.LShift, tirx.RShift, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)
    _BINARY |= dict(zip(_nodes, _BITWISE.values(), strict=False))
    _UNARY[tirx.BitwiseNot] = np.invert
SHIFTS_AND_MASKS = (tirx.RShift, tirx.BitwiseAnd) if _IS_APACHE else (Call,)  # the kinds of node that can be one

# By the operator's name without its dialect. These are computed in float64 and rounded once.
_MATH: dict[str, Callable[..., Any]] = {
    "ceil": np.ceil,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "exp": np.exp,
    "exp2": np.exp2,
    "fabs": np.abs,
    "floor": np.floor,
    "fma": lambda a, b, c: a * b + c,
    "ldexp": lambda x, power: x * np.exp2(power),
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "nearbyint": np.rint,
    "pow": np.power,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "trunc": np.trunc,
}


def operator(expr: Expr) -> tuple[Callable[..., Any], Sequence[Expr]] | None:
    """Return the NumPy function of a pure scalar operator with its operands, or None for any other node."""
    kind = type(expr)
    if kind in _BINARY:
        return _BINARY[kind], (expr.a, expr.b)
    if kind in _UNARY:
        return _UNARY[kind], (expr.a,)
    if kind is tirx.Select:
        return np.where, (expr.condition, expr.true_value, expr.false_value)
    if kind is tirx.Cast:
        dtype = numpy_dtype(dtype_of(expr))
        return lambda x: np.asarray(x).astype(dtype), (expr.value,)
    if kind is not Call or not isinstance(expr.op, tvm.ir.Op):
        return None
    name, operands = expr.op.name.partition(".")[2], tuple(expr.args)
    if name == "if_then_else":
        return np.where, operands
    if name in _BITWISE:
        return _BITWISE[name], operands
    if name == "likely":
        return np.asarray, operands
    if name == "reinterpret":
        dtype = numpy_dtype(dtype_of(expr))
        return lambda x: np.asarray(x).view(dtype), operands
    if name in _MATH:
        dtype, function = numpy_dtype(dtype_of(expr)), _MATH[name]
        return lambda *xs: np.asarray(function(*(np.asarray(x, np.float64) for x in xs))).astype(dtype), operands
    return None


class NotEvaluable(Exception):
    """An expression holds a node that has no NumPy meaning here."""


def evaluate(expr: Expr, leaf: Callable[[Expr], Any]) -> np.ndarray:
    """Evaluate a pure expression over NumPy arrays. `leaf` gives the value of each variable and load."""
    # A chain of selects can be deeper than Python's stack.
    pending: list[Expr | tuple[Callable[..., Any], int]] = [expr]
    values: list[np.ndarray] = []
    while pending:
        if isinstance(node := pending.pop(), tuple):
            function, first = node
            with np.errstate(all="ignore"):
                values[first:] = [np.asarray(function(*values[first:]))]
        elif isinstance(node, tirx.IntImm | tirx.FloatImm):
            values.append(np.asarray(node.value).astype(numpy_dtype(dtype_of(node))))
        elif isinstance(node, Var | Load):
            with np.errstate(all="ignore"):
                values.append(np.asarray(leaf(node)).astype(numpy_dtype(dtype_of(node))))
        elif found := operator(node):
            pending += [(found[0], len(values)), *reversed(found[1])]
        else:
            raise NotEvaluable(str(node))
    return values[0]
