"""Scheduling the matmuls of a module, and repacking the weights that are constant."""

import logging
from dataclasses import replace
from functools import cache
from typing import Any

import tvm
from tvm import relax, tirx

from carver import _tir, targets
from carver._api import dispatch_for, resolve_target
from carver._config import SCALAR
from carver._tir import Expr
from carver.analysis.layout import without_padding
from carver.analysis.match import Match, match
from carver.analysis.operands import Source
from carver.errors import InvalidArgument, Unsupported, _flag, _truth
from carver.policy import explanation, search
from carver.relax._calls import Site, emit_call, rewrite_calls
from carver.relax._lift import REPACK, repacked_types
from carver.relax._split import split_epilogues
from carver.relax._weights import Weights, free_signatures
from carver.schedules import program, repack
from carver.targets import Target

_log = logging.getLogger("carver")


def ScheduleMatmul(target: Any = None, *, repack: bool = True, tf32: bool = False) -> tvm.transform.Pass:
    """Schedule each matmul as it was tuned, or by the policy. Run this after `FuseTIR` and before dlight.

    `target` defaults to the current `tvm.target.Target`. With `repack`, quantized weights that are constants are
    repacked now. Those among the parameters after a function's `num_input` get a call that repacks them, which
    `LiftRepack` moves out of the function. All other weights are read as they lie. Consumers that were fused with a
    matmul but cannot be its epilogue become a function of their own. `tf32` allows float32 operands to be cut to 10
    bits of mantissa, for the tensor cores.
    """
    _flag("tf32", tf32)
    _truth("repack", repack)

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        if (given := tvm.target.Target.current() if target is None else target) is None:
            raise InvalidArgument("ScheduleMatmul has no target; give it one, or run it within `with target:`")
        row = targets._exactly_as_tvm_builds(given) if isinstance(given, tvm.target.Target) else resolve_target(given)
        return with_matmuls_scheduled(mod, row, repacks=repack, tf32=tf32)[0]

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.ScheduleMatmul")


def with_matmuls_scheduled(
    mod: tvm.IRModule, target: Target, *, repacks: bool, tf32: bool
) -> tuple[tvm.IRModule, dict[relax.GlobalVar, repack.Repack]]:
    """Also return the plan of each function that repacks."""
    mod = split_epilogues(mod)
    scheduler = _Scheduler(target, {mod[name] for name in free_signatures(mod)}, repacks=repacks, tf32=tf32)
    return rewrite_calls(mod, scheduler.change), scheduler.plans


class _Scheduler:
    def __init__(self, target: Target, free: set[relax.Function], *, repacks: bool, tf32: bool) -> None:
        self.target, self.free, self.repacks, self.tf32 = target, free, repacks, tf32
        # The layers of a model call the same few functions.
        self.match, self.program = cache(self._match), cache(self._program)
        self.weights, self.added, self.repacker = cache(self._weights), cache(_added), cache(self._repacker)
        self.plans: dict[relax.GlobalVar, repack.Repack] = {}
        self._repacked_constants: dict[tuple[Any, ...], list[Expr]] = {}

    def change(self, builder: relax.BlockBuilder, function: relax.Function, site: Site) -> Expr | None:
        if (found := self.match(site.func, site.name)) is None:
            return None
        values = site.inputs
        weights = self.weights(function)
        read = (*found.reads(found.a), *found.reads(found.b)) if self.repacks else ()
        fixed = {buffer for buffer in read if weights.is_fixed(values[buffer])}
        built = self.program(found, *(fixed >= set(found.reads(source)) for source in (found.a, found.b)))
        if built.repack is not None:
            sources = [values[source] for source in built.repack.sources]
            sources = [weights.resolve(source) if weights.position(source) is None else source for source in sources]
            values |= zip(built.repack.buffers, self._repacked(builder, built.repack, sources), strict=True)
        callee = self.added(builder, built, site.name)
        arguments = [values[parameter] for parameter in built.parameters if parameter in values]
        if not built.workspaces:
            return site.calling(callee, arguments)
        # As results that nothing reads, workspaces are planned and reused with the rest of Relax's memory.
        spaces = [site.type_of(space) for space in built.workspaces]
        result = builder.emit(relax.call_tir(callee, arguments, [*site.result_types, *spaces]))
        return site.result_of([builder.emit(result[i]) for i in range(len(site.result_types))])

    def _weights(self, function: relax.Function) -> Weights:
        # Where the repack could not be lifted it would run on every call, so there the weights count as inputs.
        return Weights(function if function in self.free else function.without_attr("num_input"))

    def _match(self, func: tirx.PrimFunc, name: str) -> Match | None:
        try:
            if (found := match(func)) is None:
                return None
            found = found.with_constants((), tf32=self.tf32)
            if search.rank(found.problem, self.target, 1)[0].instruction == SCALAR:
                reason = "; ".join(explanation.obstacles(found.problem, self.target))
                if not found.experts and _is_dense(found.a) and _is_dense(found.b):
                    raise Unsupported(reason)
                # dlight might write the weights out, and the scalar template never does.
                _log.warning("carver gives %s the scalar template: %s", name, reason)
        except Unsupported as error:
            _log.warning("carver leaves %s to dlight: %s", name, error)
            return None
        return found

    def _program(self, found: Match, a_is_constant: bool, b_is_constant: bool) -> program.Program:
        a, b = replace(found.problem.a, constant=a_is_constant), replace(found.problem.b, constant=b_is_constant)
        problem = replace(found.problem, a=a, b=b)
        return program.build(replace(found, problem=problem), dispatch_for(problem, self.target), self.target)

    def _repacker(self, builder: relax.BlockBuilder, plan: repack.Repack) -> relax.GlobalVar:
        func = _tir.fresh_copy(repack.on_device(plan, self.target)).with_attr({"tirx.is_scheduled": True, REPACK: True})
        # The builder gives functions that differ only in their names the same variable.
        return builder.add_func(func, f"carver_repack_v{repack.VERSION}")

    def _repacked(self, builder: relax.BlockBuilder, plan: repack.Repack, sources: list[Expr]) -> list[Expr]:
        self.plans[callee := self.repacker(builder, plan)] = plan
        if all(isinstance(source, tvm.ir.GenericConst) for source in sources):
            key = (callee, *sources)
            if key not in self._repacked_constants:
                arrays = {buffer: source.value.numpy() for buffer, source in zip(plan.sources, sources, strict=True)}
                self._repacked_constants[key] = [relax.const(array) for array in repack.on_host(plan, arrays)]
            return self._repacked_constants[key]
        return emit_call(builder, callee, sources, repacked_types(plan.buffers))


def _added(builder: relax.BlockBuilder, built: program.Program, name: str) -> relax.GlobalVar:
    return builder.add_func(built.func.without_attr("global_symbol"), f"carver_{name}")


def _is_dense(source: Source) -> bool:
    value = without_padding(source.value)[0]
    return isinstance(value, _tir.Load) and _tir.bits_of(value) >= 16
