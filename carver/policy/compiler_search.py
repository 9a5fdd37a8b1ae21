"""Ranking hints for tilelang and Triton."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

from carver._rounding import ceil_div
from carver.errors import Unsupported
from carver.hint import Hint
from carver.intrinsics.catalogue import WARPGROUP
from carver.policy import compiler_cost, compilers
from carver.policy.compilers import TILELANG, Tiling, Work
from carver.policy.cost import Estimate, tiles_along_m
from carver.policy.search import TYPICAL_EXTENT
from carver.problem import Problem
from carver.targets import Target

_POWERS = (16, 32, 64, 128, 256)
_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
# Of a step along k, likeliest first.
_ROW_BYTES = (128, 256, 512, 64, 32)
_ROW_BYTES_OF_SMALL_TILES = (256, 128, 512, 64, 32)
_ROW_BYTES_WITH_CODES = (256, 512, 128, 64, 32)
_DEEPEST = 8
_SPLITS = (2, 4, 8, 16)
_SHAPES_ESTIMATED = 24
_SHAPES_REFINED = 5


def rank(problem: Problem, target: Target, compiler: str, top: int, *, split_k: bool = False) -> list[Hint]:
    """Return the `top` hints with the least predicted time. `split_k` says that the kernel can split k among blocks."""
    return [hint for hint, _ in ranked(problem, target, compiler, top, split_k=split_k)]


def ranked(
    problem: Problem, target: Target, compiler: str, top: int, *, split_k: bool = False
) -> list[tuple[Hint, Estimate]]:
    """Return them with their cost terms."""
    work = compilers.work_of(problem, target, compiler)
    # Rank the shapes by their likeliest ring, then try every ring of the best.
    promising = sorted(_shapes(work, split_k), key=compiler_cost.rough(work, TYPICAL_EXTENT))
    likeliest = (tiling for shape in promising if (tiling := next(_rings(work, shape), None)))
    shapes = _by_time(work, [*islice(likeliest, max(top, _SHAPES_ESTIMATED))])
    if not shapes:
        raise Unsupported(f"no tile of {compiler}'s fits {problem} on {target.name}; build it with carver.compile")
    # An autotuner learns more from other tiles than from further depths of one ring.
    each, best = max(2, ceil_div(top, len(shapes))), list[tuple[Estimate, Tiling]]()
    for refined, (_, shape) in enumerate(shapes, 1):
        best += _by_time(work, [*_rings(work, shape)])[:each]
        if refined >= _SHAPES_REFINED and len(best) >= top:
            break
    best.sort(key=lambda pair: pair[0].us)
    return [(hint_of(work, tiling, estimate.us), estimate) for estimate, tiling in best[:top]]


def best_by_tile(problem: Problem, target: Target, compiler: str) -> list[tuple[Hint, Estimate]]:
    """Return the best hint of every instruction and tile, best first. This is not pruned, and so is slower."""
    work = compilers.work_of(problem, target, compiler)
    best = [pair for shape in _shapes(work, False) for pair in _by_time(work, [*_rings(work, shape)])[:1]]
    best.sort(key=lambda pair: pair[0].us)
    return [(hint_of(work, tiling, estimate.us), estimate) for estimate, tiling in best]


def _by_time(work: Work, tilings: Sequence[Tiling]) -> list[tuple[Estimate, Tiling]]:
    timed = ((compiler_cost.estimate(work, tiling, TYPICAL_EXTENT), tiling) for tiling in tilings)
    return sorted(timed, key=lambda pair: pair[0].us)


def _shapes(work: Work, split_k: bool) -> Iterator[Tiling]:
    problem, target = work.problem, work.target
    m, n, k = problem._extents(TYPICAL_EXTENT)
    least = 128 if work.kind == "microscaled" or "tcgen05" in target.features else 64
    # tilelang's threads cannot share a copy evenly unless its sides are powers of two.
    any_side = work.tma and work.kind == "dense" and "wgmma" in target.features
    widths = _covering(_WIDTHS if any_side else _POWERS, n, least)
    warps = (4, 8) if work.compiler == TILELANG and target.kind == "cuda" else (2, 4, 8)
    three_warpgroups = product([192], [side for side in widths if side >= 64 and any_side and m > 128], [12])
    for block_m, block_n, count in chain(product(_covering(_POWERS, m, least), widths, warps), three_warpgroups):
        shape = compilers.arrange(work, block_m, block_n, count * target.lanes)
        if shape is None or (block_n if work.swapped else block_m) % shape.row.m:
            continue
        yield shape
        tiles = tiles_along_m(problem, m, block_m) * ceil_div(n, block_n)
        for parts in _SPLITS if split_k else ():
            if tiles * parts <= 4 * target.sms and k >= 256 * parts:
                yield shape._replace(split_k=parts)


def _covering(sides: Sequence[int], extent: int, least: int) -> list[int]:
    """Drop the sides beyond the first that covers the extent, but for those that a wide instruction needs."""
    enough = next((side for side in sides if side >= extent), sides[-1])
    return [side for side in sides if side <= enough or side == least]


def _rings(work: Work, shape: Tiling) -> Iterator[Tiling]:
    """Yield the steps and depths worth a look, likeliest first."""
    k, small = work.problem.k or TYPICAL_EXTENT, shape.block_m + shape.block_n <= 192 and not shape.row.llvm
    rows = _ROW_BYTES_WITH_CODES if work.b_bits < work.a_bits else _ROW_BYTES_OF_SMALL_TILES if small else _ROW_BYTES
    enough, found = 1 if not work.pipelines else 2 if shape.row.llvm else 3, False
    for row_bytes in rows:
        block_k = 8 * row_bytes // work.a_bits
        # Short rows waste cache lines, so they are for where no longer ones make a deep enough ring.
        if found and (row_bytes < 128 or block_k * work.b_bits < 512):
            return
        # A box of TMA's has sides of at most 256, and rows of whole 16 bytes.
        if not 16 <= block_k <= 256 or block_k * work.b_bits % 128 or (block_k > k and row_bytes > 128):
            continue
        ring = Tiling(*shape[:5], block_k, 2, shape.split_k)
        if compilers.registers(work, ring) > compilers.most_registers(work, ring):
            continue
        steps = max(2, ceil_div(k, block_k * shape.split_k))
        for each in _depths(work, ring, steps):
            found |= each.stages >= min(enough, steps)
            yield each


def _depths(work: Work, ring: Tiling, steps: int) -> Iterator[Tiling]:
    """Yield the deepest ring that fits, and without TMA a few that start sooner or leave room for another block."""
    if not work.pipelines or ring.row.llvm:
        least, most = 1, 1 + work.pipelines
    else:  # Without TMA tilelang unrolls a step for each stage, which takes seconds.
        least, most = 2, 4 if work.compiler == TILELANG and not work.tma else _DEEPEST
    fitting = work.target.shared_bytes // compilers.slot_bytes(work, ring) + (work.compiler != TILELANG)
    for deepest in range(min(most, steps, fitting), least - 1, -1):
        if not any(compilers.violations(work, first := Tiling(*ring[:6], deepest, ring.split_k))):
            yield first
            if not work.tma:
                yield from (first._replace(stages=stages) for stages in (5, 3, 1) if least <= stages < deepest)
            return


def hint_of(work: Work, tiling: Tiling, us: float) -> Hint:
    """`threads` are those that the user asks for: tilelang adds its loading warpgroup to them."""
    panel = 16 if tiling.block_n > tiling.block_m else 8
    teams = WARPGROUP // tiling.row.lanes if tiling.row.asynchronous and not work.swapped else 1
    return Hint(
        instruction=tiling.row.name,
        block_m=tiling.block_m,
        block_n=tiling.block_n,
        block_k=tiling.block_k,
        stages=tiling.stages,
        split_k=tiling.split_k,
        threads=tiling.threads,
        predicted_us=round(us, 2),
        pipeline="tma" if work.tma else "registers" if tiling.row.llvm else "cp.async",
        warps_m=tiling.warps_m // teams,
        # The blocks that run at once then cover a near square of the output, and share the most through the L2.
        raster=min(panel, ceil_div(work.problem.m, tiling.block_m)) if work.problem.m else panel,
    )


def tiling_of(
    work: Work, block_m: int, block_n: int, block_k: int, stages: int, threads: int, split_k: int = 1
) -> Tiling:
    """Return a choice that came from outside, or raise `Unsupported` with every reason why it cannot run."""
    tile = f"a {block_m} x {block_n} tile"
    if threads % work.target.lanes or (shape := compilers.arrange(work, block_m, block_n, threads)) is None:
        reasons = [f"{threads} threads cannot share {tile} in whole instructions"]
    else:
        tiling = shape._replace(block_k=block_k, stages=stages, split_k=split_k)
        if not (reasons := list(compilers.violations(work, tiling))):
            return tiling
    raise Unsupported(
        f"{work.compiler} cannot run {tile} on {work.target.name}:" + "".join(f"\n- {r}" for r in reasons)
    )


def notes(problem: Problem, target: Target, compiler: str) -> Iterator[str]:
    """Yield, for people to read, which kernel the hints are for and what the compiler rules out."""
    work = compilers.work_of(problem, target, compiler)
    product = "T.gemm" if compiler == TILELANG else "tl.dot"
    yield {
        "dense": f"The kernel is a loop of two copies and a {product}.",
        "weight-only": f"The kernel decodes B in registers before each {product}.",
        "scaled": f"The kernel scales the sums of each {product}, so block_k divides {work.group_size}.",
        "microscaled": "The kernel gives the scales to the instruction.",
    }[work.kind]
    yield "Ruled out: split-K, which a plain kernel lacks."
    if not work.swapped:
        yield "Ruled out: swapping the operands, so a tile has at least 16 rows of A."
    if work.block_rows and not work.swapped:
        row = next(iter(work.block_rows.values()))
        yield f"Ruled out: {row.family} for tiles of fewer than {row.m} rows of A."
    if compiler != TILELANG:
        yield "Ruled out: sides that are not powers of two."
