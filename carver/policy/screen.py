"""A rough time for a shape, from its sizes alone. It is far cheaper than the model, which sees only the best."""

from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from carver._rounding import ceil_div
from carver._staging import DECODED, code_bits, once_a_series, promotes, staging_of
from carver.intrinsics.catalogue import LINE, WARP, Instruction
from carver.policy import cost, steps
from carver.policy.space import Shape, Splits
from carver.problem import Problem
from carver.targets import Target

_REGISTERS_A_SUM = 4  # of an SM's, when its blocks are counted
_RESIDENT_THREADS, _MOST_RESIDENT = 768, 4
_HOPELESS = 1.25  # times the best so far


def rough_clocks(
    problem: Problem, target: Target, count: int, shapes: Iterable[Splits]
) -> Iterator[tuple[float, Shape, int]]:
    """Yield the time of each shape in each of its clusters, as if it had a perfect ring."""
    (m, n, k), c, best = problem._extents(count), target.constants, inf
    memory = cost.least_bytes(problem, count) / (target.memory_gb_per_s * c.memory_efficiency) * target.clock_ghz
    fixed = 0.0
    for shape, clusters in shapes:
        row, block_m, block_n, consumers, _, warps_k, _, _ = shape
        if problem._prepass and not fixed:
            fixed = cost.prepass_us(problem, row, target, count, c) * target.clock_ghz * 1e3
        along_m = cost.tiles_along_m(problem, m, block_m)
        rows = min(block_m, m / along_m + 16) if problem.experts else block_m
        busy, alone = _clocks_a_line(problem, target, shape, rows)
        tiles, lines, sums = along_m * ceil_div(n, block_n), ceil_div(k, row.line_k), rows * block_n * warps_k
        if (least := fixed + c.block_start + lines * busy * tiles / target.sms) > _HOPELESS * best:
            yield from ((least, shape, parts) for parts in clusters)
            continue
        by_registers = target.registers_per_sm // (_REGISTERS_A_SUM * block_m * block_n * warps_k)
        capacity = min(by_registers, _RESIDENT_THREADS // consumers, _MOST_RESIDENT) or 1
        own_memory = memory * (1 + cost.reread(problem, m, block_m, c)) if problem.experts else memory
        for parts in clusters:
            waves, last = cost.waves_of(target, tiles * parts, 1 if row.llvm else parts, capacity)
            load: float = (waves - 1) * capacity + last
            if problem.experts:
                load = max(block_m / rows, tiles * parts / target.sms + c.last_expert_block)
            loop = lines / parts * ((load * busy) ** 3 + (waves * alone) ** 3) ** (1 / 3)
            clocks = fixed + waves * c.block_start + load * sums * c.epilogue_per_sum
            clocks += (loop**6 + own_memory**6) ** (1 / 6)
            if parts > 1:
                clocks += load * sums * c.remote_per_sum + (c.block_start if row.llvm else waves * c.cluster_sum)
            if clocks < best:
                best = clocks
            yield clocks, shape, parts


class _Line(NamedTuple):
    """What 128 bytes along k cost."""

    multiplies: int
    decoding: float  # instructions, for a band of weights
    promotion: float  # instructions, for a sum
    staging: tuple[float, ...]  # instructions, for a row of the weights and one of the tokens
    weight_bytes: float  # of a row


@once_a_series
def _line_of(problem: Problem, row: Instruction) -> _Line:
    stagings, multiplies = [staging_of(problem, row, operand) for operand in "ab"], row.line_k // row.step_k
    per_row = {"computed": 8 * row.line_k / WARP, "runs": 2 * LINE / WARP}
    return _Line(
        multiplies,
        multiplies * steps.instructions_per_fragment(problem, row, 2 * row.line_k),
        promotes(problem, row) / WARP,
        tuple(per_row.get(staging, 0) for staging in stagings),
        code_bits(problem, row) * row.line_k / 8 if stagings[0] in DECODED else LINE,
    )


def _clocks_a_line(problem: Problem, target: Target, shape: Shape, tokens: float) -> tuple[float, float]:
    """Return the clocks for which 128 bytes of k keep the SM busy, and those that one warp needs for its share."""
    row, block_m, block_n, consumers, warps_m, warps_k, _, _ = shape
    line, c, warps, sums = _line_of(problem, row), target.constants, consumers // row.lanes, tokens * block_n
    multiplying = line.multiplies * (6 if row.asynchronous else 1.5 * tokens / warps_m / row.n)
    instructions = block_n // row.band * warps_m * (line.decoding + multiplying) + sums * line.promotion
    instructions += warps / warps_k * c.step_instructions / 2 + block_n * line.staging[0] + block_m * line.staging[1]
    readers = block_n / row.m if row.asynchronous else warps / (warps_m * warps_k)
    tensor, fetched = sums * row.line_k / steps.macs_per_clock(row, target), block_n * line.weight_bytes + tokens * LINE
    if problem._shifted_tokens:
        fetched += (c.shifted_byte - 1) * tokens * LINE
    copied = fetched
    if shape.pipeline == "tma":
        weights, own = (steps.byte_cost(problem, row, side, c) for side in "ab")
        copied += (weights - 1) * block_n * line.weight_bytes + (own - 1) * tokens * LINE
    issue = instructions * (4 if row.lanes == 64 else 1 / c.issue_efficiency) / target.schedulers
    shared = (fetched + block_n * line.weight_bytes * warps_m + readers * tokens * LINE) / steps.SHARED_BYTES_PER_CLOCK
    busy = (tensor**4 + issue**4 + shared**4 + (copied / target.l2_bytes_per_clock) ** 4) ** 0.25
    alone = max(instructions * c.lone_warp_per_instruction / warps, tensor * row.threads / consumers)
    waiting = c.memory_latency / 2 * any(line.staging) + c.chunk_latency * row.asynchronous
    return busy, alone + waiting / warps_k
