"""Moving the calls that repack weights out of the functions that run for every token."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import tvm
from tvm import relax

from carver._tir import Buffer, Expr
from carver.relax._calls import is_call_tir
from carver.relax._weights import TRANSFORM, Weights, free_signatures, weighted_functions

REPACK = "carver.repack"  # the attribute of a function that repacks


def LiftRepack() -> tvm.transform.Pass:
    """Move the repack of weights out of each function that has `num_input`, so that it runs once.

    A function `f` gains `f_transform_params`. That takes the list of weights and returns the ones to pass to `f` after
    its inputs, as one tuple if `f` took them so. Functions whose weights have the same types share one layout.
    Nothing else moves: TVM's `LiftTransformParams` would also move a dequantize, and store its result.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        builder, free = relax.BlockBuilder(mod), free_signatures(mod)
        for group in groups_of(mod):
            layout = layout_of(list(group.values()))
            for name, lifted in group.items():
                if name in free:
                    builder.update_func(mod.get_global_var(name), builder.normalize(lifted.taking(layout)))
                _emit_transform(builder, name + TRANSFORM, lifted.weights.types, layout)
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.LiftRepack")


def repacked_types(buffers: Iterable[Buffer]) -> list[relax.TensorType]:
    return [relax.TensorType(list(map(int, buffer.shape)), "uint32") for buffer in buffers]


class Repacked(NamedTuple):
    """One result of a repack."""

    callee: relax.GlobalVar
    sources: tuple[Any, ...]  # the position of a weight, or a constant
    result: int

    @property
    def positions(self) -> list[int]:
        return sorted(source for source in self.sources if isinstance(source, int))

    def types(self, mod: tvm.IRModule) -> list[relax.TensorType]:
        return repacked_types(mod[self.callee].params[len(self.sources) :])


Slot = int | Repacked  # An integer is the weight at that position, as the user gave it.


@relax.expr_functor.mutator
class _Lifter(relax.PyExprMutator):
    """Replaces the results of repacks, and the fields of a packed tuple, with variables."""

    def __init__(self, mod: tvm.IRModule, weights: Weights, variables: dict[Slot, relax.Var]) -> None:
        super().__init__(mod)
        self.mod, self.weights, self.variables = mod, weights, variables

    def visit_call_(self, call: relax.Call) -> Expr:
        if not is_call_tir(call) or REPACK not in self.mod[call.args[0]].attrs:
            return self.visit_expr_post_order(call)
        weights = self.weights
        sources = tuple(
            weights.resolve(value) if (position := weights.position(value)) is None else position
            for value in call.args[1].fields
        )
        results = [
            self.variables.setdefault(Repacked(call.args[0], sources, i), relax.Var("repacked", ty))
            for i, ty in enumerate(Repacked(call.args[0], sources, 0).types(self.mod))
        ]
        return relax.Tuple(results) if len(results) > 1 else results[0]

    def visit_tuple_getitem_(self, item: relax.TupleGetItem) -> Expr:
        position = self.weights.position(item)
        return self.visit_expr_post_order(item) if position is None else self.variables[position]

    def visit_var_(self, var: relax.Var) -> Expr:
        if self.weights.packed and var.same_as(self.weights.parameters[0]):
            return relax.Tuple([self.variables[i] for i in range(len(self.weights.types))])
        remapped = self.get_var_remap(var)
        return var if remapped is None else remapped


class Lifted:
    """A function without its repacks, whose body reads a variable for each slot."""

    def __init__(self, mod: tvm.IRModule, function: relax.Function) -> None:
        self.mod, self.function, self.weights = mod, function, Weights(function)
        weights = self.weights
        given = [relax.Var("weight", ty) for ty in weights.types] if weights.packed else weights.parameters
        self.variables: dict[Slot, relax.Var] = dict(enumerate(given))
        lifted = _Lifter(mod, weights, self.variables).visit_expr(self._function(given, function.body))
        self.body = relax.analysis.remove_all_unused(lifted).body
        read = set(relax.analysis.free_vars(self.body))
        self.reads = [slot for slot, var in self.variables.items() if var in read]

    def taking(self, layout: list[Slot]) -> relax.Function:
        """Return the function with these slots in place of its weights."""
        variables = [self._variable(slot) for slot in layout]
        if not self.weights.packed:
            return self._function(variables, self.body)
        packed = relax.Var(self.weights.parameters[0].name, relax.TupleType([var.ty for var in variables]))
        fields = [relax.VarBinding(var, relax.TupleGetItem(packed, i)) for i, var in enumerate(variables)]
        return self._function([packed], relax.SeqExpr([relax.BindingBlock(fields), *self.body.blocks], self.body.body))

    def _variable(self, slot: Slot) -> relax.Var:
        if isinstance(slot, int) or slot in self.variables:
            return self.variables[slot]
        return relax.Var("unused", slot.types(self.mod)[slot.result])

    def _function(self, weights: list[relax.Var], body: Expr) -> relax.Function:
        old = self.function
        return relax.Function([*self.weights.inputs, *weights], body, old.ret_ty, old.is_pure, old.attrs)


def groups_of(mod: tvm.IRModule) -> list[dict[str, Lifted]]:
    """Return the functions that share each layout, by name."""
    groups: dict[Any, dict[str, Lifted]] = {}
    free = free_signatures(mod)
    for name, function in weighted_functions(mod).items():
        lifted = Lifted(mod, function)
        signature = tuple(str(_portable(ty)) for ty in lifted.weights.types)
        groups.setdefault(signature if name in free else name, {})[name] = lifted
    return list(groups.values())


def layout_of(group: list[Lifted], left_out: Collection[relax.GlobalVar] = ()) -> list[Slot]:
    """Return the weights in their own order, each repack where its first source was. A source stays if it is read.

    The sources of the repacks that are `left_out` are read as they lie.
    """

    def stored(slot: Slot) -> Sequence[Slot]:
        return slot.positions if isinstance(slot, Repacked) and slot.callee in left_out else [slot]

    read = dict.fromkeys(part for lifted in group for slot in lifted.reads for part in stored(slot))
    repacked = [slot for slot in read if isinstance(slot, Repacked)]
    replaced = {position for slot in repacked for position in slot.positions} - set(read)
    slots: list[Slot] = [i for i in range(len(group[0].weights.types)) if i not in replaced]
    script = cache(lambda callee: group[0].mod[callee].script())

    def order(slot: Slot) -> tuple[list[int], str, int]:
        # A callee's name depends on which matmul came first. Its text does not.
        if isinstance(slot, int):
            return [slot], "", 0
        return slot.positions, script(slot.callee), slot.result

    return sorted([*slots, *repacked], key=order)


def _portable(ty: Any) -> Any:
    """Return a type without its symbolic sizes, which only the function's inputs might define."""
    return relax.analysis.erase_to_well_defined(ty, {})


def _emit_transform(builder: relax.BlockBuilder, name: str, types: list[Any], layout: list[Slot]) -> None:
    given = relax.Var("weights", relax.TupleType(list(map(_portable, types))))
    # With no `num_input`, the VM checks the shape of every weight.
    with builder.function(name, [given]):
        weights = [builder.emit(relax.TupleGetItem(given, i)) for i in range(len(types))]
        calls: dict[Repacked, Expr] = {}

        def value(slot: Slot) -> Expr:
            if isinstance(slot, int):
                return weights[slot]
            first, results = slot._replace(result=0), slot.types(builder.get())
            if first not in calls:
                sources = [weights[source] if isinstance(source, int) else source for source in slot.sources]
                calls[first] = builder.emit(relax.call_tir(slot.callee, sources, results))
            return builder.emit(relax.TupleGetItem(calls[first], slot.result)) if len(results) > 1 else calls[first]

        builder.emit_func_output(relax.Tuple(list(map(value, layout))))
