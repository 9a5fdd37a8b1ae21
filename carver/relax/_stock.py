"""TVM's own passes, steered round their faults."""

import logging
import math

import numpy as np
import tvm
from tvm import relax, s_tir, tirx
from tvm.s_tir import dlight

from carver._tir import Expr, Load, SBlock, bits_of, constant, dtype_of, find, has_threads, rewrite
from carver.errors import Unsupported
from carver.relax._assumptions import suits
from carver.relax._attention import legalize_attention
from carver.relax._axes import misdescriptions, with_true_axes
from carver.relax._repairs import after_rules, before_rules
from carver.relax._upstream import definition
from carver.schedules.codegen import for_codegen, identifier
from carver.targets import Target

_log = logging.getLogger("carver")
# dlight's rules assert what they should test: GEMV fails on the row sums of a scaled matrix.
_FAILURES = AssertionError, AttributeError, LookupError, RuntimeError, ValueError, s_tir.ScheduleError, Unsupported
_STATIC_SHARED_BYTES = 48 * 1024  # CUDA gives more only to a buffer that is allocated at the launch


def legalize() -> tvm.transform.Pass:
    """Return `LegalizeOps`, but with a `dequantize` that keeps the fractions of 8-bit floats: TVM's casts to int32."""
    attentions = dict.fromkeys(("relax.nn.attention", "relax.nn.attention_bias"), legalize_attention)
    return relax.transform.LegalizeOps({"relax.dequantize": _dequantize, "relax.take": _take, **attentions})


def _take(builder: relax.BlockBuilder, call: relax.Call) -> Expr:
    """The importer of PyTorch's graphs writes `x[:, -1]` as a `take` at -1, which would read out of bounds."""
    index, attributes = definition(builder, call.args[1])[0], call.attrs
    if attributes.mode == "fast" and isinstance(index, tvm.ir.GenericConst) and (index.value.numpy() < 0).any():
        call = relax.op.take(*call.args, attributes.axis, mode="wrap")
    return call.op.get_attr("FLegalize")(builder, call)


def _dequantize(builder: relax.BlockBuilder, call: relax.Call) -> Expr:
    data, dtype = call.args[0], str(call.attrs.out_dtype)
    if not _is_narrow_float(data):
        return call.op.get_attr("FLegalize")(builder, call)
    after_axis = list(range(1, data.ty.ndim - int(call.attrs.axis) % max(1, data.ty.ndim)))

    def along_axis(value: Expr) -> Expr:
        wide = value.astype("float32")
        return relax.op.expand_dims(wide, after_axis) if value.ty.ndim == 1 and after_axis else wide

    scale, zero_point = map(along_axis, call.args[1:])
    result = (data.astype("float32") - zero_point) * scale
    largest = float(np.finfo(dtype).max)
    return result if dtype == "float32" else relax.op.clip(result, -largest, largest).astype(dtype)


def fold_constants() -> tvm.transform.Pass:
    """Return `FoldConstant`, less the functions of narrow floats: it runs on the CPU, where TVM misreads those."""

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        hidden = {name: func for name, func in _functions(mod).items() if _has_narrow_floats(func)}
        folded = relax.transform.FoldConstant()(_with(mod, {name: relax.ExternFunc(name.name_hint) for name in hidden}))
        return _with(folded, hidden)

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.FoldConstant")


def schedule_the_rest(target: Target) -> tvm.transform.Pass:
    """Return dlight's default rules, with the repairs for code generation that carver's own kernels get."""
    gpu = dlight.gpu
    kinds = gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.GeneralReduction, gpu.Fallback

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        left = [name for name, func in _functions(mod).items() if not func.attrs.get("tirx.is_scheduled", False)]
        rules = [_Declining(kind(), target) for kind in kinds]
        mod = dlight.ApplyDefaultSchedule(*rules)(_with(mod, {name: _prepared(name, mod[name]) for name in left}))
        for name in (name for name in left if mod[name] in rules[-1].failed or _is_stranded(mod[name])):
            raise Unsupported(f"neither carver nor dlight can schedule {name.name_hint!r}; split it, or schedule it")
        repaired = {name: _repaired(mod[name], target) for name in left}
        return _with_plain_names(_with(mod, repaired), target)

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.ScheduleTheRest")


def _prepared(name: relax.GlobalVar, func: tirx.PrimFunc) -> tirx.PrimFunc:
    if _is_stranded(func):
        func = with_true_axes(func)
        for reason in misdescriptions(func):
            raise Unsupported(f"in {name.name_hint!r}, {reason}; correct its axes, or schedule the function")
    return before_rules(func)


def _is_stranded(func: tirx.PrimFunc) -> bool:
    """Whether its blocks have no schedule. TVM would build it as host code that reads the GPU's pointers."""
    if has_threads(func) or any(key in func.attrs for key in ("tirx.is_scheduled", "tirx.is_host_func", "target")):
        return False
    return any(block.iter_vars for block in find(func.body, SBlock))


class _Declining(dlight.ScheduleRule):
    """A rule that leaves a function to the next one where it would raise, or give a wrong or unbuildable kernel."""

    def __init__(self, rule: dlight.ScheduleRule, target: Target) -> None:
        self.rule, self.target = rule, target
        self.failed: set[tirx.PrimFunc] = set()

    def apply(self, func: tirx.PrimFunc, target: tvm.target.Target, tunable: bool) -> s_tir.Schedule | None:
        try:
            schedule = self.rule.apply(func, target, tunable)
            if schedule is None or isinstance(self.rule, dlight.gpu.Fallback):
                return schedule
            if not suits(self.rule, func):
                return None
            _check_kernels(_repaired(schedule.mod["main"], self.target), self.target, target)
        except _FAILURES as error:
            self.failed.add(func)
            _log.info("dlight's %s failed, so its next rule is tried: %r", type(self.rule).__name__, error)
            return None
        return schedule


def _repaired(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    return for_codegen(after_rules(func), target, users_loops=True)


def _check_kernels(func: tirx.PrimFunc, row: Target, target: tvm.target.Target) -> None:
    """Lower a scheduled function on trial. TVM sums over threads only some reductions, and raises on the rest."""
    launched = [loop for loop in find(func.body, tirx.For) if loop.thread_binding is not None]
    if set(find(func.body, tirx.BufferStore)) - set(find(launched, tirx.BufferStore)):
        raise Unsupported("a block is left to the host")
    mod = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    bound = tirx.transform.BindTarget(target.with_host(target.host or "llvm"))(mod)
    for kernel in _functions(tirx.get_tir_pipeline("default")[0](bound)).values():
        shared = [node.buffer for node in find(kernel.body, tirx.AllocBuffer) if node.buffer.scope() == "shared"]
        sizes = (math.prod(constant(size) or math.inf for size in x.shape) * bits_of(x) / 8 for x in shared)
        if sum(sizes) > (_STATIC_SHARED_BYTES if row.kind == "cuda" else row.shared_bytes):
            raise Unsupported("its shared memory is too large, or of no constant size")


def _functions(mod: tvm.IRModule) -> dict[relax.GlobalVar, tirx.PrimFunc]:
    return {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}


def _with(mod: tvm.IRModule, functions: dict[relax.GlobalVar, tvm.ir.BaseFunc]) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in functions.items():
        mod[name] = func
    return mod


def _with_plain_names(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    """Rename the functions whose names are no identifiers: their kernels are named after them."""
    taken, renamed = {name.name_hint for name in mod.get_global_vars()}, {}
    for name, func in _functions(mod).items():
        is_public, own = "global_symbol" in func.attrs, str(func.attrs.get("global_symbol", name.name_hint))
        if (plain := identifier(own)) != own and (target.kind == "cuda" or not is_public):
            while plain in taken:
                plain += "_"
            taken.add(plain)
            if is_public:
                _log.warning("carver exports %r as %s: CUDA needs an identifier", own, plain)
                mod[name] = func = func.with_attr("global_symbol", plain)
            renamed[name] = relax.BlockBuilder().add_func(func, plain)  # Only a builder gives a name its type.
    if not renamed:
        return mod
    functions = {
        renamed.get(name, name): rewrite(func, relax.GlobalVar, lambda callee: renamed.get(callee, callee))
        for name, func in mod.functions_items()
    }
    return tvm.IRModule(functions, mod.attrs, mod.global_infos)


def _has_narrow_floats(func: tirx.PrimFunc) -> bool:
    return any(map(_is_narrow_float, find(func.body, (Load, tirx.Cast))))


def _is_narrow_float(value: Expr) -> bool:
    return "float" in dtype_of(value) and bits_of(value) < 16
