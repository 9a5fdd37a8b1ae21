"""What tilelang 0.1.16 and Triton 3 make of a problem and a tile: the instruction, the warps and the limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from math import gcd
from typing import Literal, NamedTuple

from carver._rounding import ceil_div
from carver.errors import Unsupported
from carver.formats import E4M3, FP4, HALVES, Format, _type_bits
from carver.intrinsics.catalogue import SERIES, WARPGROUP, Instruction, Scaling
from carver.problem import Operand, Problem
from carver.targets import Target

TILELANG, TRITON = COMPILERS = ("tilelang", "triton")
_BARRIER_BYTES = 1024  # also covers the alignment of the tiles

Kind = Literal["dense", "weight-only", "scaled", "microscaled"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    """A problem as one compiler sees it on one target."""

    problem: Problem
    target: Target
    compiler: str
    # Multiplied as it is; B decoded in registers; partial sums scaled; or scales that the instruction takes.
    kind: Kind
    warp_rows: tuple[Instruction, ...]  # for one warp, widest first
    block_rows: dict[int, Instruction]  # wgmma's or tcgen05's, by n
    a_bits: int  # of an element in shared memory
    b_bits: int
    group_size: int  # of k under one scale, or 0
    pipelines: bool  # the rows are aligned enough for an asynchronous copy
    tma: bool  # a further warpgroup loads by TMA

    @cached_property
    def swapped(self) -> bool:
        """Whether B is the instruction's first operand, which is the one that wgmma can read from registers."""
        return self.compiler == TILELANG and self.kind == "weight-only"


class Tiling(NamedTuple):
    row: Instruction
    warps_m: int
    warps_n: int
    block_m: int
    block_n: int
    block_k: int = 0
    stages: int = 0
    split_k: int = 1

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * self.row.lanes


def work_of(problem: Problem, target: Target, compiler: str) -> Work:
    """Raises `Unsupported` if the compiler has no matrix instruction for the problem."""
    a, b = problem.a, problem.b
    if a.dtype == b.dtype == "float32" and not problem.tf32 and not (a.narrow and b.narrow):
        raise Unsupported(f"{compiler}'s tiles multiply float32 as tf32, with 10 bits of mantissa; allow it with tf32")
    for kind, types, scaling in _readings(problem):
        warp_rows, block_rows = _rows(compiler, target, types, scaling)
        if not warp_rows and not block_rows:
            continue
        bits = (warp_rows or [*block_rows.values()])[0].bits
        if (kind != "dense" and not scaling and "tcgen05" in target.features and compiler == TILELANG) or (
            bits != 16 and "mn_major" in (a.layout, b.layout) and "wgmma" in target.features
        ):
            block_rows = {}  # Sums in tensor memory are out of reach, and wgmma transposes only 16-bit tiles.
        groups = [side.scales.group_size for side in (a, b) if side.scales and "scaled" in kind]
        codes = b.format if kind == "weight-only" else None
        b_bits = _field_bits(codes) if codes else bits
        row_bits = (problem.k or 0) * min(bits, b_bits)
        aligned = row_bits % 128 == 0
        too_long = kind == "scaled" and all(gcd(*groups) % row.k for row in (*warp_rows, *block_rows.values()))
        if too_long or (scaling and not aligned):
            continue
        return Work(
            problem=problem,
            target=target,
            compiler=compiler,
            kind=kind,
            warp_rows=warp_rows,
            block_rows=block_rows,
            a_bits=bits,
            b_bits=b_bits,
            group_size=codes.group_size if codes else gcd(*groups),
            pipelines=row_bits % 32 == 0 or target.kind == "rocm",
            tma=compiler == TILELANG and "tma" in target.features and aligned,
        )
    raise Unsupported(
        f"{compiler} has no matrix instruction for {a} x {b} on {target.name} ({target.arch}); "
        "give both operands a type that it multiplies there, or build the kernel with carver.compile"
    )


def _field_bits(codes: Format) -> int:
    """Codes do not straddle bytes."""
    return 1 << (codes.bits - 1).bit_length() if codes.decoder in ("integer", "table") else _type_bits(codes.decoder)


def _element(operand: Operand) -> str:
    return operand.narrow.element if operand.narrow else operand.dtype


def _readings(problem: Problem) -> Iterator[tuple[Kind, tuple[str, str], Scaling | None]]:
    """Yield the ways to multiply the operands, fastest first."""
    a, b = problem.a, problem.b
    if a.scales and b.scales and (a.scales.dtype, a.scales.group_size) == (b.scales.dtype, b.scales.group_size):
        yield "microscaled", (_element(a), _element(b)), Scaling(a.scales.dtype, a.scales.group_size)
    if b.format and a.dtype in HALVES and not (a.narrow and b.narrow):
        yield "weight-only", (a.dtype, b.dtype), None
    for types, folded in (((_element(a), _element(b)), False), ((a.dtype, b.dtype), True)):
        groups = [side.scales.group_size for side in (a, b) if side.scales and not (folded and side.scales.folded)]
        if all(group * _type_bits(types[0]) % 256 == 0 for group in groups):
            yield "scaled" if groups else "weight-only" if folded and b.format else "dense", types, None


@cache
def _rows(
    compiler: str, target: Target, types: tuple[str, str], scaling: Scaling | None
) -> tuple[tuple[Instruction, ...], dict[int, Instruction]]:
    usable = [
        rows
        for rows in SERIES.values()
        if (rows[0].a_dtype, rows[0].b_dtype) == types
        and rows[0].scaling == scaling
        and rows[0].feature in target.features
        and rows[0].blocks == 1
        and (_tilelang_has if compiler == TILELANG else _triton_has)(rows[0])
    ]
    # Of instructions that differ only in k, tilelang takes the shortest and Triton the longest.
    usable.sort(key=lambda rows: rows[0].k, reverse=compiler == TILELANG)
    by_width = {rows[0].m: rows[0] for rows in usable if not rows[0].asynchronous}
    block_rows = {row.n: row for rows in usable if rows[0].asynchronous for row in rows}
    return tuple(row for _, row in sorted(by_width.items(), reverse=True)), block_rows


def _tilelang_has(row: Instruction) -> bool:
    if row.scaling:
        if row.asynchronous:
            return "float8" in row.a_dtype and "float8" in row.b_dtype
        return (row.a_dtype, row.scaling.dtype) == (FP4, E4M3)
    if row.llvm:
        lacks = row.feature == "gfx1250" or row.bits == 64 or row.a_dtype == "uint8"
        lacks |= row.feature == "rdna4" and "float8" in row.a_dtype
        return row.m == 16 and row.a_dtype == row.b_dtype and not lacks
    if row.bits == 32 and row.asynchronous:  # It gives wgmma only a type of its own, and not float32.
        return False
    return row.a_dtype == row.b_dtype or row.sum_dtype == "float32"


def _triton_has(row: Instruction) -> bool:
    return "uint8" not in (row.a_dtype, row.b_dtype) and "float6" not in row.a_dtype + row.b_dtype


def arrange(work: Work, block_m: int, block_n: int, threads: int) -> Tiling | None:
    """Return the instruction and the grid of warps that the compiler picks, or None if they do not cover the tile."""
    warps = threads // work.target.lanes
    rows, columns = (block_n, block_m) if work.swapped else (block_m, block_n)
    any_wide = next(iter(work.block_rows.values()), None)
    wide = any_wide is not None and rows >= 64 and warps % 4 == 0
    if any_wide and wide and any_wide.accumulator == "tensor":
        row = work.block_rows.get(min(columns, 256))
        return Tiling(row, 4, warps // 4, block_m, block_n) if row and warps <= 8 else None
    warp_row = next((row for row in work.warp_rows if row.m <= min(rows, 2 * columns if row.n == 8 else columns)), None)
    if not wide and warp_row is None:
        return None
    least_m, least_n = (warp_row.m, warp_row.n) if warp_row and not wide else (16, 8)
    grids = [
        (down, warps // down)
        for down in range(4 if wide else 1, warps + 1, 4 if wide else 1)
        if warps % down == 0 and rows % (down * least_m) == 0 and columns % (warps // down * least_n) == 0
    ]
    if not grids:
        return None
    if work.swapped or (wide and work.compiler == TRITON):
        down, across = grids[-1]
        # If several warpgroups have several instructions each, tilelang deals the rows of wgmma's first operand to
        # them in one order and those of the sums in another.
        if work.swapped and wide and 4 < down < rows // 16:
            return None
    elif work.compiler == TILELANG:  # GemmWarpPolicy.Square: a warp's instructions have the tile's proportions.
        down, across = min(grids, key=lambda grid: abs(grid[1] * least_n / (grid[0] * least_m) - 1))
    else:
        down, across = min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])
    width = columns // across
    row = work.block_rows.get(min(width, 256)) if wide else warp_row
    # tilelang miscomputes a warp's tile that is an odd multiple of 8 wide.
    if row is None or (width > 8 and width % 16):
        return None
    # Where B's rows run along n, no warpgroup may start within one of the swizzle's runs.
    if wide and work.compiler == TILELANG and work.problem.b.layout == "mn_major" and width % gcd(columns, 64):
        return None
    return Tiling(row, *((across, down) if work.swapped else (down, across)), block_m, block_n)


def slots(work: Work, tiling: Tiling) -> int:
    """Triton counts the step that is in registers as a stage, unless it is read or copied asynchronously."""
    in_registers = work.compiler == TRITON and not tiling.row.asynchronous and not _pads(work)
    return max(1, tiling.stages - in_registers)


def _pads(work: Work) -> bool:
    """Whether Triton copies straight into an LDS, whose rows it then pads."""
    return work.compiler == TRITON and not work.target.features.isdisjoint(("cdna4", "gfx1250"))


def cannot_pad_words(work: Work) -> bool:
    """Whether tilelang's HIP generator fails on a copy of four integer bytes a thread that passes a tensor's edge."""
    on_amd = work.compiler == TILELANG and work.target.kind == "rocm"
    return on_amd and (work.kind == "weight-only" or work.warp_rows[0].sum_dtype == "int32")


def slot_bytes(work: Work, tiling: Tiling) -> int:
    return (tiling.block_m * work.a_bits + tiling.block_n * work.b_bits) * tiling.block_k // 8


def shared_bytes(work: Work, tiling: Tiling) -> int:
    """The output leaves through the memory of the ring, except where that ring is the kernel's own."""
    rows, slot = tiling.block_m + tiling.block_n, slot_bytes(work, tiling)
    if work.kind != "dense":
        slot += 4 * rows * ceil_div(tiling.block_k, work.group_size or tiling.block_k)
    ring = slots(work, tiling) * (slot + _pads(work) * slot // 8)
    if work.compiler == TRITON and work.kind == "weight-only":  # It changes the layout of the decoded tile there.
        ring += 2 * tiling.block_n * tiling.block_k
    out_bits = _type_bits(work.problem.out_dtype)
    output = tiling.block_m * tiling.block_n * out_bits // 8 * (work.target.kind == "cuda" or work.swapped)
    return max(ring, output) + _BARRIER_BYTES * ("tma" in work.target.features)


def registers(work: Work, tiling: Tiling) -> int:
    """Estimate those of a thread: its sums, its fragments, the copies that pass through it, and addresses."""
    row, threads = tiling.row, tiling.threads
    sums = tiling.block_m * tiling.block_n * _type_bits(row.sum_dtype) // 32 // threads
    held = 32 + sums * (2 if work.kind == "scaled" else 1)
    if not row.asynchronous:
        held += (tiling.block_m // tiling.warps_m + tiling.block_n // tiling.warps_n) * 16 // row.lanes
    if work.kind == "weight-only":
        held += tiling.block_n // tiling.warps_n * tiling.block_k // 2 // row.lanes
    if not work.tma:  # A pointer for each 16 bytes; on AMD, the bytes too.
        held += slot_bytes(work, tiling) // 16 // threads * (5 if row.llvm else 2)
    return held


def most_registers(work: Work, tiling: Tiling) -> int:
    target = work.target
    if work.tma:  # The loading warpgroup keeps 24.
        return min(240, (target.registers_per_sm - 1024 - 24 * WARPGROUP) // tiling.threads // 8 * 8)
    return min(target.most_registers, target.registers_per_sm // tiling.threads)


def blocks_per_sm(work: Work, tiling: Tiling) -> int:
    target = work.target
    if work.tma or tiling.row.accumulator == "tensor":  # setmaxnreg makes ptxas give a block all the registers.
        return 1
    reserved = target.reserved_shared_bytes
    return max(
        1,
        min(
            (target.shared_bytes + reserved) // (shared_bytes(work, tiling) + reserved),
            target.registers_per_sm // (registers(work, tiling) * tiling.threads),
            target.threads_per_sm // tiling.threads,
        ),
    )


def violations(work: Work, tiling: Tiling) -> Iterator[str]:
    """Yield each reason why the compiler cannot build or launch this."""
    row, block_k = tiling.row, tiling.block_k
    if block_k % row.k:
        yield f"block_k={block_k} is not a multiple of the instruction's k={row.k}"
    if work.compiler == TILELANG and tiling.stages > 1 and not work.pipelines:
        yield "cp.async needs rows of whole 4 bytes, so the loop cannot be pipelined; use num_stages=0"
    if work.tma and tiling.threads % WARPGROUP:
        yield f"setmaxnreg, which tilelang emits, needs whole warpgroups, and threads={tiling.threads}"
    # ptxas fits each instruction within the registers that a thread starts with, before any setmaxnreg.
    starting = work.target.registers_per_sm // (tiling.threads + WARPGROUP)
    if work.tma and row.family == "wgmma" and row.n // 2 + 32 > starting:
        yield f"{tiling.threads} threads start with too few registers for an instruction of {row.n} columns"
    byte_tiles = (tiling.block_m * work.a_bits * (work.a_bits == 8), tiling.block_n * work.b_bits)
    if cannot_pad_words(work) and any(bits * block_k == 32 * tiling.threads for bits in byte_tiles):
        yield "each thread would copy four integer bytes, which tilelang cannot pad for AMD; change block_k or threads"
    if work.kind == "scaled" and work.group_size % block_k:
        yield f"block_k={block_k} does not divide the {work.group_size} elements that share a scale"
    if work.kind == "microscaled" and (tiling.block_m % 128 or tiling.block_n % 128 or block_k % 128):
        yield "an instruction reads its scales in tiles of 128 x 128, which the block's sides must be multiples of"
    if work.compiler == TILELANG and row.accumulator == "tensor" and row.scaling:
        if (tiling.block_m, block_k) != (128, 128):
            yield "T.gemm_blockscaled takes one word of scales for each of 128 rows, so block_m and block_k are 128"
    elif work.compiler == TILELANG and row.scaling and tiling.threads > WARPGROUP:
        yield "tilelang adds as many threads again to load the scales, which leaves too few registers; use 128 threads"
    if tiling.split_k > 1 and (row.accumulator == "tensor" or "scaled" in work.kind):
        yield "only a kernel that has no scaled sums, and keeps them in registers, splits k"
    if row.accumulator == "tensor" and (columns := tensor_columns(work, tiling)) > work.target.tensor_columns:
        yield f"needs {columns} columns of tensor memory, {work.target.name} has {work.target.tensor_columns}"
    if (needed := shared_bytes(work, tiling)) > work.target.shared_bytes:
        yield f"needs {needed} B of shared memory, {work.target.name} has {work.target.shared_bytes}; lower stages"


def tensor_columns(work: Work, tiling: Tiling) -> int:
    return ceil_div(tiling.block_m, 128) * tiling.block_n + 64 * (work.kind == "microscaled")
