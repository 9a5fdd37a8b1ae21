"""`FuseTIR` for functions that spell one shape differently: TE's sizes are int32, and those of Relax int64."""

import tvm
from tvm import relax, tirx

from carver._tir import Buffer, Expr, Var, constant, dtype_of, substitute
from carver.relax._calls import Site, site_of


def fuse_tir() -> tvm.transform.Pass:
    """Return `FuseTIR`, which needs the buffers that stand for one value to have the same type."""

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        groups = [f for f in mod.functions.values() if isinstance(f, relax.Function) and "Primitive" in f.attrs]
        calls = [_calls(mod, group) for group in groups]
        if any(map(_disagree, calls)):
            mod = mod.clone()
            for site in {site.name: site for group in calls for site in group.values()}.values():
                mod[site.call.args[0]] = _as_relax_spells_it(site.func)
        return relax.transform.FuseTIR()(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.FuseTIR")


def _calls(mod: tvm.IRModule, function: relax.Function) -> dict[Expr, Site]:
    bindings = (binding for block in function.body.blocks for binding in block.bindings)
    return {binding.var: site for binding in bindings if (site := site_of(mod, binding.value)) is not None}


def _disagree(calls: dict[Expr, Site]) -> bool:
    spellings: dict[Expr, object] = {}
    return any(
        spellings.setdefault(value, spelling := _spelling(buffer)) != spelling
        for result, site in calls.items()
        for buffer, value in zip(site.func.params, [*site.arguments, result], strict=False)
        if tirx.is_buffer_var(buffer)
    )


def _spelling(buffer: Buffer) -> tuple[list[str], bool]:
    return list(map(dtype_of, buffer.shape)), buffer.ty.layout is None


def _as_relax_spells_it(func: tirx.PrimFunc) -> tirx.PrimFunc:
    compact = [x for x in func.params if tirx.is_buffer_var(x) and not x.strides and constant(x.elem_offset) == 0]
    odd = [x for x in compact if _spelling(x) != (["int64"] * len(x.shape), True)]
    narrow = (size for x in odd for size in x.shape if isinstance(size, Var) and dtype_of(size) != "int64")
    sizes = {size: Var(size.name, "int64") for size in narrow}

    def widened(buffer: Buffer) -> Buffer:
        shape = [sizes[size] if size in sizes else substitute(size, sizes).astype("int64") for size in buffer.shape]
        return tirx.decl_buffer(shape, dtype_of(buffer), buffer.name, layout=None)

    buffers = {buffer: widened(buffer) for buffer in odd}
    parameters = [(buffers | sizes).get(parameter, parameter) for parameter in func.params]
    return tirx.PrimFunc(parameters, substitute(substitute(func.body, buffers), sizes), attrs=func.attrs)
