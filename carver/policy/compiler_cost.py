"""The time of a kernel that tilelang or Triton builds: waves of steps, as in cost.py, with their loops and costs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from carver._rounding import ceil_div
from carver.policy import compilers
from carver.policy.compilers import TILELANG, TRITON, Tiling, Work
from carver.policy.cost import Estimate, least_bytes, tiles_along_m
from carver.policy.steps import macs_per_clock, soft_maximum


@dataclass(frozen=True, kw_only=True)
class Constants:
    """In clocks, unless named otherwise. The defaults are where a fit starts."""

    launch_us: float = 2
    block_start: float = 2500
    ring_start_per_kib: float = 3
    epilogue_per_sum: float = 0.2
    memory_latency: float = 1300
    memory_efficiency: float = 0.95
    rereads: float = 0.8  # the share of B that a later row of tiles does not find in the L2
    tensor_efficiency: float = 0.95
    widest: float = 0.1  # by how much an instruction of 256 columns is slower, if its sums are in registers
    shared_rate: float = 1  # over the banks' width
    port_rate: float = 2  # of one SM's copies, over its share of the L2's rate
    # What a byte of each tile costs the L2. Blocks that are launched together read one of the two at once.
    l2_a: float = 0.5
    l2_b: float = 1.5
    empty_row: float = 2  # what a row past the operand's end adds to a copy, in rows
    step_latency: float = 100
    copy_instructions: float = 2  # for 16 bytes of each lane
    decoding_instructions: float = 8  # for a weight, with those of half rate counted twice
    per_instruction: float = 2.5  # of a warp that has its scheduler to itself
    sharpness: float = 4
    memory_sharpness: float = 5


# By benchmarks/compiler_fit.py, on an H200.
FITTED = {
    TILELANG: Constants(
        launch_us=1.45,
        block_start=2730,
        ring_start_per_kib=13.3,
        epilogue_per_sum=0.327,
        memory_latency=1390,
        memory_efficiency=0.971,
        rereads=0.832,
        tensor_efficiency=1,
        widest=0.031,
        shared_rate=1.45,
        port_rate=2.57,
        l2_a=0.796,
        l2_b=1.77,
        empty_row=1.74,
        step_latency=136,
        copy_instructions=2,
        decoding_instructions=8.16,
        per_instruction=1,
        sharpness=4.06,
        memory_sharpness=3.83,
    ),
    TRITON: Constants(
        launch_us=2.04,
        block_start=3150,
        ring_start_per_kib=1.99,
        epilogue_per_sum=0.16,
        memory_latency=1610,
        memory_efficiency=0.961,
        rereads=0.8,
        tensor_efficiency=1,
        widest=0.398,
        shared_rate=0.941,
        port_rate=3.87,
        l2_a=0.185,
        l2_b=1.32,
        empty_row=5.86,
        step_latency=103,
        copy_instructions=0.992,
        decoding_instructions=8,
        per_instruction=7.54,
        sharpness=3.79,
        memory_sharpness=5.15,
    ),
}


def rough(work: Work, count: int) -> Callable[[Tiling], float]:
    """Return a cheap key to order tiles by: the busiest SM's clocks of products, copies and decoding, for one of k."""
    problem, target, (m, n, _, _) = work.problem, work.target, _sizes(work, count)
    decoding = FITTED[work.compiler].decoding_instructions / 128 * (work.kind == "weight-only")

    def clocks(tiling: Tiling) -> float:
        row, _, _, block_m, block_n, _, _, parts = tiling
        load = ceil_div(tiles_along_m(problem, m, block_m) * ceil_div(n, block_n) * parts, target.sms)
        copies = (block_m * work.a_bits + block_n * work.b_bits) / 8 / target.l2_bytes_per_clock
        return load * (block_n * (block_m / macs_per_clock(row, target) + decoding) + copies) / parts

    return clocks


def estimate(work: Work, tiling: Tiling, count: int, c: Constants | None = None) -> Estimate:
    """Predict the time, with symbolic extents taken to be `count`."""
    problem, target, c = work.problem, work.target, c or FITTED[work.compiler]
    m, n, k, total_bytes = _sizes(work, count)
    down, across = tiles_along_m(problem, m, tiling.block_m), ceil_div(n, tiling.block_n)
    blocks = down * across * tiling.split_k
    steps, capacity = ceil_div(k, tiling.block_k * tiling.split_k), compilers.blocks_per_sm(work, tiling)
    load = ceil_div(blocks, target.sms)
    waves = ceil_div(load, capacity)
    last = load - (waves - 1) * capacity

    fetched = (
        (c.l2_a * min(m, tiling.block_m) * work.a_bits + c.l2_b * min(n, tiling.block_n) * work.b_bits)
        * tiling.block_k
        / 8
    )
    # A block at the edge holds up a single wave, and is one among the others of many.
    empty = -m % tiling.block_m * work.a_bits / min(down, load) + -n % tiling.block_n * work.b_bits / min(across, load)
    busy, latency = _step_clocks(work, tiling, c.empty_row * empty * tiling.block_k / 8, c)
    shared = soft_maximum(c.sharpness, *busy.values())
    loop = steps * soft_maximum(c.sharpness, last * shared, latency)
    if waves > 1:
        loop += steps * (waves - 1) * soft_maximum(c.sharpness, capacity * shared, latency)

    per_us, bytes_per_us = target.clock_ghz * 1e3, target.memory_gb_per_s * 1e3 * c.memory_efficiency
    awaited = 1 if work.tma else tiling.stages  # Warps that load for themselves ask for every slot first.
    start = c.block_start + c.ring_start_per_kib * awaited * compilers.slot_bytes(work, tiling) / 1024
    edges = waves * start + load * tiling.block_m * tiling.block_n * c.epilogue_per_sum
    fixed_us, memory_us = c.launch_us + edges / per_us, total_bytes / bytes_per_us
    b_bytes = n * k * work.b_bits / 8
    if work.compiler == TILELANG and work.kind == "dense" and b_bytes > target.l2_bytes / 2:
        # Without T.use_swizzle the blocks go along n, so each wave or each row of tiles reads B anew.
        memory_us += c.rereads * (min(ceil_div(m, tiling.block_m), waves) - 1) * b_bytes / bytes_per_us
    l2_us = blocks * steps * fetched / (target.sms * target.l2_bytes_per_clock * per_us)
    parts = {name: load * steps * clocks / per_us for name, clocks in busy.items()}
    parts |= {"L2": max(parts["L2"], l2_us), "memory": memory_us, "latency": waves * steps * latency / per_us}
    parts["fixed"] = fixed_us
    us = fixed_us + soft_maximum(c.memory_sharpness, loop / per_us, memory_us, l2_us)
    if tiling.split_k > 1:  # The parts are written, and a second kernel reads them.
        parts["second kernel"] = c.launch_us + 8 * tiling.split_k * (problem.batch or 1) * m * n / bytes_per_us
        us += parts["second kernel"]
    return Estimate(us, parts, blocks, min(load, capacity))


@lru_cache(maxsize=1)
def _sizes(work: Work, count: int) -> tuple[int, int, int, float]:
    return *work.problem._extents(count), least_bytes(work.problem, count)


def _step_clocks(work: Work, tiling: Tiling, empty: float, c: Constants) -> tuple[dict[str, float], float]:
    """Return the clocks that one step of one block keeps each resource busy, and its least duration."""
    target, row, (_, warps_m, warps_n, block_m, block_n, block_k, *_) = work.target, tiling.row, tiling
    warps, slot = warps_m * warps_n, compilers.slot_bytes(work, tiling)
    macs = max(block_m, row.m * (not work.swapped)) * block_n * block_k
    matrix = (
        macs
        / macs_per_clock(row, target)
        * max(1, target.schedulers / warps)
        * (1 + c.widest * (row.n == 256 and row.accumulator != "tensor"))
        / c.tensor_efficiency
    )

    # Each warp reads its own rows of both tiles. A warpgroup reads the second operand once for every 64 rows.
    a_reads, b_reads = float(warps_n), float(warps_m)
    if row.asynchronous:
        a_reads, b_reads = (block_n / row.m, warps_m) if work.swapped else (block_n / row.n, max(1, block_m / row.m))
    reads = (block_m * work.a_bits * a_reads + block_n * work.b_bits * b_reads) * block_k / 8

    instructions = 0.0  # of all the warps
    if not row.asynchronous:
        instructions += macs / (row.m * row.n * row.k) + reads / (16 * row.lanes)
    if not work.tma:
        instructions += c.copy_instructions * slot / (16 * row.lanes)
    serial = 0.0  # those that a warp cannot overlap with its own products
    if work.kind == "weight-only":
        # Every row of warps decodes B for itself, unless the instruction reads it from shared memory.
        repeats = 1 if row.asynchronous and not work.swapped else warps_m
        serial = c.decoding_instructions * block_n * block_k * repeats / row.lanes
    elif work.kind == "scaled":
        serial = (2 + (row.sum_dtype == "int32")) * block_m * block_n / row.lanes
    spilled = max(0, compilers.registers(work, tiling) - compilers.most_registers(work, tiling))
    serial += 8 * spilled * warps

    busy = {
        "tensor cores": matrix,
        "instruction issue": (instructions + serial) / target.schedulers * (4 if row.lanes == 64 else 1),
        "shared memory": (slot + reads) / (target.bank_bytes * c.shared_rate),
        "L2": (slot + empty) / (target.l2_bytes_per_clock * c.port_rate),
    }
    # Warps that share a scheduler cover each other's waits.
    own = matrix / max(1, warps / target.schedulers)
    alone = c.step_latency + serial / warps
    alone += soft_maximum(c.sharpness, own, instructions / warps * c.per_instruction)
    if tiling.stages == 1 or not work.pipelines:
        return busy, alone + c.memory_latency
    ahead = 1 if row.llvm else tiling.stages - 1  # AMD's copies pass through registers, a step at a time.
    return busy, soft_maximum(c.sharpness, alone, c.memory_latency / ahead)
