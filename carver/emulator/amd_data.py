"""Vector loads and stores, and the arithmetic that TIR cannot spell, from LLVM's LangRef and AMD's ISA guides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import ir, tirx

from carver.emulator.amd_operands import Entry, Intrinsic, llvm_type
from carver.emulator.builtins import rounded_once
from carver.emulator.expressions import value_type
from carver.emulator.memory import SHARED_WINDOW
from carver.emulator.places import Evaluator, MemoryPlace
from carver.emulator.threads import Strand

_ACCESS_BYTES = (2, 4, 8, 16)


def _access(intrinsic: Intrinsic, vector: ir.Expr, pointer: ir.Expr, mask: ir.Expr) -> tuple[MemoryPlace, int]:
    """Return where a masked access starts, and its size. With no `align`, LLVM assumes that of the whole vector."""
    dtype, count = value_type(vector)
    if count == 1 or dtype.itemsize * count not in _ACCESS_BYTES:
        raise intrinsic.error(f"moves a vector of 2, 4, 8 or 16 bytes, not {vector.ty.dtype}")
    if not (isinstance(mask, tirx.Broadcast) and isinstance(mask.value, tirx.IntImm) and mask.value.value):
        raise intrinsic.error(f"is one access only if its mask is all true, not {mask}")
    is_address = isinstance(pointer, ir.Call) and pointer.op.name == "tirx.address_of"
    if not (is_address and isinstance(element := pointer.args[0], ir.TensorLoad)):
        raise intrinsic.error(f"needs the address of a buffer's element, not {pointer}")
    if not isinstance(place := intrinsic.compiler.place(element.source, element.indices), MemoryPlace):
        raise intrinsic.error(f"needs global or shared memory, and {element.source.name} is local")
    return place, dtype.itemsize * count


def _load(intrinsic: Intrinsic) -> Evaluator:
    vector, (dtype, count) = llvm_type(intrinsic.call), value_type(intrinsic.call)
    intrinsic.require(vector, "pointer", f"boolx{count}", vector)
    place, size = _access(intrinsic, intrinsic.call, *intrinsic.operands[:2])

    def load(strand: Strand) -> np.ndarray:
        offsets = place.byte_offsets(strand, strand.active(place.index(strand)))
        return strand.spread(strand.values[place.slot].read(strand, offsets, size).view(dtype).T)

    return load


def _store(intrinsic: Intrinsic) -> Evaluator:
    vector, (dtype, count) = llvm_type(intrinsic.operands[0]), value_type(intrinsic.operands[0])
    intrinsic.require("void", vector, "pointer", f"boolx{count}")
    value, (place, _) = intrinsic.value(0), _access(intrinsic, *intrinsic.operands)

    def store(strand: Strand) -> None:
        rows = np.ascontiguousarray(strand.active(value(strand)).T, dtype).view(np.uint8)
        strand.values[place.slot].write(strand, place.byte_offsets(strand, strand.active(place.index(strand))), rows)

    return store


def _permute(intrinsic: Intrinsic) -> Evaluator:
    """V_PERM_B32: selectors 0 to 3 are the second operand's bytes, and 4 to 7 the first's.

    8 to 11 spread the sign of bytes 1, 3, 5 and 7. 12 is 0x00, and anything above is 0xFF.
    """
    intrinsic.require("int32", "int32", "int32", "int32")
    high, low, selectors = map(intrinsic.value, range(3))
    dtype = value_type(intrinsic.call)[0]

    def permute(strand: Strand) -> np.ndarray:
        # Each lane has 14 bytes to choose from, and then its selectors.
        words = np.empty((strand.warp.width, 5), np.uint32)
        words[:, 0], words[:, 1], words[:, 3], words[:, 4] = low(strand), high(strand), 0xFF00, selectors(strand)
        table = words.view(np.uint8)
        table[:, 8:12] = (table[:, 1:8:2] >> 7) * 0xFF
        return table[strand.warp.lanes[:, None], np.minimum(table[:, 16:], 13)].view(dtype)[:, 0]

    return permute


def _round_to_odd(left: Any, right: Any) -> Any:
    """Add two float64 so that rounding the sum to a narrower type gives what rounding the exact sum would."""
    total = left + right
    # Knuth's two-sum gives what the sum lost.
    part = total - left
    lost = (left - (total - part)) + (right - part)
    moves = np.isfinite(total) & (lost != 0) & (total.view(np.uint64) & np.uint64(1) == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _fused_multiply_add(intrinsic: Intrinsic) -> Evaluator:
    kind, dtype = llvm_type(intrinsic.call), value_type(intrinsic.call)[0]
    intrinsic.require(kind, kind, kind, kind)
    if dtype not in (np.float16, np.float32):
        raise intrinsic.error(f"is emulated for float16 and float32, not {kind}")
    operands = [intrinsic.value(index) for index in range(3)]
    # Whatever float64 drops from a sum of float16 terms is too small to decide a tie.
    add = np.add if dtype == np.float16 else _round_to_odd

    def multiply_add(strand: Strand) -> Any:
        a, b, c = (operand(strand).astype(np.float64) for operand in operands)
        return add(a * b, c).astype(dtype)

    return multiply_add


def _function(function: Callable[..., Any], second: str | None, intrinsic: Intrinsic) -> Evaluator:
    """`second` is the type of the second operand, if that is not the first's."""
    kind = llvm_type(intrinsic.call)
    intrinsic.require(kind, kind, second or kind)
    return rounded_once(function, intrinsic.compiler, intrinsic.call, *intrinsic.operands)


def _read_first_lane(intrinsic: Intrinsic) -> Evaluator:
    kind = llvm_type(intrinsic.call)
    intrinsic.require(kind, kind)
    value, first = intrinsic.value(0), slice(1) if value_type(intrinsic.call)[1] > 1 else 0
    return lambda strand: strand.active(value(strand))[..., first][()]


def _scheduling_barrier(intrinsic: Intrinsic) -> Evaluator:
    intrinsic.require("void", "int32")
    intrinsic.immediate(0)
    return lambda strand: None


def address(space: str, intrinsic: Intrinsic) -> Evaluator:
    """Stands for LLVM's `ptrtoint`, which TVM cannot emit, of a pointer to "global" or "shared" memory."""
    is_shared = space == "shared"
    intrinsic.require("int32" if is_shared else "int64", "pointer")
    pointer, dtype = intrinsic.value(0), value_type(intrinsic.call)[0]

    def convert(strand: Strand) -> Any:
        value = pointer(strand)
        if (strays := (strand.active(value) >= SHARED_WINDOW) != is_shared).any():
            where = "not in" if is_shared else "in"
            raise strand.fault(f"takes the {space} address of something that is {where} shared memory", strays)
        return value.astype(dtype)

    return convert


ENTRIES = {
    "amdgcn.perm": Entry(_permute),
    "amdgcn.readfirstlane": Entry(_read_first_lane),
    "amdgcn.sched.barrier": Entry(_scheduling_barrier),
    "copysign": Entry(partial(_function, np.copysign, None)),
    "fake.use": Entry(lambda intrinsic: lambda strand: None),
    "fma": Entry(_fused_multiply_add),
    "ldexp": Entry(partial(_function, np.ldexp, "int32")),
    "masked.load": Entry(_load),
    "masked.store": Entry(_store),
}
