"""Splitting off the consumers that `FuseOps` attached to a matmul and that no kernel can take as an epilogue."""

from functools import cache
from typing import NamedTuple

import tvm
from tvm import relax, tirx

from carver._tir import Buffer, Expr, Var, constant, uses
from carver.analysis.blocks import read_blocks
from carver.analysis.limits import may_hold_a_sum
from carver.analysis.match import match
from carver.errors import Unsupported
from carver.relax._calls import Site, emit_call, rewrite_calls
from carver.relax._statements import function_of, needed_for, statements_of, written_by


class _Part(NamedTuple):
    func: tirx.PrimFunc
    inputs: list[Var]  # as the whole function names them
    outputs: list[Buffer]


def split_epilogues(mod: tvm.IRModule) -> tvm.IRModule:
    """Call each function that the analysis refuses as two, if it accepts the first: the matmul, then the rest."""
    parts_of = cache(_parts)

    def change(builder: relax.BlockBuilder, _: relax.Function, site: Site) -> Expr | None:
        if (parts := parts_of(site.func, len(site.arguments))) is None:
            return None
        values = site.inputs
        for part, name in zip(parts, (site.name, f"rest_of_{site.name}"), strict=True):
            arguments, types = [values[parameter] for parameter in part.inputs], list(map(site.type_of, part.outputs))
            results = emit_call(builder, builder.add_func(part.func, name), arguments, types)
            values |= zip(part.outputs, results, strict=True)
        return site.result_of([values[parameter] for parameter in site.outputs])

    return rewrite_calls(mod, change)


def _is_matmul(func: tirx.PrimFunc) -> bool | None:
    """Return None for a matmul that the analysis refuses."""
    try:
        return match(func) is not None
    except Unsupported:
        return None


def _parts(func: tirx.PrimFunc, input_count: int) -> tuple[_Part, _Part] | None:
    """Cut at the last buffer that leaves a matmul before it and none after it."""
    try:
        if not may_hold_a_sum(func) or _is_matmul(func) is not None:
            return None
    except Unsupported:  # It is too large to take apart.
        return None
    statements, blocks = statements_of(func), read_blocks(func)
    written = written_by(statements)
    if not len(statements) == len(blocks) == len(written) or any(b is None or b.store is None for b in blocks):
        return None
    inputs, outputs = list(func.params[:input_count]), list(func.params[input_count:])

    def part(given: list[Buffer], results: list[Buffer]) -> _Part | None:
        body = needed_for(statements, results, given)
        # An argument that is not read may still define a size.
        kept = [p for p in inputs if not tirx.is_buffer_var(p) or None in map(constant, p.shape) or uses(body, p)]
        made = function_of([*kept, *given, *results], body, func.attrs) if body else None
        return None if made is None else _Part(made, [*kept, *given], results)

    for cut in reversed(written):
        first, rest = part([], [cut]), part([cut], [buffer for buffer in outputs if not buffer.same_as(cut)])
        if first and rest and _is_matmul(first.func) and _is_matmul(rest.func) is False:
            return first, rest
    return None
