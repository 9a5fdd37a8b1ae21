"""The calls whose work must stay where it is. A fused producer reads its arguments when its reader runs."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import relax

from carver._tir import Expr
from carver.relax._calls import is_call_tir
from carver.relax._weights import Weights


def pinned_calls(mod: tvm.IRModule) -> set[Expr]:
    """Return the calls whose result is read after something may have overwritten it, or what it is made from."""
    return {call for f in mod.functions.values() if isinstance(f, relax.Function) for call in _pinned(f)}


def _pinned(function: relax.Function) -> Iterator[Expr]:
    bindings = [binding for block in _blocks(function.body) for binding in block.bindings]
    if not any(_may_write(binding.value) for binding in bindings):
        return
    weights, effects = Weights(function), 0
    made: dict[Expr, tuple[Expr, int]] = {}  # for each name of a result, its call and the effects before that
    written = {weights.resolve(var) for x in bindings if _may_write(x.value) for var in _reads(x.value)}
    fixed: set[Expr] = set()  # calls that read only weights, or the results of such calls

    def is_fixed(var: Expr) -> bool:
        return weights.resolve(var) not in written and (weights.is_weight(var) or weights.resolve(var) in fixed)

    for binding in bindings:
        value, reads = binding.value, _reads(binding.value)
        for call, before in (made[var] for var in reads if var in made):
            if before < effects and (call not in fixed or call in written):
                yield call
        if is_call_tir(value):
            made[binding.var] = value, effects
            fixed |= {value} if all(map(is_fixed, reads)) else set()
        elif isinstance(value, relax.Var | relax.TupleGetItem) and reads and reads[0] in made:
            made[binding.var] = made[reads[0]]
        effects += _may_write(value)


def with_sound_blocks(mod: tvm.IRModule) -> tvm.IRModule:
    """Draw the dataflow blocks again if a fused call reads a variable that is private to an earlier one."""
    blocks = (block for f in mod.functions.values() if isinstance(f, relax.Function) for block in _blocks(f.body))
    if not any(map(_reads_anothers_variable, blocks)):
        return mod
    return relax.transform.ConvertToDataflow(1)(relax.transform.ToNonDataflow()(mod))


def _reads_anothers_variable(block: Any) -> bool:
    own = {binding.var for binding in block.bindings}
    calls = (binding.value for binding in block.bindings if is_call_tir(binding.value))
    return any(isinstance(x, relax.DataflowVar) and x not in own for call in calls for x in call.args[1].fields)


def _blocks(body: Expr) -> Iterator[Any]:
    """Yield the blocks in the order of the text, cut so that the branches of an `If` come before its result."""
    for block in body.blocks if isinstance(body, relax.SeqExpr) else ():
        bindings, start = list(block.bindings), 0
        for i, value in enumerate(binding.value for binding in bindings):
            if isinstance(value, relax.If):
                yield relax.BindingBlock(bindings[start:i])
                yield from (*_blocks(value.true_branch), *_blocks(value.false_branch))
                start = i
        yield relax.BindingBlock(bindings[start:]) if start else block


def _reads(value: Expr) -> list[Expr]:
    return [] if isinstance(value, relax.If) else list(relax.analysis.free_vars(value))


def _may_write(value: Expr) -> bool:
    """A call in place counts as pure, and so does a function of the module that makes one."""
    if not isinstance(value, relax.Call) or is_call_tir(value):
        return False
    if isinstance(value.op, relax.GlobalVar) or "inplace" in getattr(value.op, "name", ""):
        return True
    return bool(relax.analysis.contains_impure_call(value))
