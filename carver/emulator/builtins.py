"""The calls that TIR has on every target and that are more than arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import ir

from carver.emulator.barriers import block_barrier, warp_barrier
from carver.emulator.expressions import Blocking, Compiler, Semantics, value_type
from carver.emulator.places import FLOAT4, Evaluator, MemoryPlace, Place
from carver.emulator.threads import Strand
from carver.errors import Unsupported


def _first_argument(compiler: Compiler, call: ir.Call) -> Evaluator:
    return compiler.expression(call.args[0])


def _if_then_else(compiler: Compiler, call: ir.Call) -> Evaluator:
    return compiler.choice(*call.args)


def _reinterpret(compiler: Compiler, call: ir.Call) -> Evaluator:
    value, (dtype, count) = compiler.expression(call.args[0]), value_type(call)
    before = value_type(call.args[0])
    if before == (dtype, count):
        return value
    if before[1] == count and dtype == FLOAT4:
        return lambda strand: (value(strand).astype(np.uint8) & 15).view(dtype)
    if before[1] == count:
        return lambda strand: value(strand).view(dtype)

    def regroup(strand: Strand) -> Any:
        vector = np.ascontiguousarray(value(strand).reshape(before[1], -1).T).view(dtype).T
        return vector if count > 1 else Place.scalar(vector)

    return regroup


def _pointer(compiler: Compiler, buffer: ir.Var, indices: list[ir.Expr]) -> Evaluator:
    place = compiler.place(buffer, indices)
    if not isinstance(place, MemoryPlace):
        raise Unsupported(f"the emulator has no pointers into local buffer {buffer.name}; pass its elements instead")
    return lambda strand: np.uint64(strand.values[place.slot].address + place.byte_offsets(strand, place.index(strand)))


def _address_of(compiler: Compiler, call: ir.Call) -> Evaluator:
    (target,) = call.args
    if isinstance(target, ir.TensorLoad):
        return _pointer(compiler, target.source, target.indices)
    # A kernel parameter passed by value, such as a tensor map, is held as its address already.
    return compiler.expression(target)


def _buffer_data(compiler: Compiler, call: ir.Call) -> Evaluator:
    return _pointer(compiler, call.args[0], [ir.prim.IntImm("int32", 0)])


def _add_byte_offset(compiler: Compiler, call: ir.Call) -> Evaluator:
    pointer, offset = map(compiler.expression, call.args)
    return lambda strand: pointer(strand) + offset(strand).astype(np.uint64)


def _storage_sync(compiler: Compiler, call: ir.Call) -> Blocking:
    barrier = warp_barrier if call.args[0].value == "warp" else block_barrier

    def sync(strand: Strand) -> None:
        strand.wait = barrier(strand.warp).arrive(strand).wait(strand.warp)

    return Blocking([sync])


def _shuffle(source_of: Callable[[np.ndarray, Any, int], np.ndarray]) -> Semantics:
    """`source_of(lane, operand, width)` counts within a segment of `width` lanes. Outside it, a lane reads itself."""

    def semantics(compiler: Compiler, call: ir.Call) -> Evaluator:
        value, operand, width = compiler.expression(call.args[1]), compiler.expression(call.args[2]), int(call.args[3])

        def shuffle(strand: Strand) -> Any:
            lanes, values = strand.warp.lanes, value(strand)
            if values.ndim == 0 or values.shape[-1] == 1:
                return values
            within = source_of(lanes % width, operand(strand), width)
            sources = strand.active(np.where((within >= 0) & (within < width), lanes - lanes % width + within, lanes))
            absent = (sources >= lanes.size) | ~strand.active_mask().take(sources, mode="clip")
            if absent.any():
                raise strand.fault(f"shuffles from lane {sources[absent][0]}, which is not taking part", absent)
            if values.ndim == 1 and (sources == sources[0]).all():
                return values[sources[0]]
            return strand.spread(values[..., sources])

        return shuffle

    return semantics


def _active_mask(compiler: Compiler, call: ir.Call) -> Evaluator:
    integer = value_type(call)[0].type
    return lambda strand: integer(strand.active_bits() & np.iinfo(integer).max)


def rounded_once(function: Callable[..., Any], compiler: Compiler, call: ir.Call, *operands: ir.Expr) -> Evaluator:
    """Compute a function in float64. Its integer operands stay as they are."""
    values, dtype = [compiler.expression(x) for x in operands or call.args], value_type(call)[0]

    def evaluate(strand: Strand) -> Any:
        given = (value(strand) for value in values)
        return function(*(x if x.dtype.kind in "iu" else x.astype(np.float64) for x in given)).astype(dtype)

    return evaluate


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("copysign", "cosh", "fmod", "hypot", "isnan", "log10", "sinh", "tan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    "exp10": partial(np.power, 10.0),
}
BUILTINS: dict[str, Semantics] = {
    **{f"tirx.{name}": partial(rounded_once, function) for name, function in _FUNCTIONS.items()},
    "prim.if_then_else": _if_then_else,
    "prim.likely": _first_argument,
    "tirx.address_of": _address_of,
    "tirx.buffer_data": _buffer_data,
    "tirx.handle_add_byte_offset": _add_byte_offset,
    "tirx.reinterpret": _reinterpret,
    "tirx.tvm_storage_sync": _storage_sync,
    "tirx.tvm_warp_activemask": _active_mask,
    "tirx.tvm_warp_shuffle": _shuffle(lambda lane, source, width: source % width),
    "tirx.tvm_warp_shuffle_down": _shuffle(lambda lane, distance, width: lane + distance),
    "tirx.tvm_warp_shuffle_up": _shuffle(lambda lane, distance, width: lane - distance),
    "tirx.tvm_warp_shuffle_xor": _shuffle(lambda lane, bits, width: lane ^ bits),
}
