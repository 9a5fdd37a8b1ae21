"""PTX instructions that load, store and compute within a thread."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from carver.emulator import elements, memory
from carver.emulator.memory import RANK_SHIFT, SHARED_WINDOW
from carver.emulator.places import Evaluator
from carver.emulator.ptx_operands import Entry, Instruction, RegisterList
from carver.emulator.threads import Strand


def _memory_operands(instruction: Instruction, name: str) -> tuple[RegisterList, Evaluator]:
    registers = instruction.registers(name)
    instruction.allow(space=("", "global", "shared", "shared::cta", "shared::cluster"), sem=("", "weak", "volatile"))
    if instruction.modifiers["type"][1:] != str(8 * registers.dtype.itemsize):
        raise instruction.unknown("registers wider than the type")
    return registers, instruction.address("addr", instruction.modifiers["space"])


def _load(instruction: Instruction) -> Evaluator:
    """9.7.9.8: a vector is aligned to its whole size."""
    registers, pointers = _memory_operands(instruction, "d")
    size = registers.count * registers.dtype.itemsize

    def load(strand: Strand) -> None:
        registers.store(strand, strand.spread(memory.read(strand, pointers(strand), size).view(registers.dtype).T))

    return load


def _store(instruction: Instruction) -> Evaluator:
    registers, pointers = _memory_operands(instruction, "value")

    def store(strand: Strand) -> None:
        rows = np.ascontiguousarray(strand.active(registers.load(strand)).T).view(np.uint8)
        memory.write(strand, pointers(strand), rows)

    return store


def _map_address(instruction: Instruction) -> Evaluator:
    """9.7.9.23: the same offset in another block of the cluster."""
    result, addresses, ranks = instruction.registers("d"), instruction.value("a"), instruction.value("b")

    def run(strand: Strand) -> None:
        rank, blocks = ranks(strand).astype(np.uint32), len(strand.warp.block.cluster.blocks)
        if (absent := strand.active(rank) >= blocks).any():
            raise strand.fault(f"mapa names block {strand.active(rank)[absent][0]} of a cluster of {blocks}", absent)
        mapped = addresses(strand).astype(np.uint32) % (1 << RANK_SHIFT) | rank << RANK_SHIFT
        if result.dtype.itemsize == 8:
            mapped = mapped.astype(np.uint64) + np.uint64(SHARED_WINDOW)
        result.store(strand, mapped.reshape(1, -1))

    return run


def _on_words(instruction: Instruction, function: Callable[..., np.ndarray]) -> Evaluator:
    """Compile `d = function(a, b, c)`, with as many operands as there are. Each is an unsigned word in each lane."""
    result = instruction.registers("d")
    operands = [instruction.value(name) for name in "abc" if name in instruction.operands]
    word = np.dtype(f"uint{8 * result.dtype.itemsize}")

    def run(strand: Strand) -> None:
        result.store(strand, function(*[operand(strand).view(word) for operand in operands]).reshape(1, -1))

    return run


# Each function of two bits, by its truth table: bit 2 * b + c is its value.
_TWO_INPUTS: list[Callable[[Any, Any], Any]] = [
    lambda b, c: b ^ b,
    lambda b, c: ~(b | c),
    lambda b, c: ~b & c,
    lambda b, c: ~b,
    lambda b, c: b & ~c,
    lambda b, c: ~c,
    lambda b, c: b ^ c,
    lambda b, c: ~(b & c),
]


def _two_inputs(table: int) -> Callable[[Any, Any], Any]:
    if table < len(_TWO_INPUTS):
        return _TWO_INPUTS[table]
    complement = _TWO_INPUTS[15 - table]
    return lambda b, c: ~complement(b, c)


def _lop3(instruction: Instruction) -> Evaluator:
    """9.7.8.6: bit 4 * a + 2 * b + c of the table is the result."""
    if_set, if_clear = map(_two_inputs, divmod(instruction.immediate("immLut"), 16))
    return _on_words(instruction, lambda a, b, c: (a & if_set(b, c)) | (~a & if_clear(b, c)))


def _permute(instruction: Instruction) -> Evaluator:
    """9.7.9.7: each nibble of c picks a byte of b:a, and its top bit spreads that byte's sign instead."""
    instruction.allow(mode=("",))
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def permute(a: Any, b: Any, c: Any) -> np.ndarray:
        pool = np.empty((max(a.size, b.size, c.size), 2), np.uint32)
        pool[:, 0], pool[:, 1] = a, b
        signed = pool.view(np.int8)
        choices, selectors = np.concatenate([signed, signed >> 7], axis=1), c.reshape(-1, 1) >> nibbles & 15
        picked = choices.take(selectors[0], axis=1) if c.size == 1 else np.take_along_axis(choices, selectors, axis=1)
        return picked.view(np.uint32)

    return _on_words(instruction, permute)


def _dot_product(instruction: Instruction) -> Evaluator:
    """9.7.1.23: the four products of the bytes of a and b, plus c."""
    instruction.allow(atype=("u32",), btype=("u32",))
    shifts = np.arange(0, 32, 8, dtype=np.uint32)
    return _on_words(instruction, lambda a, b, c: c + sum((a >> shift & 255) * (b >> shift & 255) for shift in shifts))


def _widen_fp8(instruction: Instruction) -> Evaluator:
    """`cvt.f16x2` from a pair of 8-bit floats: each byte to the half on its own side."""
    instruction.allow(relu=("",))
    result, source, name = instruction.registers("d"), instruction.value("a"), instruction.modifiers["atype"][:4]

    def run(strand: Strand) -> None:
        halves = elements.values(source(strand).reshape(-1, 1).view(np.uint8), name).astype(np.float16)
        result.store(strand, halves.view(np.uint32).reshape(1, -1))

    return run


def _round_to_bfloat16(left: np.ndarray, right: Any) -> np.ndarray:
    """Round the exact sum of two float64 once. ml_dtypes goes through float32, which can make a tie of a near tie."""
    total = left + right
    single = total.astype(np.float32)
    bits = single.view(np.uint32)
    if np.count_nonzero(ties := bits & 0xFFFF == 0x8000):
        # Knuth's two-sum gives what the float64 sum lost.
        part = total - left
        lost = (total - single) + ((left - (total - part)) + (right - part))
        bits += np.where(ties, np.sign(lost) * np.sign(total), 0).astype(np.int32).view(np.uint32)
    return single.astype(ml_dtypes.bfloat16)


def _half_arithmetic(terms: Callable[..., tuple[np.ndarray, Any]]) -> Entry:
    """9.7.4.1 to 4. The result is the sum of two exact `terms`, rounded once."""

    def entry(instruction: Instruction) -> Evaluator:
        instruction.allow(rnd=("", "rn"), ftz=("",), sat=("",), oob=("",), relu=("",))
        is_bfloat = instruction.modifiers["type"].startswith("bf16")
        half = ml_dtypes.bfloat16 if is_bfloat else np.float16
        per_word = 2 if instruction.modifiers["type"].endswith("x2") else 1

        def compute(*words: Any) -> np.ndarray:
            left, right = terms(*[word.reshape(-1, 1).view(half).astype(np.float64) for word in words])
            # Whatever float64 drops from such a sum is too small to decide a float16 tie.
            rounded = _round_to_bfloat16(left, right) if is_bfloat else (left + right).astype(half)
            return rounded.view(f"uint{16 * per_word}")

        return _on_words(instruction, compute)

    return entry


ENTRIES: dict[str, Entry] = {
    "add_half": _half_arithmetic(lambda a, b: (a, b)),
    "cvt_f16x2_f8x2": _widen_fp8,
    "dp4a": _dot_product,
    "fma_half": _half_arithmetic(lambda a, b, c: (a * b, c)),
    "ld": _load,
    "ld_vec": _load,
    "lop3": _lop3,
    "mapa": _map_address,
    "mapa_u32": _map_address,
    "mapa_u64_raw": _map_address,
    "mapa_u64_shared": _map_address,
    "mov": lambda instruction: _on_words(instruction, lambda a: a),
    # Adding minus zero keeps the sign of a zero.
    "mul_half": _half_arithmetic(lambda a, b: (a * b, -0.0)),
    "prmt": _permute,
    "st": _store,
    "st_vec": _store,
    "sub_half": _half_arithmetic(lambda a, b: (a, -b)),
}
