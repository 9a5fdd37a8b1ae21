"""How long one step of one block keeps each of an SM's resources busy."""

from math import ceil

from carver._config import Config
from carver._constants import Constants
from carver._rounding import ceil_div
from carver._stage import BAND, table_bytes
from carver._staging import (
    BY_THREADS,
    DECODED,
    SECTOR,
    code_bits,
    elements_at_once,
    is_only_moved,
    row_alignment,
    run_bytes,
    staging_of,
    tokens_place,
)
from carver.formats import FP4
from carver.intrinsics.catalogue import LINE, WARP, Instruction
from carver.problem import Problem
from carver.targets import Target

SCHEDULERS = 4  # of one of NVIDIA's SMs
SHARED_BYTES_PER_CLOCK = 128


def soft_maximum(sharpness: float, *values: float) -> float:
    total = 0.0
    for value in values:
        total += value**sharpness
    return float(total ** (1 / sharpness))


def macs_per_clock(row: Instruction, target: Target) -> float:
    """Each halving of the elements doubles the rate."""
    if row.llvm:
        return row.m * row.n * row.k / row.cycles * target.schedulers
    if row.bits == 64:
        return target.double_macs_per_clock
    bits = 16 if _is_emulated(row, target) else row.bits
    return target.matrix_macs_per_clock * 16 / bits * (1 if row.asynchronous else target.mma_share)


def _is_emulated(row: Instruction, target: Target) -> bool:
    """Where another family has fp8, ptxas makes its mma.sync of conversions and two 16-bit instructions."""
    return row.feature == "fp8" and target.mma_share < 1


def step_clocks_on_nvidia(config: Config, tokens: int, c: Constants, fill: float) -> tuple[dict[str, float], float]:
    """Return the clocks that one step of one block keeps each resource busy, and its least duration.

    `fill` is the share of its tile's tokens that the block multiplies.
    """
    problem, hint, target, row = config.problem, config.hint, config.target, config.instruction
    warps, atoms = config.consumers // WARP, config.warp_k // row.k
    multiplies = config.tiles_n * config.tiles_m * atoms  # of one team
    teams = config.consumers // row.threads

    each = max(fill * row.m * row.n * row.k / macs_per_clock(row, target), c.shortest_wgmma * row.asynchronous)

    instructions = c.step_instructions + config.tiles_n * atoms * instructions_per_fragment(problem, row, config.warp_k)
    if row.b_source == "shared":  # Each instruction reads its tokens again, through a descriptor.
        instructions += 6 * multiplies
        token_reads = teams * multiplies * row.n * row.k * row.bits // 8
    else:
        instructions += multiplies + config.tiles_m * atoms / 2
        token_reads = teams * config.tiles_m * atoms * row.n * row.k * row.bits // 8
    # A shifted register takes two loads and a permutation, which a lone warp issues while it waits for others.
    shifting = hint.shifted_tokens * 5.5 * config.tiles_m * atoms
    token_reads *= 1 + hint.shifted_tokens
    if _is_emulated(row, target):
        instructions += 7 * multiplies
    weight_bytes = sum(tile.size for tile in config.weight_tiles)
    staged = weight_bytes + fill * config.token_tile.size
    staging, loads = _staging_work(config)
    if not config.producers:
        instructions += 6 * staged / (16 * hint.threads) + staging / warps
    if row.scaling:
        instructions += 4 * (config.tiles_n + config.tiles_m) * config.warp_k / (4 * row.scaling.block)
    weight_reads = weight_bytes * hint.warps_m * (2 if config.stagings["a"] == "packed" else 1)
    if table_bytes(problem, row):
        weight_reads += warps * config.tiles_n * atoms * code_bits(problem, row) * 4 * WARP
    waits = config.warp_k // config.chunk_k
    if config.promotes:  # A sum is scaled and added, after a conversion if it is an integer.
        waits, sums = config.tiles_n * config.warp_k // config.promoted_k, config.accumulators // config.tiles_n
        scales = sums / 2 * (config.scale_shares.get("b") == 1)
        products = scales * {None: 0, 1: 2}.get(config.scale_shares.get("a"), 1)
        if (share := config.scale_shares.get("b", 1)) > 1:  # Each is found, loaded and multiplied for two rows.
            products += 6 * 2 * sums / share
        instructions += waits * (sums * (1 + (row.sum_dtype == "int32")) + products + scales / 2 + 4)
        if hint.late_scales and problem.b.format:  # Each factor is fetched, and widened for two rows.
            instructions += waits * (4 * problem.b.format.factors - 4)
        token_reads += int(warps * waits * scales * 4 * WARP)

    issued = max(warps, SCHEDULERS) * (instructions + shifting) + staging * bool(config.stagers)
    issuing = issued / (SCHEDULERS * c.issue_efficiency)
    busy = {
        "tensor cores": teams * multiplies * each + row.asynchronous * c.issue_beside_wgmma * issuing,
        "instruction issue": issuing,
        "shared memory": (staged + fill * token_reads + weight_reads) / SHARED_BYTES_PER_CLOCK,
        "L2": _l2_clocks(config, tokens, c, fill),
    }
    alone = instructions * c.lone_warp_per_instruction
    if hint.shifted_tokens and config.tiles_n >= 4:
        alone *= c.shifted_chains
    if row.asynchronous:  # Nothing overlaps a warpgroup's own promotion.
        exposed = config.promotes * waits * fill * config.accumulators / config.tiles_n * c.promotion_exposed
        stalls = c.stalls_when_shared if hint.shared_weights else 1
        alone = soft_maximum(c.sharpness, alone, multiplies * each + stalls * exposed)
        alone += stalls * waits * c.chunk_latency * (1 + config.promotes)
    # A slot is not being filled while it is read, nor while an asynchronous instruction waits for the next one.
    refill = c.memory_latency
    if row.asynchronous and not config.promotes and config.stagings["a"] not in DECODED:  # Such slots are the largest.
        refill = max(refill, c.slot_transfer * staged / target.l2_bytes_per_clock)
    filling = refill / (hint.stages - 1 - 0.5 * row.asynchronous)
    latency = c.memory_latency * (c.staged_latency if gathers_tokens(config) else 1)
    if config.stagers and hint.shifted_tokens:
        filling = max(filling, staging * c.lone_warp_per_instruction / config.stagers)
    elif config.stagers:
        work = max(1, loads) * latency + staging * c.lone_warp_per_instruction
        steps = ceil_div(ceil_div(problem.k or 1, hint.block_k), config.blocks_k)
        by_stagers = max(0, steps - config.head_start) * work / min(config.stagers, hint.stages - 1)
        filling = max(filling, by_stagers / steps)
        alone += work / (warps // config.head_start) / steps if config.head_start else 0
    else:
        alone += ceil(loads / warps) * latency
    return busy, soft_maximum(c.sharpness, alone + c.barrier_latency, filling)


def gathers_tokens(config: Config) -> bool:
    """Whether threads bring the tokens in short runs, or compute them."""
    return config.stagings[tokens_place(config.problem, config.instruction)] in ("runs", "computed")


def byte_cost(problem: Problem, row: Instruction, operand: str, c: Constants) -> float:
    """Return TMA's time for a byte of an operand, over that for a byte of rows that begin a line."""
    is_in_place = staging_of(problem, row, operand) in ("k_major", "mn_major")
    alignment = row_alignment(problem, row, operand) if is_in_place else LINE
    return 1 + c.split_line * (1 - alignment / LINE) ** 2 + c.split_sector * (alignment < SECTOR)


def split_clocks(config: Config, tokens: int, c: Constants) -> float:
    """Return what it adds to a step's copies that the tokens' rows do not begin lines."""
    size = min(tokens, config.hint.block_m) * config.token_tile.row_bytes * bool(config.producers)
    return (byte_cost(config.problem, config.instruction, "b", c) - 1) * size / config.target.l2_bytes_per_clock


def shifted_clocks(config: Config, tokens: int, c: Constants) -> float:
    """Return what it adds to them that the tokens come in the pieces that cover their rows."""
    size = min(tokens, config.hint.block_m) * config.token_tile.row_bytes * config.hint.shifted_tokens
    return (c.shifted_byte - 1) * size / config.target.l2_bytes_per_clock


def _l2_clocks(config: Config, tokens: int, c: Constants, fill: float) -> float:
    problem, row, tile = config.problem, config.instruction, config.token_tile
    costs = {side: byte_cost(problem, row, side, c) if config.producers else 1 for side in "ab"}
    fetched = costs["a"] * sum(tile.size for tile in config.weight_tiles)
    if config.hint.shifted_tokens:
        fetched += c.shifted_byte * tile.size
    else:
        fetched += costs["b"] * fill * min(tokens, config.hint.block_m) * tile.row_bytes
    if config.multicast:
        fetched -= costs[config.multicast] * (tile if config.multicast == "b" else config.weight_tiles[0]).size / 2
    return fetched / config.target.l2_bytes_per_clock + _empty_lines(config, tokens) * c.empty_row


def _empty_lines(config: Config, tokens: int) -> float:
    """Return the lines of a step's tokens that lie past their last row, in the mean over the tiles."""
    block_m = config.hint.block_m
    is_copied = config.producers and config.stagings["b"] not in (*BY_THREADS, "sorted")
    if not is_copied or config.problem.experts or tokens < block_m:
        return 0
    return -tokens % block_m / ceil_div(tokens, block_m) * config.token_tile.row_bytes / LINE


def step_clocks_on_amd(config: Config, tokens: int, c: Constants, fill: float) -> tuple[dict[str, float], float]:
    """Return the same for AMD. The latencies are Hopper's, and nothing here has been checked on a GPU."""
    problem, hint, target, row = config.problem, config.hint, config.target, config.instruction
    waves, reads = hint.threads // row.threads, config.warp_k * row.bits * row.m // (128 * row.threads)
    # AMD reports these gains for a GEMM on gfx1250, each on top of the one before.
    gain = 1 + 0.01 * hint.split_barrier + 0.03 * hint.alternate_issuers + 0.01 * hint.early_refill
    matrix = fill * config.tiles_n * config.tiles_m * config.warp_k // row.k * row.cycles / gain

    weight_bytes = sum(tile.size for tile in config.weight_tiles)
    staged = weight_bytes + fill * config.token_tile.size
    decoding = instructions_per_fragment(problem, row, config.warp_k) - 1
    if problem.b.format and row.a_dtype == "bfloat16" and decoding:  # Each step unpacks a pair, and rounds it.
        decoding += 16 + 32 * problem.b.format.group_values
    instructions = (
        c.step_instructions + config.tiles_n * reads * decoding + _staging_work(config)[0] * WARP / hint.threads
    )
    instructions += (hint.pipeline != "tdm") * 3 * staged / (16 * hint.threads)
    instructions += row.half_filled * 8 * reads * (config.tiles_n + config.tiles_m)
    if config.promotes:
        instructions += config.warp_k // config.promoted_k * config.accumulators * (1 + len(config.scale_groups))
    vector = instructions * (4 if row.threads == 64 else 1)  # A SIMD of CDNA's has 16 lanes.

    read = fill * waves * config.tiles_m * reads * 16 * row.threads + weight_bytes * hint.warps_m
    busy = {
        "tensor cores": matrix * waves / target.schedulers,
        "instruction issue": vector * waves / target.schedulers,
        "shared memory": (staged + read) / target.bank_bytes,
        "L2": (weight_bytes + fill * min(tokens, hint.block_m) * config.token_tile.row_bytes)
        / target.l2_bytes_per_clock,
    }
    alone = soft_maximum(c.sharpness, matrix, vector) + c.chunk_latency / gain
    if hint.stages == 1 or "computed" in config.stagings.values():
        return busy, alone + c.memory_latency
    carries = any(staging in BY_THREADS for staging in config.stagings.values()) or bool(config.staged_scales)
    return busy, soft_maximum(
        c.sharpness, alone, c.memory_latency / (1 if carries else hint.stages - 1 + hint.early_refill)
    )


def _staging_work(config: Config) -> tuple[float, float]:
    """Count the warp instructions that fill a slot with what is no plain matrix, and their waits. None is fitted."""
    problem, hint, row = config.problem, config.hint, config.instruction
    per_lane, loads = 12 * sum(config.stage.scales[side].size for side in config.staged_scales) / 4, 0.0
    for operand, rows in (("a", hint.block_n), ("b", hint.block_m)):
        if config.stagings[operand] == "computed":
            per_lane += (6 if is_only_moved(problem, row, operand) else 12) * rows * hint.block_k
            loads += rows * hint.block_k / elements_at_once(problem, row, operand) / WARP
        elif config.stagings[operand] == "shifted":
            per_lane += 3 * rows * hint.block_k * row.bits / 128
        elif config.stagings[operand] == "runs":
            per_lane += 8 * rows * hint.block_k * row.bits / 8 / run_bytes(problem, row, operand)
    return per_lane / WARP, loads


def instructions_per_fragment(problem: Problem, row: Instruction, warp_k: int) -> float:
    """Count a warp's instructions to bring one instruction's weights from shared memory into four registers."""
    weights, staging = problem.b.format, staging_of(problem, row, "a")
    if staging == "repacked" and row.bits == 8:
        return 14 if row.sum_dtype == "int32" else 20
    if weights is None or staging not in DECODED:
        return 1
    spreads = 3 * BAND / min(weights.group_size, warp_k)
    late = problem._late_scales
    steps = (weights.group_values - late * weights.factors) * (4 + spreads) + 16 * (weights.widened and not late)
    narrow_mantissa = row.a_dtype == "bfloat16"  # It takes a shift for each nibble.
    decoding = {"integer": 9 + 2 * narrow_mantissa, "table": 8, FP4: 15}.get(weights.decoder, 4)
    decoding -= 4 * (weights.decoder == FP4 and late and not narrow_mantissa)  # Its own factor waits too.
    if weights._stored_bits == 8:
        decoding += 12 if weights.decoder == "table" else 8 * narrow_mantissa
    if staging == "repacked":
        return decoding + 0.25 + steps
    return decoding + 4 + 2 * narrow_mantissa + steps + 2 * spreads * weights.group_values
