"""The hints worth ranking. Tiles are multiples of the instruction, and their rows whole swizzled 128-byte lines."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from carver._config import MOST_STAGES, SCALAR, Config, TensorConfig
from carver._rounding import ceil_div, round_up
from carver._stage import (
    SORTED_TOKENS,
    prepass_bytes,
    prepass_crowds,
    sorted_bytes,
    sorts_lightly,
    stage_of,
    table_bytes,
)
from carver._staging import (
    BY_THREADS,
    DECODED,
    can_share_weights,
    copied_scales_obstacle,
    is_repacked,
    is_sorted,
    late_scales_obstacle,
    operand_of,
    prepass_obstacle,
    promotes,
    shifting_obstacle,
    software_scales,
    staged_scales,
    staging_of,
    tokens_place,
)
from carver._violations import instruction_violations
from carver.hint import Hint
from carver.intrinsics.catalogue import SERIES, WARP, Instruction
from carver.policy.cost import tiles_along_m
from carver.problem import Problem
from carver.targets import Target

_MOST_BLOCKS_PER_SM = 4
RASTER = 8
_LEAST_BYTES_FOR_WGMMA = 64 * 1024
_FEWEST_TO_WALK, _MOST_OUTPUT_ROUNDS = 64, 4
_FEWEST_SUMS_TO_FILL = 128 * 96
_MOST_TOKENS_FOR_LATE_SCALES = 32  # With more, a thread has more sums to scale than weights.
# Ways to cover a tile: (teams along n, instruction tiles along n of each, teams along m, teams along k).
_WARPGROUP_LAYOUTS = ((1, 1, 1, 1), (1, 1, 1, 2), (2, 1, 1, 1), (2, 1, 1, 2), (3, 1, 1, 1), (2, 2, 1, 1))
_WARP_LAYOUTS = (
    *((1, 1, 1, 4), (2, 1, 1, 4), (1, 2, 1, 4), (4, 1, 1, 1), (4, 1, 1, 2), (4, 1, 1, 4), (2, 2, 1, 2), (2, 2, 1, 4)),
    *((8, 1, 1, 1), (8, 1, 1, 2), (4, 2, 1, 1), (4, 2, 1, 2), (8, 2, 1, 1), (4, 4, 1, 1), (2, 4, 2, 1), (4, 4, 2, 1)),
)
_SHIFTING_LAYOUTS = ((1, 1, 1, 4), (1, 2, 1, 4), (1, 4, 1, 4))  # Each team along n would shift the tokens again.


class Shape(NamedTuple):
    """How the output and k are divided. The ring is chosen afterwards, for the shapes that look best."""

    row: Instruction
    block_m: int
    block_n: int
    consumers: int
    warps_m: int
    warps_k: int
    pipeline: str
    cluster: int = 1


Splits = tuple[Shape, Sequence[int]]  # a shape, and the clusters that it may be given


def usable_series(problem: Problem, target: Target) -> list[list[Instruction]]:
    """Return the instructions that can serve the problem, as lists of rows that differ only in their width."""
    if (key := ("usable_series", target.features)) not in problem._derived:
        offered = (rows for rows in SERIES.values() if rows[0].feature in target.features)
        problem._derived[key] = [rows for rows in offered if not any(instruction_violations(problem, rows[0], target))]
    return list(problem._derived[key])


def preferred_series(problem: Problem, target: Target) -> list[list[Instruction]]:
    """Return the usable instructions that are worth ranking."""
    series = usable_series(problem, target)
    if not (problem.a.scales or problem.b.scales) and any(r[0].bits < 16 and not r[0].scaling for r in series):
        series = [rows for rows in series if not rows[0].scaling]  # Unit scales would serve, but at a cost.
    elif any(rows[0].scaling for rows in series):
        series = [rows for rows in series if rows[0].scaling]  # They were made for this format.
    if series and series[0][0].bits == 64:  # One read of 16 bytes a lane is 8 of k.
        return [max((rows for rows in series if rows[0].k <= 8), key=lambda rows: rows[0].m * rows[0].k)]
    if not any(is_repacked(problem, rows[0]) for rows in series):
        return series

    # All of a function's kernels share one repack, which users store. So a rule chooses its kind, not the model.
    def kind(row: Instruction) -> tuple[bool, int, int]:
        return bool(row.scaling), -row.bits, -row.band

    narrowest = max(kind(rows[0]) for rows in series)
    return [rows for rows in series if kind(rows[0]) == narrowest]


def views(problem: Problem, target: Target, workspace: bool) -> list[tuple[Problem, bool]]:
    """Return the problems that instructions may be given, each with whether it is the user's transposed."""
    found = []
    for view in _orientations(problem, target):
        found.append((view, view is not problem))
        if any(shifting_obstacle(view, row) is None for row, *_ in preferred_series(view, target)):
            found.append((_shifting(view, target), view is not problem))
        if workspace and any(prepass_obstacle(view, row) is None for row, *_ in preferred_series(view, target)):
            found.append((replace(view, _prepass=True), view is not problem))
    return found


def needs_no_prepass(view: Problem, target: Target) -> bool:
    """Whether a view's blocks shift or sort their own tokens."""
    rows = (row for row, *_ in preferred_series(view, target))
    return any(staging_of(view, row, "b") in ("shifted", "sorted") for row in rows)


def _shifting(problem: Problem, target: Target) -> Problem:
    """Its warps hold many tiles of few tokens, whose registers leave room for a second block only with late scales."""
    rows = (row for row, *_ in preferred_series(problem, target) if not shifting_obstacle(problem, row))
    is_late = (problem.m or 0) <= _MOST_TOKENS_FOR_LATE_SCALES and not late_scales_obstacle(problem, next(rows))
    return replace(problem, _shifted_tokens=True, _late_scales=is_late)


def _orientations(problem: Problem, target: Target) -> list[Problem]:
    """Return the problem, or its transpose if A makes the better weights, or both if only the model can tell."""

    def trouble(problem: Problem) -> int:
        rows = [row for row, *_ in preferred_series(problem, target)]
        return min((sum(_trouble(problem, row, operand) for operand in "ab") for row in rows), default=0)

    if problem.experts or not (series := preferred_series(problem, target)):
        return [problem]
    both = [problem, problem._transposed()]
    for one, other in (both, both[::-1]):
        if "a" in (places := {tokens_place(one, row) for row, *_ in preferred_series(one, target)}):
            return both if places == {"a"} else [other]  # Every kernel must have the other's repack.
    # What is repacked, be it only the scales that an instruction reads, is stored by users. So the model has no say.
    repacks = any(rows[0].scaling for rows in series) or any(
        is_repacked(one, row) for one in both for row, *_ in preferred_series(one, target)
    )
    # A scale for each row costs less on the weights' side, where a thread has two rows. An operand that no copy can
    # bring may cost less on the tokens', where a prepass can write it once.
    scaled = any("b" in software_scales(problem, row) for row, *_ in series)
    if trouble(both[0]) == trouble(both[1]) and not repacks and (scaled or trouble(problem) > 0):
        return both
    return [min(both, key=trouble)]


def _trouble(problem: Problem, row: Instruction, operand: str) -> int:
    staging, side = staging_of(problem, row, operand), operand_of(problem, operand)
    decodes = side.narrow.nibbles if side.narrow and row.bits < 16 else bool(side.format)
    return {"repacked": -1, "runs": 1, "computed": 3 + decodes}.get(staging, 0)


def shapes(problem: Problem, target: Target, count: int, workspace: bool) -> Iterator[Splits]:
    """Yield the shapes of the instructions that sum in registers. Symbolic extents are taken to be `count`."""
    series = [rows for rows in preferred_series(problem, target) if rows[0].accumulator == "registers"]
    m, n, _ = problem._extents(count)
    shifts = problem._shifted_tokens
    for rows in (rows for rows in series if not (shifts and shifting_obstacle(problem, rows[0]))):
        sorts = staging_of(problem, rows[0], "b") == "sorted"
        if is_sorted(problem, rows[0]) and not (problem._prepass or sorts):
            continue
        computes = "computed" in (staging_of(problem, rows[0], operand) for operand in "ab")
        promoted, is_turned = promotes(problem, rows[0]), tokens_place(problem, rows[0]) == "a"
        one_per_tile = len(rows) > 1  # The instruction itself spans the tokens.
        rivalled = any(len(other) > 1 and other[0].bits == rows[0].bits for other in series)
        # Past a few tokens it is bound by the tensor cores, at 60% of the other's rate. With fp8 it is always slower.
        if (
            not one_per_tile
            and rivalled
            and target.shared_bytes >= _LEAST_BYTES_FOR_WGMMA
            and not (computes or sorts or (shifts and m <= 32 * max(1, problem.experts)))
            and (m > 32 * max(1, problem.experts) or rows[0].sums_coarsely)
        ):
            continue
        # What has to be computed is better shared among all warps.
        pipeline = "tma" if "tma" in target.features and problem.k and (one_per_tile or not computes) else "cp.async"
        by_width = {row.n: row for row in rows}
        layouts = _WARPGROUP_LAYOUTS if rows[0].threads > WARP else _SHIFTING_LAYOUTS if shifts else _WARP_LAYOUTS
        widths = list(by_width) if one_per_tile else range(8, 129, 8)
        for block_m in [SORTED_TOKENS] if sorts else token_tiles(problem, m, widths):
            row, along_m = by_width.get(block_m, rows[0]), tiles_along_m(problem, m, block_m)
            for teams_n, tiles_n, teams_m, teams_k in layouts:
                block_n = teams_n * tiles_n * row.m
                sums = tiles_n * row.m * block_m // teams_m // row.threads * (1 + (row.bits == 64))
                sums += promoted * sums // tiles_n * 3 // 4  # the partial sums, which save some other registers
                if sums > 176 or (teams_m > 1 and block_m % 64) or (tiles_n > 2 and block_m < 32 and not shifts):
                    continue
                # On an H100 large tiles gain 15% with the scaled tokens first, and smaller ones lose as much.
                if is_turned and not _fills(row, block_m, block_n):
                    continue
                tiles = along_m * ceil_div(n, block_n)
                if teams_k > 1 and tiles > 2 * target.sms:
                    continue
                consumers = teams_n * teams_m * teams_k * row.threads
                most = min(target.cluster_blocks, (3 + 3 * bool(problem.experts)) * target.sms // tiles)
                if sorts and not (most := min(most, target.sms // tiles)):  # With more blocks a prepass is faster.
                    continue
                yield (
                    Shape(row, block_m, block_n, consumers, teams_m, teams_k, pipeline),
                    [parts for parts in (1, 2, 3, 4, 6, 8) if parts == 1 or parts <= most],
                )


def _fills(row: Instruction, block_m: int, block_n: int) -> bool:
    """Whether a tile is large enough to keep an asynchronous instruction busy."""
    return row.asynchronous and block_m * block_n >= _FEWEST_SUMS_TO_FILL


def token_tiles(problem: Problem, tokens: int, widths: Sequence[int]) -> list[int]:
    """Return the tiles that cover the tokens with the least waste, for several numbers of tiles."""
    largest = widths[-1]
    if problem.experts:  # A block narrows its tile to the rows that it has, so a wide one wastes little.
        sizes = [min(ceil_div(halves * tokens, 2 * problem.experts), tokens, largest) for halves in (2, 3, 4, 6)]
        sizes += [largest // 2, largest * 3 // 4] * (sizes[0] > largest // 2)
        return sorted(
            {next(w for w in widths if w >= min(round_up(size, 8 if size < 32 else 32), largest)) for size in sizes}
        )
    limits = (largest, largest * 3 // 4, largest * 11 // 16, largest // 2, largest // 4, largest // 8)
    sizes = [ceil_div(tokens, ceil_div(tokens, limit)) for limit in limits if limit * 16 >= min(tokens, 4 * largest)]
    return sorted({next(width for width in widths if width >= size) for size in sizes})


def rings(problem: Problem, target: Target, count: int, shape: Shape) -> Iterator[Config]:
    """Yield a shape with each depth and width of ring, the likeliest first. Some may not be able to run."""
    row, block_m, block_n, consumers, warps_m, warps_k, pipeline, cluster = shape
    m, n, k = problem._extents(count)
    blocks = tiles_along_m(problem, m, block_m) * ceil_div(n, block_n) * cluster
    # Fragments to load, or a warp that stages scales, would leave the tensor cores idle at each promotion. A small tile
    # waits for the memory instead, and there two more descriptors would only cost the host time.
    is_dense = _fills(row, block_m, block_n) and promotes(problem, row)
    if is_dense and not copied_scales_obstacle(problem, row):
        problem = _changed(problem, _copied_scales=True)
    staged = staged_scales(problem, row) or any(staging_of(problem, row, operand) in BY_THREADS for operand in "ab")
    # Few producer warps, unless the consumers need the registers that a warpgroup can hand over.
    producer_warps = (0,) if pipeline != "tma" else (1, 4) if not staged else (3, 4) if consumers > 4 * WARP else (4,)
    load = min(ceil_div(blocks, target.sms), _MOST_BLOCKS_PER_SM)
    # A wide step pays less for barriers. A narrow one leaves room for more stages.
    widths = [lines * row.line_k for lines in (8, 4, 2, 1) if warps_k <= lines <= 4 * warps_k]
    widths = [width for width in widths if width * cluster <= round_up(k, row.line_k) or width == widths[-1]]
    reserved = 1024 + 16 * MOST_STAGES + table_bytes(problem, row)
    free = target.shared_bytes + 1024 - prepass_bytes(problem, row)
    # Sorting is quick only if the next kernel has room to start early.
    likeliest = load + (
        staging_of(problem, row, "b") == "sorted" or (load == 1 and sorts_lightly(problem, row, block_m))
    )
    seen: set[tuple[int, int]] = set()
    for fewest in (3, 2):
        if seen:
            return  # Two stages leave one in flight, so they are for tiles that have room for no more.
        for resident in dict.fromkeys((likeliest, load + 1, *range(load, 0, -1))):
            for block_k in widths:
                room = free // resident - reserved - sorted_bytes(problem, row, block_k, cluster)
                stages = min(room // stage_of(problem, row, block_m, block_n, block_k, warps_m).size, MOST_STAGES)
                if stages < fewest:
                    continue
                # Stages that are never used may pay too. After a large prepass they keep a second block off the SM.
                if not prepass_crowds(problem, row, target, count):
                    stages = max(2, min(stages, ceil_div(k, block_k * cluster)))
                if (block_k, stages) in seen:
                    continue
                seen.add((block_k, stages))
                for producers in producer_warps:
                    hint = Hint(
                        instruction=row.name,
                        block_m=block_m,
                        block_n=block_n,
                        block_k=block_k,
                        stages=stages,
                        split_k=cluster * warps_k,
                        threads=consumers + producers * WARP,
                        pipeline=pipeline,
                        warps_m=warps_m,
                        warps_k=warps_k,
                        raster=min(ceil_div(m, block_m), RASTER),
                        dependent_launch=bool(producers and not problem.experts)
                        and "dependent_launch" in target.features,
                        prepass=problem._prepass,
                        shared_weights=is_dense and can_share_weights(problem, row),
                        copied_scales=problem._copied_scales,
                        late_scales=problem._late_scales,
                        shifted_tokens=problem._shifted_tokens,
                    )
                    config = Config(problem, hint, target)
                    if config.registers <= config.register_limit(1):
                        break
                yield config


def variants(config: Config, count: int) -> Iterator[Config]:
    """Yield a config with late scales, persistent blocks or multicast, where those may pay."""
    problem, hint, target = config.problem, config.hint, config.target
    few_tokens = problem._extents(count)[0] <= _MOST_TOKENS_FOR_LATE_SCALES * max(1, problem.experts)
    few_tokens = few_tokens or bool(config.sorted_rows)
    if few_tokens and not hint.late_scales and not late_scales_obstacle(problem, config.instruction):
        yield Config(_changed(problem, _late_scales=True), replace(hint, late_scales=True), target)
    if not config.instruction.asynchronous or hint.split_k > 1 or problem.experts or hint.block_m < _FEWEST_TO_WALK:
        return
    # Within one wave, waiting for the twin costs more than a kernel that decodes or scales gains from it.
    m, n, _ = problem._extents(count)
    is_plain = (hint.shared_weights or not config.promotes) and config.stagings["a"] not in DECODED
    pairs = is_plain or tiles_along_m(problem, m, hint.block_m) * ceil_div(n, hint.block_n) > target.sms
    for persistent, multicast in ((True, False), (False, True), (True, True))[: 3 if pairs else 1]:
        for stages in range(hint.stages, max(2, hint.stages - 3), -1) if persistent else (hint.stages,):
            other = Config(problem, replace(hint, persistent=persistent, multicast=multicast, stages=stages), target)
            if persistent and other.output_rounds > _MOST_OUTPUT_ROUNDS:
                continue
            yield other
            if not persistent or other.output_rounds == 1:
                break


@lru_cache(maxsize=8)
def _changed(problem: Problem, **choices: Any) -> Problem:
    return replace(problem, **choices)


def tensor_configs(problem: Problem, target: Target, count: int) -> Iterator[TensorConfig]:
    """Yield the configs of the instructions that sum in tensor memory. Some may not be able to run."""
    tokens = problem._extents(count)[0]
    for rows in preferred_series(problem, target):
        if rows[0].accumulator != "tensor":
            continue
        by_width = {row.n: row for row in rows}
        # 224 tokens is the most that leaves room for two sets of sums beside their scales.
        widths = list(by_width), [width for width in by_width if width <= 224]
        for block_m in sorted({*token_tiles(problem, tokens, widths[0]), token_tiles(problem, tokens, widths[1])[-1]}):
            row = by_width[block_m]
            for block_k in (row.line_k, 2 * row.line_k):
                hint = Hint(
                    instruction=row.name,
                    block_m=block_m,
                    block_n=row.m,
                    block_k=block_k,
                    stages=2,
                    split_k=1,
                    threads=TensorConfig.FIRST_STAGER * WARP,
                    pipeline="tma",
                    raster=min(ceil_div(tokens, block_m), RASTER),
                    prepass=problem._prepass,
                )
                probe = TensorConfig(problem, hint, target)
                stages = max(2, min((target.shared_bytes - 512) // probe.stage_bytes, MOST_STAGES))
                threads = hint.threads + WARP * min(stages, 4) * probe.needs_stagers
                yield TensorConfig(problem, replace(hint, stages=stages, threads=threads), target)


def scalar_hints(lanes: int) -> Iterator[Hint]:
    for block_m, block_n, threads in ((64, 64, 256), (32, 32, 256), (16, 16, 256), (4, 32, 128), (1, lanes, lanes)):
        for block_k in (16, 32):
            yield Hint(
                instruction=SCALAR,
                block_m=block_m,
                block_n=block_n,
                block_k=block_k,
                stages=1,
                split_k=1,
                threads=threads,
            )
