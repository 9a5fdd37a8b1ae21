"""Joining the functions that make a weight into the calls that read it."""

from collections.abc import Collection, Hashable
from functools import cache
from math import prod
from typing import NamedTuple

import tvm
from tvm import relax, tirx

from carver._tir import Analyzer, Buffer, Expr, Var, bits_of, constant, dtype_of, find, is_integer, substitute
from carver.analysis.blocks import read_blocks
from carver.analysis.match import Match, match
from carver.analysis.operands import Source
from carver.errors import Unsupported
from carver.relax._calls import Site, rewrite_calls
from carver.relax._effects import pinned_calls, with_sound_blocks
from carver.relax._producers import Fusion, gathered
from carver.relax._upstream import Upstream
from carver.relax._weights import Weights

# FuseOps's patterns.
_TAKES_AN_EPILOGUE = {"op_pattern": 4}
_STAYS_ALONE = {"op_pattern": 8}

_TYPICAL_SIZE = 4096  # what a symbolic size counts as when arrays are compared


def FuseDequantize() -> tvm.transform.Pass:
    """Fuse unpacking, scaling, transposes, reshapes and splits of weights into each call that uses them.

    Stock `FuseOps` leaves them apart, so the whole weight would be written out. Run this after `LegalizeOps`, and
    before `FoldConstant`, which would expand constant weights.
    """

    def transform(mod: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        fuser = _Fuser()
        for change in (fuser.into_matmul, fuser.into_other_reader):
            fuser.upstream.pinned = pinned_calls(mod)
            mod = rewrite_calls(mod, change)
        return with_sound_blocks(mod)

    return tvm.transform.module_pass(transform, opt_level=0, name="carver.FuseDequantize")


class _Fused(NamedTuple):
    callee: relax.GlobalVar
    arguments: list[int | Expr]  # a place among the values upstream, or a symbolic size


class _Fuser:
    def __init__(self) -> None:
        self.weights, self.match = cache(Weights), cache(_match)
        self.dequantizers: set[str] = set()  # the functions that are steps in making a weight
        self.upstream, self.is_stores = Upstream(lambda func: self.match(func) is not None), cache(_is_stores)
        self._fused: dict[Hashable, _Fused | None] = {}

    def into_matmul(self, builder: relax.BlockBuilder, function: relax.Function, site: Site) -> Expr | None:
        if (found := self.match(site.func)) is None:
            return None
        outline, values = self.upstream.outline(builder, site, self.weights(function).is_weight)
        if (key := (function, outline)) not in self._fused:
            self._fused[key] = self._fuse(builder, function, site, found, values)
        if (fused := self._fused[key]) is None:
            return None
        return site.calling(fused.callee, [values[x] if isinstance(x, int) else x for x in fused.arguments])

    def _fuse(
        self, builder: relax.BlockBuilder, function: relax.Function, site: Site, before: Match, values: list[Expr]
    ) -> _Fused | None:
        reads = {side: before.reads(getattr(before, side)) for side in "ba"}
        sources = {side: Fusion(builder, self.upstream, site, dict.fromkeys(reads[side], 0)).sources for side in "ba"}
        fixed = [side for side in "ba" if sources[side] and all(map(self.weights(function).is_weight, sources[side]))]
        chosen: dict[Buffer, int] = {}
        best, prefix = None, "fused"
        # Whether an activation is worth fusing depends on the weight, so that comes first.
        for side in "ab" if fixed == ["a"] else "ba":
            was, is_activation = reads[side], bool(fixed) and side not in fixed
            # Short of a packed weight, start from the nearest narrower value: the result of a quantize, say.
            is_packed = not is_activation and _decodes(sources[side].values(), was)
            only = chosen | {buffer: 0 if is_packed else bits_of(buffer) for buffer in was}
            fusion = Fusion(builder, self.upstream, site, only)
            func = fusion.function(_TAKES_AN_EPILOGUE) if fusion.has_producers(was) else None
            if func is None or (after := _match(func)) is None:
                continue
            source = getattr(after, side)
            now = after.reads(source)
            dequantizes = not is_activation and _decodes(now, was)
            # An operand is read once for each tile of the other. Computing an activation that often is slow.
            is_weight = side in fixed or (side == "b" and not fixed)
            saves_a_copy = is_weight and (_bits(now) < _bits(was) or source.matrix or source.codes)
            if dequantizes or saves_a_copy or _is_copied_along_k(source) or _width(after) < _width(before):
                chosen, before, best = only, after, (func, list(fusion.inputs))
                if dequantizes:
                    prefix = "dequantize"
                    self.dequantizers |= fusion.producers
        if best is None:
            return None
        places = {value: place for place, value in enumerate(values)}
        return _Fused(builder.add_func(best[0], f"{prefix}_{site.name}"), [places.get(x, x) for x in best[1]])

    def into_other_reader(self, builder: relax.BlockBuilder, _: relax.Function, site: Site) -> Expr | None:
        """Have an embedding, and whatever shares a weight with a matmul, decode only the elements that it reads."""
        if not self.is_stores(site.func):
            return None
        tables = gathered(site.func) if self.upstream.is_elementwise(site.func) else set()
        only: dict[Buffer, int] = {}
        for parameter, argument in site.inputs.items():
            producer = Fusion.producer_of(builder, argument)
            if producer is not None and (parameter in tables or producer.name in self.dequantizers):
                sources = Fusion(builder, self.upstream, site, {parameter: 0}).sources
                only |= {parameter: 0} if _decodes(sources.values(), [parameter]) else {}
        if not only or self.match(site.func) is not None:
            return None
        fusion = Fusion(builder, self.upstream, site, only)
        if (func := fusion.function(_STAYS_ALONE if tables else {})) is None:
            return None
        callee = builder.add_func(func, f"dequantize_{site.name}")
        if not tables:
            self.dequantizers.add(callee.name_hint)
        return site.calling(callee, list(fusion.inputs))


def _match(func: tirx.PrimFunc) -> Match | None:
    try:
        return match(func)
    except Unsupported:
        return None  # `ScheduleMatmul` reports it.


def _is_stores(func: tirx.PrimFunc) -> bool:
    return all(block is not None and block.store is not None for block in read_blocks(func))


def _is_copied_along_k(source: Source) -> bool:
    if source.elements:
        return source.elements.matrix is not None
    return source.matrix is not None and not source.transposed and not source.codes


def _width(found: Match) -> int:
    """Return the bits of the narrowest instruction that could take both operands."""
    a, b = found.a.value, found.b.value
    return 8 if found.a.elements else bits_of(a) if dtype_of(a) == dtype_of(b) else max(32, bits_of(a), bits_of(b))


def _decodes(sources: Collection[Buffer], results: Collection[Buffer]) -> bool:
    """Whether the bulk of the sources is integers or narrow floats, which `results` expand or turn into wide floats."""
    bulk = max(sources, key=lambda buffer: _bits([buffer]), default=None)
    if bulk is None or not _may_be_codes(bulk):
        return False
    return _bits(sources) < _bits(results) or not _may_be_codes(max(results, key=lambda buffer: _bits([buffer])))


def _may_be_codes(buffer: Buffer) -> bool:
    return is_integer(buffer) or bits_of(buffer) < 16


def _bits(buffers: Collection[Buffer]) -> int:
    def typical(size: Expr) -> int:
        known = substitute(size, dict.fromkeys(find(size, Var), _TYPICAL_SIZE))
        return constant(Analyzer().simplify(known)) or 1

    return sum(prod(map(typical, buffer.shape)) * bits_of(buffer) for buffer in buffers)
