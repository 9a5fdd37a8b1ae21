"""Choosing a tile program for a problem, and calling it."""

from collections.abc import Callable, Mapping
from typing import Any

import tilelang
import tilelang.language as T
import torch

from carver._rounding import ceil_div
from carver._tir import tvm_target
from carver.errors import InvalidArgument, Unsupported, _integer, _unknown
from carver.formats import E4M3, E5M2, FP4
from carver.hint import Hint
from carver.intrinsics.catalogue import CATALOGUE
from carver.policy import compiler_search, compilers
from carver.policy.compiler_configs import TILELANG_KEYS, tilelang_config
from carver.policy.compilers import TILELANG, Work
from carver.problem import Problem
from carver.targets import Target
from carver.tilelang import _dense, _scaled, _weight_only

_EXPONENT_BITS = {FP4: 2, E4M3: 4, E5M2: 5}


def program(problem: Problem, target: Target, config: Any, *, split_k: bool, offset: int, signed: bool) -> Any:
    if not isinstance(problem, Problem):
        raise InvalidArgument(
            f"a ready kernel has its own layouts, so it is made from a carver.Problem, not a {type(problem).__name__}"
        )
    work = compilers.work_of(problem, target, TILELANG)
    if obstacle := _obstacle(work):
        raise Unsupported(f"no ready tilelang kernel {obstacle}; use carver.tilelang.configs with your own kernel")
    if config is None:
        (hint,) = compiler_search.rank(problem, target, TILELANG, 1, split_k=split_k)
    else:
        hint = _checked(work, config)
    row = CATALOGUE[hint.instruction]
    fields: dict[str, Any] = {TILELANG_KEYS[key]: value for key, value in tilelang_config(hint).items()}
    row_bytes = ceil_div((problem.k or 0) * work.b_bits, 8)
    width = 1 if compilers.cannot_pad_words(work) and row_bytes % 8 == 4 else None
    tile = _dense.Tile(**fields, raster=hint.raster, staged_output=target.kind == "cuda", copy_width=width)
    m, n, k = (T.dynamic(name) if (extent := getattr(problem, name)) is None else extent for name in "mnk")
    out, unused = problem.out_dtype, {"Parts"} if tile.split_k == 1 else set()
    decode = _decoder(work, offset, signed)

    if work.kind == "weight-only" and (codes := problem.b.format):
        options: dict[str, Any] = {"group_size": codes.group_size, "group_values": codes.group_values}
        func = _weight_only.weight_only(m, n, k, tile, row.a_dtype, out, bits=work.b_bits, decode=decode, **options)
        return _without(func, unused | {*"SZ"[codes.group_values :]} | ({"Table"} if decode else set()))
    if work.kind == "microscaled":
        if row.family == "mma":
            return _scaled.nvfp4(m, n, k, tile, out)
        return _scaled.mxfp8(m, n, k, tile, row.a_dtype, row.b_dtype, out)
    types = row.a_dtype, row.b_dtype, row.sum_dtype, out
    if work.kind == "scaled":
        func = _scaled.block_scaled(m, n, k, tile, *types, problem.a.scales, problem.b.scales)
        return _without(func, {name for name, side in (("SA", problem.a), ("SB", problem.b)) if not side.scales})
    if row.accumulator == "tensor":
        return _dense.in_tensor_memory(m, n, k, tile, *types)
    return (_dense.dense if tile.split_k == 1 else _dense.split_k)(m, n, k, tile, *types)


def _obstacle(work: Work) -> str | None:
    """Return what the problem needs and the programs lack."""
    problem, a, b = work.problem, work.problem.a, work.problem.b
    if problem.batch != 1 or problem.experts:
        return "has a batch or experts"
    if 0 in (problem.m, problem.n, problem.k):
        return "has an extent of 0"
    if "mn_major" in (a.layout, b.layout) or a.windows or b.windows:
        return "reads an operand that is not rows along k"
    if problem.k is None and work.kind != "dense":
        return "has both a symbolic k and codes or scales"
    if work.a_bits >= 16:
        if a.format or a.narrow or ((a.scales or b.scales or b.narrow) and work.kind != "weight-only"):
            return f"decodes or scales both operands, which {problem} needs on {work.target.name}"
        if a.scales or (b.scales and not b.scales.folded):
            return "has both codes and scales that are no part of their format"
        if b.format and (b.format.indexed or b.format.group_values > 2):
            return "has indexed groups, or more than a scale and a zero point for each"
    if work.kind == "microscaled" and any(side.scales and side.scales.rows > 1 for side in (a, b)):
        return "gives the instruction scales that rows share"
    return None


def _checked(work: Work, config: Any) -> Hint:
    if isinstance(config, Hint):
        config = tilelang_config(config)
    if not isinstance(config, Mapping):
        raise InvalidArgument(f"a config is a carver.Hint or one of carver.tilelang.configs, got {config!r}")
    config = {"split_k": 1, **config} | ({"num_stages": 1} if config.get("num_stages") == 0 else {})
    for key, value in config.items():
        if key not in TILELANG_KEYS:
            raise _unknown("config key", key, TILELANG_KEYS)
        config[key] = _integer(key, value, 1)
    if missing := [key for key in TILELANG_KEYS if key not in config]:
        raise InvalidArgument(f"the config lacks {', '.join(missing)}")
    tiling = compiler_search.tiling_of(work, **{field: config[key] for key, field in TILELANG_KEYS.items()})
    return compiler_search.hint_of(work, tiling, 0)


def _decoder(work: Work, offset: int, signed: bool) -> _weight_only.Decode | None:
    codes = work.problem.b.format if work.kind == "weight-only" else None
    if codes is None or codes.decoder != "integer":
        if offset or signed:
            raise InvalidArgument(f"offset and signed are for integer codes, and B is {work.problem.b}")
        exponent_bits = _EXPONENT_BITS.get(codes.decoder) if codes else None
        return _weight_only.floats(work.b_bits, exponent_bits) if exponent_bits else None
    if type(offset) is not int or not 0 <= offset <= 2**codes.bits or type(signed) is not bool:
        raise InvalidArgument(f"offset is from 0 to {2**codes.bits} and signed a bool, got {offset!r} and {signed!r}")
    return _weight_only.integers(codes.bits, work.problem.a.dtype, offset=offset, signed=signed)


def _without(func: Any, names: set[str]) -> Any:
    """Drop the parameters that this problem has no use for."""
    kept = {param: func.buffer_map[param] for param in func.params if func.buffer_map[param].name not in names}
    return type(func)(list(kept), func.body, func.ret_type, kept, func.attrs)


def compiled(func: Any, target: Target) -> Callable[..., Any]:
    """Return a function that takes C, and any workspace, from torch's allocator."""
    kernel = tilelang.compile(func, target=tvm_target(target.arch, target.lanes))
    buffers = {buffer.name: buffer for buffer in (func.buffer_map[param] for param in func.params)}
    c, parts = buffers.pop("C"), buffers.pop("Parts", None)

    def run(*inputs: Any, out: Any = None) -> Any:
        if len(inputs) != len(buffers) or not all(isinstance(x, torch.Tensor) and x.dim() for x in inputs):
            raise InvalidArgument(f"the kernel takes the torch tensors {', '.join(buffers)}")
        shape, device = (len(inputs[0]), len(inputs[1])), inputs[0].device
        if out is None:
            out = torch.empty(shape, dtype=c.dtype.as_torch(), device=device)
        if out.numel() == 0:
            return out
        if parts is not None:
            inputs += (torch.empty((int(parts.shape[0]), *shape), dtype=parts.dtype.as_torch(), device=device),)
        kernel(*inputs, out)
        return out

    return run
