"""Which values of a Relax function are its weights."""

from typing import Any

import tvm
from tvm import relax

from carver._tir import Expr, constant
from carver.errors import Unsupported

TRANSFORM = "_transform_params"


class Weights:
    """The parameters after a function's `num_input`, or the fields of the one tuple that packs them."""

    def __init__(self, function: relax.Function) -> None:
        count = int(function.attrs.get("num_input", len(function.params)))
        self.inputs, self.parameters = list(function.params[:count]), list(function.params[count:])
        self.packed = len(self.parameters) == 1 and isinstance(self.parameters[0].ty, relax.TupleType)
        self.types = list(self.parameters[0].ty.fields) if self.packed else [p.ty for p in self.parameters]
        self._positions = {} if self.packed else {var: i for i, var in enumerate(self.parameters)}
        self._bound = dict(relax.analysis.get_var2val(function).items())

    def resolve(self, value: Expr) -> Expr:
        """Return what a chain of names stands for."""
        while isinstance(value, relax.Var) and value in self._bound:
            value = self._bound[value]
        return value

    def position(self, value: Expr) -> int | None:
        """Return which weight `value` is, or None if it is anything else, even something computed from weights."""
        value = self.resolve(value)
        if self.packed and isinstance(value, relax.TupleGetItem):
            return value.index if self.resolve(value.tuple_value).same_as(self.parameters[0]) else None
        return self._positions.get(value)

    def is_weight(self, value: Expr) -> bool:
        """Whether `value` is one of the weights or a constant."""
        return self.position(value) is not None or isinstance(self.resolve(value), tvm.ir.GenericConst)

    def is_fixed(self, value: Expr) -> bool:
        """Whether `value` is a weight of a static shape, so that a repack needs nothing else."""
        return self.is_weight(value) and is_static(value.ty)


def is_static(ty: Any) -> bool:
    shape = ty.shape if isinstance(ty, relax.TensorType) else None
    return isinstance(shape, relax.ShapeExpr) and None not in map(constant, shape.values)


def check_shapes(mod: tvm.IRModule) -> None:
    """TVM's `VMShapeLower` ends the process on a weight that has no shape."""

    def lacks_a_shape(ty: Any) -> bool:
        if isinstance(ty, relax.TupleType):
            return any(map(lacks_a_shape, ty.fields))
        return isinstance(ty, relax.TensorType) and ty.shape is None

    for name, function in mod.functions_items():
        if isinstance(function, relax.Function) and "num_input" in function.attrs:
            for var in (var for var in Weights(function).parameters if lacks_a_shape(var.ty)):
                raise Unsupported(
                    f"the weight {var.name} of {name.name_hint!r} has a tensor of no shape, which TVM cannot build; "
                    "give it one, with symbolic sizes if need be, or put it among the first num_input parameters"
                )


def weighted_functions(mod: tvm.IRModule) -> dict[str, relax.Function]:
    """Return the functions that are to get a `_transform_params`, in the order of their names."""
    functions = {name.name_hint: f for name, f in mod.functions_items() if isinstance(f, relax.Function)}
    return {
        name: functions[name]
        for name in sorted(functions)
        if "num_input" in functions[name].attrs and not name.endswith(TRANSFORM) and name + TRANSFORM not in functions
    }


def free_signatures(mod: tvm.IRModule) -> set[str]:
    """Return the names of the functions whose weights may change layout: no caller in the module passes the old one."""
    functions = (f for f in mod.functions.values() if isinstance(f, relax.Function))
    called = {name.name_hint for function in functions for name in relax.analysis.all_global_vars(function)}
    return set(weighted_functions(mod)) - called
