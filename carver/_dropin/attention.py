"""Tiles for two products in one kernel, as in FlashAttention: (Q @ K.T) @ V, with the scores kept in registers.

Each warp has whole rows of the scores (`GemmWarpPolicy.FullRow`). The constants are estimates, fitted to no GPU.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from carver._dropin.devices import TileDevice
from carver._dropin.hints import Hint
from carver._dropin.products import Product
from carver._rounding import ceil_div, round_up
from carver.errors import Unsupported
from carver.formats import _type_bits
from carver.policy import compiler_cost, compilers
from carver.policy.compilers import Tiling, Work
from carver.policy.search import TYPICAL_EXTENT

_SIDES = (16, 32, 64, 128, 256)
_SOFTMAX_INSTRUCTIONS = 8  # for a score: the mask, the maximum, the scale, the exponential, the sum and the cast
_STEP_CLOCKS, _MEMORY_CLOCKS, _START_CLOCKS = 300, 900, 3000
_OTHER_REGISTERS = 40  # the rows' maxima and sums, and addresses


class _Kernel:
    """A tiling is that of the second product, whose k counts keys."""

    def __init__(self, first: Product, second: Product, arch: TileDevice, causal: bool) -> None:
        # Such a kernel has only T.gemm to multiply with, which takes float32 as tf32.
        self.work: Work = replace(second, problem=replace(second.problem, tf32=True)).work(arch._row())
        self.target, self.causal = self.work.target, causal
        self.queries, values, self.keys = second.problem._extents(TYPICAL_EXTENT)
        self.least_k = max(16, min(row.k for row in self.work.warp_rows))
        self.depth, self.width = (round_up(x, self.least_k) for x in (first.problem.k or 1, values))

    def tilings(self) -> Iterator[Tiling]:
        work, target = self.work, self.target
        warp_counts, stage_counts = ((4, 8), (1, 2, 3)) if target.kind == "cuda" else ((1, 2, 4, 8), (1,))
        for rows, keys, warps, stages in product(_SIDES, _SIDES[1:], warp_counts, stage_counts):
            too_long = rows >= max(2 * self.queries, 32 * warps) or keys >= max(2 * self.keys, 64)
            if rows % (16 * warps) or too_long or stages > ceil_div(self.keys, keys):
                continue
            row = work.block_rows.get(min(self.width, 256), work.warp_rows[-1])
            if row.asynchronous and rows > 16 * warps:  # tilelang cannot hand such scores from one wgmma to the next.
                continue
            tiling = Tiling(row, warps, 1, rows, self.width, keys, stages)
            fits = self.registers(tiling) <= compilers.most_registers(work, tiling)
            if fits and self.shared_bytes(tiling) <= target.shared_bytes:
                yield tiling

    def shared_bytes(self, tiling: Tiling) -> int:
        """The queries stay beside a ring of keys and values. The output leaves through the same memory."""
        elements = tiling.block_m * self.depth + tiling.stages * tiling.block_k * (self.depth + self.width)
        # Only the 16-bit instructions, and not RDNA's, leave their sums where they read an operand.
        if self.work.a_bits != 16 or tiling.row.family == "wmma":
            elements += tiling.block_m * tiling.block_k
        output = tiling.block_m * self.width * _type_bits(self.work.problem.out_dtype)
        return max(elements * self.work.a_bits, output) // 8 + self.target.reserved_shared_bytes

    def registers(self, tiling: Tiling) -> int:
        """The scores, the same as operands, the output, and the fragments and copies that pass through."""
        rows, keys, bits = tiling.block_m, tiling.block_k, self.work.a_bits
        held = rows * (keys + keys * bits // 32 + self.width) // tiling.threads + _OTHER_REGISTERS
        if not tiling.row.asynchronous:
            held += min(max(keys, self.width), 128) * 8 // self.target.lanes
        return held

    def clocks(self, tiling: Tiling) -> float:
        target, (_, warps, _, rows, _, keys, stages, *_) = self.target, tiling
        # To the tensor cores and the memories, a step is one product with K and V side by side, and A in registers.
        both = self.depth + self.width
        work = replace(self.work, problem=replace(self.work.problem, n=both), a_bits=0)
        estimate = compiler_cost.estimate(work, tiling._replace(block_n=both), TYPICAL_EXTENT)
        matrix, shared, l2 = (
            estimate.parts_us[part] * target.clock_ghz * 1e3 for part in ("tensor cores", "shared memory", "L2")
        )
        load, steps = ceil_div(estimate.blocks, target.sms), ceil_div(self.keys, keys)
        softmax = load * steps * rows * (keys * _SOFTMAX_INSTRUCTIONS + self.width) / (32 * target.schedulers)
        by_registers = 1 if work.tma else target.registers_per_sm // (self.registers(tiling) * tiling.threads)
        resident = max(1, min(load, by_registers, target.shared_bytes // self.shared_bytes(tiling)))
        waves = ceil_div(load, resident)
        # Warps that share a scheduler multiply during each other's softmax and waits.
        sharing = max(1, warps * resident / target.schedulers)
        products = max(matrix, shared)
        loop = max(products, softmax) + (min(products, softmax) + load * steps * _STEP_CLOCKS) / sharing
        loop = max(loop + waves * steps * _MEMORY_CLOCKS / resident / stages**3, l2)
        if self.causal:  # Tiles above the diagonal are skipped, and those on it are computed whole.
            loop *= min(1, 1 - (min(self.queries, self.keys) - max(rows, keys)) / (2 * self.keys))
        return loop + waves * _START_CLOCKS


def rank(first: Product, second: Product, arch: TileDevice, top: int, *, causal: bool = False) -> list[list[Hint]]:
    """Return the hints of both products for each of the best kernels."""
    kernel = _Kernel(first, second, arch, causal)
    if not (tilings := sorted(kernel.tilings(), key=kernel.clocks)):
        raise Unsupported(
            f"no tile of two fused products with heads of {kernel.depth} and {kernel.width} fits the registers and the "
            f"{kernel.target.shared_bytes} B of shared memory of {arch.name}; plan each product alone"
        )

    def hint(each: Product, tiling: Tiling, columns: int, step: int) -> Hint:
        return Hint(
            arch=arch,
            use_tc=True,
            block=[tiling.block_m, columns],
            warp=[tiling.block_m // tiling.warps_m, columns],
            rstep=[step],
            pipeline_stage=tiling.stages,
            use_async=tiling.stages > 1,
            intrin_info=each.info(tiling.row.name),
            shared_scope="shared.dyn",
        )

    return [
        [hint(first, tiling, tiling.block_k, kernel.depth), hint(second, tiling, kernel.width, tiling.block_k)]
        for tiling in tilings[:top]
    ]
