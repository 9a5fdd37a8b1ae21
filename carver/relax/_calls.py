"""Rewriting the `call_tir`s of a module."""

from collections.abc import Callable
from typing import NamedTuple

import tvm
from tvm import relax, tirx

from carver._tir import Analyzer, Buffer, Expr, Var, dtype_of, find, substitute


class Site(NamedTuple):
    """One `call_tir`. Its arguments stand for the function's leading parameters, its results for the rest."""

    call: relax.Call
    name: str
    func: tirx.PrimFunc
    arguments: list[Expr]

    @property
    def inputs(self) -> dict[Var, Expr]:
        """The argument of each leading parameter."""
        return dict(zip(self.func.params, self.arguments, strict=False))

    @property
    def outputs(self) -> list[Buffer]:
        return list(self.func.params[len(self.arguments) :])

    def calling(self, callee: relax.GlobalVar, arguments: list[Expr]) -> relax.Call:
        """Return a call of another function with the same results."""
        return relax.Call(self.call.op, [callee, relax.Tuple(arguments)], self.call.attrs, self.call.ty_args)

    def result_of(self, results: list[Expr]) -> Expr:
        """Return what replaces the call, given a value for each of its outputs."""
        return relax.Tuple(results) if isinstance(self.call.ty, relax.TupleType) else results[0]

    @property
    def result_types(self) -> list[relax.TensorType]:
        return list(self.call.ty.fields) if isinstance(self.call.ty, relax.TupleType) else [self.call.ty]

    def type_of(self, buffer: Buffer) -> relax.TensorType:
        """Return the caller's type for an array whose shape is in the function's sizes."""
        sizes = self.sizes()
        shape = [substitute(size, sizes).astype("int64") for size in buffer.shape]
        # Relax's VM cannot compute a size such as `16 * 5`, which has no variable and is no constant.
        return relax.TensorType([x if find(x, Var) else Analyzer().simplify(x) for x in shape], dtype_of(buffer))

    def sizes(self) -> dict[Var, Expr]:
        """Return the caller's value for each scalar parameter and each symbolic size of the function."""
        sizes = {parameter: value for parameter, value in self.inputs.items() if not tirx.is_buffer_var(parameter)}
        types = [*(value.ty for value in self.arguments), *self.result_types]
        for parameter, ty in zip(self.func.params, types, strict=True):
            if tirx.is_buffer_var(parameter) and isinstance(ty.shape, relax.ShapeExpr):
                pairs = zip(parameter.shape, ty.shape, strict=True)
                sizes |= {own: size for own, size in pairs if isinstance(own, Var)}
        return sizes


def emit_call(
    builder: relax.BlockBuilder, callee: relax.GlobalVar, arguments: list[Expr], types: list[relax.TensorType]
) -> list[Expr]:
    """Emit a `call_tir`, and return a variable for each of its results."""
    result = builder.emit(relax.call_tir(callee, arguments, types))
    return [result] if len(types) == 1 else [builder.emit(result[i]) for i in range(len(types))]


def is_call_tir(value: Expr | None) -> bool:
    return isinstance(value, relax.Call) and getattr(value.op, "name", None) == "relax.call_tir"


def site_of(mod: tvm.IRModule, value: Expr | None) -> Site | None:
    """Return the call if `value` is a `call_tir` of a function that is not scheduled yet."""
    if value is None or not is_call_tir(value):
        return None
    callee, arguments = value.args[:2]
    func = mod[callee]
    if not isinstance(func, tirx.PrimFunc) or func.attrs.get("tirx.is_scheduled", False):
        return None
    return Site(value, callee.name_hint, func, list(arguments.fields))


@relax.expr_functor.mutator
class _Mutator(relax.PyExprMutator):
    def __init__(self, mod: tvm.IRModule, change: "Change") -> None:
        super().__init__(mod)
        self.mod, self.change, self.function = mod, change, None

    def visit_call_(self, call: relax.Call) -> Expr:
        call = self.visit_expr_post_order(call)
        site = site_of(self.mod, call)
        changed = None if site is None else self.change(self.builder_, self.function, site)
        return call if changed is None else changed


# Given the builder, the enclosing function and a call, return what replaces it, or None to keep it.
Change = Callable[[relax.BlockBuilder, relax.Function, Site], Expr | None]


def rewrite_calls(mod: tvm.IRModule, change: Change) -> tvm.IRModule:
    """Rewrite every call of an unscheduled function, then drop what is no longer used."""
    mutator = _Mutator(mod, change)
    for name, function in mod.functions_items():
        if isinstance(function, relax.Function):
            mutator.function = function
            mutator.builder_.update_func(name, mutator.visit_expr(function))
    return relax.transform.DeadCodeElimination()(mutator.builder_.get())
