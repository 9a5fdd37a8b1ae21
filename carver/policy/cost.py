"""The analytical model: a step takes as long as its busiest resource, and a kernel is waves of steps."""

from functools import lru_cache
from math import exp, expm1, log, prod
from typing import NamedTuple

from carver._config import MOST_SORTED_SEGMENTS, Config, TensorConfig
from carver._constants import Constants
from carver._rounding import ceil_div
from carver._stage import BAND, MOST_GATHERED_TOKENS, interleaves, is_small_layer, prepass_crowds, sorts_lightly
from carver._staging import is_only_moved, is_sorted, with_tokens_first
from carver.formats import _type_bits
from carver.hint import Hint
from carver.intrinsics.catalogue import WARP, Instruction
from carver.policy.steps import (
    SCHEDULERS,
    SHARED_BYTES_PER_CLOCK,
    gathers_tokens,
    instructions_per_fragment,
    macs_per_clock,
    shifted_clocks,
    soft_maximum,
    split_clocks,
    step_clocks_on_amd,
    step_clocks_on_nvidia,
)
from carver.problem import Operand, Problem
from carver.targets import Target


class Estimate(NamedTuple):
    us: float
    parts_us: dict[str, float]  # what each resource alone would take, and the fixed costs
    blocks: int
    blocks_per_sm: int


def estimate(config: Config | TensorConfig, count: int) -> Estimate:
    """Predict the time, with symbolic extents taken to be `count`."""
    if isinstance(config, TensorConfig):
        return _estimate_tensor(config, count, config.target.constants)
    problem, hint, target, c = config.problem, config.hint, config.target, config.target.constants
    tokens, n, k = problem._extents(count)
    twins_m, twins_n = 1 + (config.multicast == "a"), 1 + (config.multicast == "b")
    tiles = tiles_along_m(problem, tokens, hint.block_m * twins_m) * ceil_div(n, hint.block_n * twins_n)
    blocks = tiles * twins_m * twins_n * config.blocks_k
    steps = ceil_div(ceil_div(k, hint.block_k), config.blocks_k)
    capacity = config.blocks_per_sm
    waves, last = waves_of(target, blocks, config.cluster, capacity)
    load = (waves - 1) * capacity + last

    step_clocks = step_clocks_on_amd if config.instruction.llvm else step_clocks_on_nvidia
    busy, latency = step_clocks(config, tokens, c, 1)
    # A full wave shares each SM among `capacity` blocks, and the last one among what is left.
    # Spare room lets the next kernel's blocks in early, but they land unevenly.
    spare = hint.dependent_launch and capacity > last
    split = split_clocks(config, tokens, c)
    crowded = last + (_crowding(config, count, blocks, split / max(busy.values()), c) if spare else 0)
    if problem.experts:
        loop = steps * _step_of_experts(config, tokens, blocks, c)
    else:
        loop = steps * ((waves - 1) * _step(busy, latency, capacity, c) + _step(busy, latency, crowded, c))

    sums = hint.block_m * hint.block_n * hint.warps_k
    edges = load * sums * c.epilogue_per_sum + (waves - spare * (1 - c.overlapped_start)) * c.block_start
    stored = min(tokens, hint.block_m) * hint.block_n * hint.warps_k
    if problem.experts:  # The blocks form no waves, and store only the rows that they have.
        stored = tokens * hint.block_n * hint.warps_k // tiles_along_m(problem, tokens, hint.block_m)
        turns = max(1, blocks / _room(target, config.cluster, capacity))
        edges = turns * (c.block_start + c.expert_start + min(load, capacity) * stored * c.epilogue_per_sum)
    if hint.persistent:  # TMA stores the last round of each tile but the last while the next one begins.
        exposed = (waves - 1) * (1 - 1 / config.output_rounds) + 1
        edges = c.block_start + sums * (waves * c.staging_per_sum + exposed * c.bulk_store_per_sum)
    edges += hint.multicast * c.pairing * (1 if hint.persistent else waves)
    edges += hint.shifted_tokens * waves * c.shifted_start
    edges += (gathers_tokens(config) and not config.instruction.llvm) * waves * c.staged_start
    if config.cluster > 1:
        edges += waves * c.cluster_sum + load * stored * c.remote_per_sum
    if config.sorted_rows:  # It costs little if the block is ready, and has its weights, when the previous kernel ends.
        is_ready = spare and blocks <= target.sms
        edges += load * k * config.sorted_rows * c.sorting_in_block + (not is_ready) * waves * c.prepass_latency
        edges += (not is_ready or steps > hint.stages) * load * k * c.gathering_per_element

    per_us = target.clock_ghz * 1e3
    memory_us = least_bytes(problem, count) / (target.memory_gb_per_s * 1e3 * c.memory_efficiency)
    memory_us *= 1 + reread(problem, tokens, hint.block_m * twins_m, c)
    memory_us *= 1 + c.few_expert_tiles * min(1, target.sms / tiles) * bool(problem.experts)
    memory_us += c.l2_beside_memory * load * steps * busy["L2"] / per_us
    waiting = split / (1 + (hint.block_m / c.split_tokens) ** 2)
    waiting += c.shifted_beside_memory * shifted_clocks(config, tokens, c)
    memory_us += load * steps * waiting / per_us
    memory_us += c.exposed_step * last * max(busy.values()) / per_us
    launch_us = c.dependent_launch_us if hint.dependent_launch else c.launch_us
    us = (
        launch_us
        + edges / per_us
        + soft_maximum(2 * c.sharpness, loop / per_us, memory_us * (1 + c.straggling * (crowded - last) / load))
    )
    parts = {name: load * steps * clocks / per_us for name, clocks in busy.items()}
    parts |= {"memory": memory_us, "latency": waves * steps * latency / per_us, "fixed": launch_us + edges / per_us}
    if config.blocks_k > config.cluster:  # The parts are written, and a second kernel reads them.
        moved = 8 * config.blocks_k * (problem.batch or 1) * tokens * n
        parts["second kernel"] = c.launch_us + moved / (target.memory_gb_per_s * 1e3)
        us += parts["second kernel"]
    return _with_prepass(config, count, c, Estimate(us, parts, blocks, min(load, capacity)))


def _crowding(config: Config, count: int, blocks: int, split: float, c: Constants) -> float:
    """Return how much of one more block lands on the busiest SM, if that has room to spare.

    `split` is the share of a step that goes on tokens whose rows begin no line.
    """
    problem, row, target = config.problem, config.instruction, config.target
    if prepass_crowds(problem, row, target, count):
        return 1  # They land all at once, and some SMs get two while the prepass's blocks hold others.
    usual = c.crowding_when_early if blocks > target.sms else c.crowding if config.cluster == 1 else c.cluster_crowding
    if config.cluster == 3 and (split or not set(config.stagings.values()) <= {"k_major", "rearranged"}):
        usual = max(usual, c.crowding_in_threes)  # Plain aligned operands leave an SM time for a second block.
    if config.hint.prepass and is_sorted(problem, row):
        return usual if _is_sorted_lightly(config) else c.crowding_after_sorting
    if config.hint.prepass:
        return usual + c.crowding_after_copy
    return usual + c.crowding_when_split * split


def reread(problem: Problem, tokens: int, tile_m: int, c: Constants) -> float:
    """Return what it adds to the memory's time that several tiles ask for the same weights."""
    if not (experts := problem.experts):
        return c.rereading * (tokens > tile_m)
    # Where the longest tiles go first, the rest of an expert that has a full one comes too late for the L2.
    return exp(-tile_m * min(experts, tokens) / tokens) if experts <= MOST_SORTED_SEGMENTS and tokens > tile_m else 0


def _step(busy: dict[str, float], latency: float, resident: float, c: Constants) -> float:
    return soft_maximum(c.sharpness, resident * soft_maximum(c.resource_sharpness, *busy.values()), latency)


def _step_of_experts(config: Config, tokens: int, blocks: int, c: Constants) -> float:
    """Return the clocks that each step of k adds to a grouped product, whose blocks differ in length.

    The SMs share the work evenly, but for part of a last block. It is a short one if the longest go first.
    """
    problem, widths, resident = config.problem, config.widths, config.blocks_per_sm
    room, mean = _room(config.target, config.cluster, resident), tokens / min(problem.experts, tokens)
    step_clocks = step_clocks_on_amd if config.instruction.llvm else step_clocks_on_nvidia
    resident = min(resident, ceil_div(blocks, config.target.sms))
    # The tiles at the middle of each third of an exponential distribution, and the longest of a few.
    fills = [next((w for w in widths if w >= -mean * log(rest)), widths[-1]) for rest in (5 / 6, 1 / 2, 1 / 6, 1 / 16)]
    clocks = {w: _step(*step_clocks(config, tokens, c, w / widths[-1]), resident, c) for w in set(fills)}
    *thirds, longest = (clocks[width] for width in fills)
    last = thirds[0] if problem.experts < MOST_SORTED_SEGMENTS else thirds[-1]
    if blocks <= room:
        return longest * c.longest_expert_block
    return soft_maximum(2 * c.sharpness, longest, sum(thirds) / 3 * blocks / room + c.last_expert_block * last)


def _is_sorted_lightly(config: Config) -> bool:
    return sorts_lightly(config.problem, config.instruction, config.hint.block_m) and config.blocks_per_sm > 1


def _with_prepass(config: Config | TensorConfig, count: int, c: Constants, main: Estimate) -> Estimate:
    if not config.hint.prepass:
        return main
    us = prepass_us(config.problem, config.instruction, config.target, count, c)
    # It gains by starting beside the kernel before, but on a small layer less than so many blocks cost.
    lets_it_in = main.blocks > config.target.sms and main.blocks_per_sm > 1
    if not config.hint.dependent_launch:
        us += c.launch_us
    elif is_sorted(config.problem, config.instruction) and lets_it_in and not is_small_layer(config.problem):
        us -= (1 - c.early_sorting) * c.prepass_latency / (config.target.clock_ghz * 1e3)
    return main._replace(us=main.us + us, parts_us=main.parts_us | {"prepass": us})


def prepass_us(problem: Problem, row: Instruction, target: Target, count: int, c: Constants) -> float:
    """Return the time of a kernel that reads and writes the tokens once, with the whole GPU, less its launch."""
    problem = with_tokens_first(problem, row)
    m, _, k = problem._extents(count)
    elements, per_us = (problem.batch or 1) * m * k, target.clock_ghz * 1e3
    memory_us = elements * (_stored_bits(problem.a) + row.bits) / 8 / (target.memory_gb_per_s * 1e3)
    instructions = elements * (4 if is_only_moved(problem, row, "b") else 12) / WARP
    issue_us = instructions / (target.sms * SCHEDULERS * c.issue_efficiency * per_us)
    if is_sorted(problem, row) and m <= MOST_GATHERED_TOKENS:
        issue_us = issue_us if interleaves(problem, row, m) else k * c.gathering_per_element / per_us
    elif is_sorted(problem, row):  # One SM sorts a whole row.
        issue_us = ceil_div(elements // k, target.sms) * k * c.sorting_per_element / per_us
    return c.prepass_latency / per_us + soft_maximum(c.sharpness, memory_us, issue_us)


def _estimate_tensor(config: TensorConfig, count: int, c: Constants) -> Estimate:
    """Persistent blocks, one an SM, with every role working at once. The constants are Hopper's: this is unfitted."""
    problem, hint, target, row = config.problem, config.hint, config.target, config.instruction
    tokens, n, k = problem._extents(count)
    tiles = tiles_along_m(problem, tokens, hint.block_m) * ceil_div(n, hint.block_n)
    turns, steps = ceil_div(tiles, target.sms // row.blocks), ceil_div(k, hint.block_k)

    # A pair's blocks each read half of the tokens, and that is what a pair saves.
    operands = {"a": config.weight_tile, "b": config.token_tile}
    scale_bytes = sum(tile.size for tile in config.scale_tiles.values())
    code_bytes = sum(tile.size for tile in config.code_tiles)
    tile_bytes = sum(tile.size for tile in operands.values())
    # One stager's instructions for a step: about 12 for each element or scale that it computes, a lane each.
    elements = sum(tile.rows * hint.block_k for side, tile in operands.items() if config.stagings[side] == "computed")
    scales = sum(tile.size for side, tile in config.scale_tiles.items() if side == "b" or not config.repacks_scales)
    staging = (12 * elements + 3 * scales) / WARP
    if config.code_tiles:
        staging += (
            operands["a"].rows
            // BAND
            * hint.block_k
            // row.k
            * (1 + instructions_per_fragment(problem, row, hint.block_k))
        )
    stager = staging * c.lone_warp_per_instruction + c.memory_latency * bool(elements or scales)
    fetched = tile_bytes + scale_bytes + (code_bytes - config.weight_tile.size if code_bytes else 0)
    busy = {
        "tensor cores": config.weight_tile.rows * hint.block_m * hint.block_k / macs_per_clock(row, target),
        "shared memory": 2 * (tile_bytes + scale_bytes + code_bytes) / SHARED_BYTES_PER_CLOCK,
        "L2": fetched / target.l2_bytes_per_clock,
        "staging": stager / max(1, config.stagers),
        "latency": (c.memory_latency + stager) / (hint.stages - 1),
    }
    loop = steps * soft_maximum(2 * c.resource_sharpness, *busy.values())
    store = config.weight_tile.rows * min(tokens, hint.block_m) * c.epilogue_per_sum
    edges = c.block_start + store + (turns - 1) * (store if config.accumulators == 1 else max(0, store - loop))

    per_us = target.clock_ghz * 1e3
    memory_us = least_bytes(problem, count) / (target.memory_gb_per_s * 1e3 * c.memory_efficiency)
    fixed_us = c.launch_us + edges / per_us
    parts = {name: turns * steps * clocks / per_us for name, clocks in busy.items()}
    us = fixed_us + soft_maximum(2 * c.sharpness, turns * loop / per_us, memory_us)
    main = Estimate(us, parts | {"memory": memory_us, "fixed": fixed_us}, min(tiles * row.blocks, target.sms), 1)
    return _with_prepass(config, count, c, main)


def _room(target: Target, cluster: int, resident: int) -> int:
    """Return how many blocks run at once."""
    return _room_in(
        target.cluster_domains if cluster > 2 and target.cluster_domains else (target.sms,), cluster, resident
    )


@lru_cache(maxsize=1024)
def _room_in(domains: tuple[int, ...], cluster: int, resident: int) -> int:
    return max(1, sum(sms * resident // cluster for sms in domains)) * cluster


def waves_of(target: Target, blocks: int, cluster: int, capacity: int) -> tuple[int, int]:
    """Return how many waves the grid takes, and the blocks on the busiest SM in the last."""
    earlier, left = divmod(blocks - 1, _room(target, cluster, capacity))
    resident = 1
    while resident < capacity and _room(target, cluster, resident) <= left:
        resident += 1
    return earlier + 1, resident


def _stored_bits(operand: Operand) -> float:
    scales = operand.scales
    bits = _type_bits(scales.dtype) / (scales.group_size * scales.rows) if scales else 0
    if narrow := operand.narrow:
        return bits + (4 if narrow.nibbles else _type_bits(narrow.element))
    if format := operand.format:
        return bits + format._stored_bits + format.group_values * 16 / format.group_size
    return bits + _type_bits(operand.dtype)


def tiles_along_m(problem: Problem, tokens: int, block_m: int) -> int:
    """Count them over the whole batch. Experts are taken to have exponentially distributed numbers of tokens."""
    if problem.experts:
        return min(tokens, round(problem.experts / -expm1(-block_m * problem.experts / tokens)))
    return (problem.batch or 1) * ceil_div(tokens, block_m)


def least_bytes(problem: Problem, count: int) -> float:
    """Return the bytes that any kernel must move: each input once, and the output."""
    m, n, k = problem._extents(count)
    weights = min(problem.experts or 1, m) * n * _stored_bits(problem.b)
    bits = k * (m * _stored_bits(problem.a) + weights) + m * n * _type_bits(problem.out_dtype)
    return (problem.batch or 1) * bits / 8


def roofline_us(problem: Problem, tokens: int, target: Target) -> float:
    """Return the time of the memory or of the tensor cores at their peak, whichever is longer."""
    macs = (problem.batch or 1) * prod(problem._extents(tokens))
    peak = target.sms * target.matrix_macs_per_clock * target.clock_ghz * 1e3 * (2 if problem.a.narrow else 1)
    return max(least_bytes(problem, tokens) / (target.memory_gb_per_s * 1e3), macs / peak)


def scalar_us(problem: Problem, hint: Hint, target: Target, count: int) -> float:
    """Estimate the scalar template by counting instructions. This is not fitted to measurements."""
    (m, n, k), c = problem._extents(count), target.constants
    load = ceil_div(tiles_along_m(problem, m, hint.block_m) * ceil_div(n, hint.block_n), target.sms)
    sums = hint.block_m * hint.block_n / hint.threads
    fetches = (hint.block_m + hint.block_n) * hint.block_k / hint.threads
    instructions = hint.block_k * (sums + 2 * sums**0.5) + 12 * fetches
    step = max(load * instructions * max(1, hint.threads / WARP / SCHEDULERS), c.memory_latency * fetches / 4)
    return c.launch_us + ceil_div(k, hint.block_k) * step / (target.clock_ghz * 1e3)
