"""The one statement of when a hint can run. The search filters on it, and a user's hint is refused by it."""

from collections.abc import Iterator

from carver._config import SCALAR, Config, TensorConfig, config_of, scalar_thread_grid
from carver._rounding import ceil_div
from carver._stage import SORTED_TOKENS, TMA_BOX, stored_group, table_bytes
from carver._staging import (
    BY_THREADS,
    can_share_weights,
    copied_scales_obstacle,
    is_float32,
    is_sorted,
    late_scales_obstacle,
    prepass_obstacle,
    promotes,
    shifting_obstacle,
    software_scales,
    sorting_obstacle,
)
from carver.errors import InvalidArgument
from carver.formats import _type_bits
from carver.hint import Hint
from carver.intrinsics.catalogue import SLAB, TYPE_NAMES, WARP, WARPGROUP, Instruction, lookup
from carver.problem import Problem
from carver.targets import Target

_TDM_OPTIONS = ("split_barrier", "alternate_issuers", "early_refill")
_TMA_OPTIONS = ("persistent", "multicast", "shared_weights", "copied_scales")
_DEEPEST_TDM_RING = 4
_STATIC_SHARED_BYTES = 48 * 1024


def violations(problem: Problem, hint: Hint, target: Target) -> Iterator[str]:
    """Yield each reason why `hint` cannot run."""
    if hint.threads % target.lanes or hint.threads > target.most_threads:
        yield f"threads={hint.threads} must be a multiple of {target.lanes}, at most {target.most_threads}"
    if hint.pipeline != "tdm":
        yield from (f"{name} needs pipeline='tdm'" for name in _TDM_OPTIONS if getattr(hint, name))
    if hint.pipeline != "tma":
        yield from (f"{name} needs pipeline='tma'" for name in _TMA_OPTIONS if getattr(hint, name))
    if hint.transposed and (problem.experts or hint.instruction == SCALAR):
        yield "neither a grouped product nor the scalar template can be transposed"
    if hint.instruction == SCALAR:
        yield from _scalar_violations(problem, hint)
        return
    try:
        row = lookup(hint.instruction)
    except InvalidArgument as error:
        yield str(error)
        return
    config = config_of(problem, hint, target)
    reasons = [*instruction_violations(config.problem, row, target), *matrix_violations(config)]
    yield from (reason + " (transposed: m is your n, and A your B)" * hint.transposed for reason in reasons)


def matrix_violations(config: Config | TensorConfig) -> Iterator[str]:
    """Yield each reason why a config cannot run, given that its instruction suits the problem."""
    if config.hint.prepass and (reason := prepass_obstacle(config.problem, config.instruction)):
        yield f"there can be no prepass: {reason}"
    if is_sorted(config.problem, config.instruction) and (reason := _why_unsorted(config)):
        yield f"the repack sorts k by its group index, so the tokens need prepass=True: {reason}"
    if config.hint.late_scales and (reason := late_scales_obstacle(config.problem, config.instruction)):
        yield f"the scales cannot be late: {reason}"
    if config.hint.shifted_tokens and (reason := shifting_obstacle(config.problem, config.instruction)):
        yield f"the tokens cannot be shifted: {reason}"
    if config.hint.copied_scales and (reason := copied_scales_obstacle(config.problem, config.instruction)):
        yield f"the scales cannot be copied: {reason}"
    if config.hint.shared_weights and not can_share_weights(config.problem, config.instruction):
        yield "shared_weights needs wgmma, and weights of 8 or 16 bits that TMA copies along k in its own type"
    if isinstance(config, TensorConfig):
        yield from _tensor_violations(config)
        return
    yield from (_amd_pipeline_violations if config.instruction.llvm else _pipeline_violations)(config)
    yield from _tile_violations(config)
    yield from _resource_violations(config)


def _why_unsorted(config: Config | TensorConfig) -> str | None:
    hint = config.hint
    if hint.prepass:
        return None
    if (hint.block_m, hint.pipeline, hint.multicast) != (SORTED_TOKENS, "tma", False):
        return f"a block sorts its own only with block_m={SORTED_TOKENS}, pipeline='tma' and no multicast"
    return sorting_obstacle(config.problem, config.instruction)


def instruction_violations(problem: Problem, row: Instruction, target: Target) -> Iterator[str]:
    """Yield each reason why no tile of this instruction can serve the problem."""
    if row.feature not in target.features:
        yield f"{target.name} ({target.arch}) has no {row.feature}"
    if row.bits < 16:
        yield from _narrow_violations(problem, row)
    elif row.bits == 32:
        if not (problem.tf32 and is_float32(problem)):
            yield "tf32 cuts float32 operands to 10 bits of mantissa, and is only for them; pass tf32=True to allow it"
    elif (problem.a.dtype, problem.b.dtype) != (row.b_dtype, row.a_dtype):
        yield (
            f"{row.family} needs both operands in {row.a_dtype}, and they are {problem.a.dtype} and {problem.b.dtype}; "
            "cast both to one 16-bit type before the product if that rounding is acceptable"
        )
    if problem.out_dtype.endswith("64") and problem.out_dtype != row.sum_dtype:
        yield f"{row.family} sums in {row.sum_dtype}, and the output is {problem.out_dtype}"
    if problem.k == 0 or (problem.k is None and (row.asynchronous or row.scaling)):
        yield f"{row.family} needs k to be {'a constant ' * (problem.k is None)}above 0"
    for scales in software_scales(problem, row).values():
        if stored_group(scales.group_size) % row.step_k:
            yield f"{_label(row)} sums {row.step_k} along k at once, and a scale serves only {scales.group_size}"
    if row.accumulator == "tensor" and promotes(problem, row):
        yield f"{_label(row)} keeps its sums in tensor memory, where they cannot be scaled or widened along k"
    if row.accumulator == "tensor" and table_bytes(problem, row):
        yield f"{row.family} has no decoder for tables"


def _label(row: Instruction) -> str:
    return f"{row.family} kind::{row.kind}" if row.kind else f"{row.family} {TYPE_NAMES[row.a_dtype]}"


def _narrow_violations(problem: Problem, row: Instruction) -> Iterator[str]:
    for name, side, dtype in (("A", problem.a, row.b_dtype), ("B", problem.b, row.a_dtype)):
        narrow, scales = side.narrow, side.scales
        if narrow is None or not (narrow.element == dtype if row.scaling and not row.llvm else narrow._fits(dtype)):
            yield f"{_label(row)} of this row needs {name} in {dtype}"
        elif scales and row.scaling and (scales.dtype, scales.group_size % row.scaling.block) != (row.scaling.dtype, 0):
            yield (
                f"{_label(row)} takes a {row.scaling.dtype} scale for each multiple of {row.scaling.block} along k, "
                f"and {name} has a {scales.dtype} one for each {scales.group_size}; they are applied in software"
            )


def _tensor_violations(config: TensorConfig) -> Iterator[str]:
    hint, row, target = config.hint, config.instruction, config.target
    if (hint.block_m, hint.block_n) != (row.n, row.m):
        yield f"the tile of {row.name} is block_m={row.n} by block_n={row.m}, not {hint.block_m} by {hint.block_n}"
    if hint.block_k.bit_count() != 1 or hint.block_k % row.line_k:
        yield f"block_k={hint.block_k} must be a power of two and a multiple of {row.line_k}"
    for name in ("split_k", "warps_m", "warps_k"):
        if getattr(hint, name) != 1:
            yield f"{row.family} needs {name}=1, got {getattr(hint, name)}"
    if hint.pipeline != "tma" or hint.dependent_launch:
        yield f"{row.family} needs pipeline='tma' and has no dependent launch"
    if hint.persistent or hint.multicast:
        yield f"{row.family} takes neither persistent nor multicast: its blocks always persist, and pair by its shape"
    if hint.stages < 2:
        yield f"stages={hint.stages} is too few: a ring has at least 2"
    # A stager skips the steps of the others, and would mistake a barrier's phase if it fell a whole ring behind.
    least, most = (1, min(hint.stages, 4)) if config.needs_stagers else (0, 0)
    if not least <= config.stagers <= most:
        low, high = ((config.FIRST_STAGER + count) * WARP for count in (least, most))
        yield f"threads={hint.threads} must be from {low} to {high}: six warps, and {least} to {most} that stage"
    if config.columns > target.tensor_columns:
        yield f"needs {config.columns} columns of tensor memory, {target.name} has {target.tensor_columns}"
    yield from _shared_violations(config)


def _shared_violations(config: Config | TensorConfig) -> Iterator[str]:
    if config.shared_bytes > (limit := config.target.shared_bytes):
        yield f"needs {config.shared_bytes} B of shared memory, {config.target.name} has {limit}; lower stages or tiles"


def _pipeline_violations(config: Config) -> Iterator[str]:
    problem, hint, target, row = config.problem, config.hint, config.target, config.instruction
    if hint.stages < 2:
        yield f"stages={hint.stages} is too few: a ring has at least 2"
    if hint.pipeline not in ("cp.async", "tma"):
        yield f"pipeline={hint.pipeline!r} is AMD's; use 'cp.async' or 'tma'"
    if hint.pipeline != "tma":
        if row.asynchronous:
            yield f"{row.family} needs pipeline='tma'"
        if hint.dependent_launch:
            yield "dependent_launch needs pipeline='tma'"
        return
    if "tma" not in target.features:
        yield f"{target.name} has no TMA; use pipeline='cp.async'"
    if hint.dependent_launch and "dependent_launch" not in target.features:
        yield f"{target.name} has no dependent launch"
    if hint.dependent_launch and problem.experts:
        yield "a grouped product has no dependent launch: a block must read the offsets before it does anything"
    if problem.k is None:
        yield "pipeline='tma' needs k to be a constant"
    if config.consumers < WARPGROUP or (config.needs_stagers and not config.stagers):
        warps = "two to four producer warps: TMA cannot copy everything" if config.needs_stagers else "a producer warp"
        yield f"threads={hint.threads} must be whole warpgroups and {warps}"
    tiles = {"a": config.weight_tiles[0], "b": config.token_tile}
    if (rows := max(tile.rows * (config.stagings[side] not in BY_THREADS) for side, tile in tiles.items())) > TMA_BOX:
        yield f"a tile has {rows} rows and TMA copies at most {TMA_BOX}; lower the block sizes"
    if hint.copied_scales and max((tile.rows for tile in config.stage.scales.values()), default=0) > TMA_BOX:
        yield f"TMA copies at most {TMA_BOX} rows of scales; lower the block sizes"
    if (hint.persistent or hint.multicast) and (problem.experts or config.blocks_k > 1):
        yield "persistent and multicast are for blocks that sum all of k, in a product that is not grouped"
    if hint.persistent and (not row.asynchronous or hint.warps_k > 1 or hint.block_m % (16 * hint.warps_m)):
        yield "persistent needs wgmma, warps_k=1, and a multiple of 16 tokens for each warpgroup"
    if (side := config.multicast) and target.cluster_blocks < 2:
        yield f"multicast needs a cluster of two blocks, and {target.name} has none"
    elif side and (config.stagings[side] in BY_THREADS or tiles[side].rows % (16 if tiles[side].swizzled else 2)):
        yield "multicast needs TMA to copy the larger operand's tile, in two halves of whole swizzles"


def _amd_pipeline_violations(config: Config) -> Iterator[str]:
    problem, hint, target = config.problem, config.hint, config.target
    if hint.dependent_launch:
        yield f"{target.name} has no dependent launch"
    if config.blocks_k > 1 and (problem.experts or config.instruction.bits == 64):
        yield f"split_k={hint.split_k} must equal warps_k in a grouped product, and in float64"
    if config.blocks_k > 1 and problem.n is None:
        yield f"split_k={hint.split_k} must equal warps_k while n is symbolic"
    if hint.pipeline != "tdm":
        if (hint.pipeline, hint.stages) != ("registers", 2):
            yield f"{config.instruction.family} needs pipeline='registers' with stages=2, or 'tdm' where there is one"
        return
    if "tdm" not in target.features:
        yield f"{target.name} has no Tensor Data Mover; use pipeline='registers'"
    if hint.stages > _DEEPEST_TDM_RING:
        yield f"stages={hint.stages} is too many: the Tensor Data Mover's ring has 1 to {_DEEPEST_TDM_RING}"
    if all(staging in BY_THREADS for staging in config.stagings.values()):
        yield "the Tensor Data Mover can copy neither operand; use pipeline='registers'"
    if hint.split_barrier and hint.stages < 2:
        yield "split_barrier needs at least 2 stages: with one, nothing can run while the slot is filled"
    for name in _TDM_OPTIONS[1:]:
        if getattr(hint, name) and hint.stages != 2:
            yield f"{name} needs stages=2, got {hint.stages}"
    if hint.alternate_issuers and hint.threads < 4 * target.lanes:
        yield f"alternate_issuers needs two pairs of waves, and threads={hint.threads} launches fewer"
    if (hint.split_barrier or hint.early_refill) and config.promotes:
        yield "split_barrier and early_refill need a slot to be read before its products, and its scales come after"


def _tile_violations(config: Config) -> Iterator[str]:
    problem, hint, target, row = config.problem, config.hint, config.target, config.instruction
    if not config.warps_n or config.consumers % (row.threads * hint.warps_m * hint.warps_k):
        yield (
            f"the {config.consumers} threads that multiply are not a multiple of "
            f"{row.threads} x warps_m={hint.warps_m} x warps_k={hint.warps_k}"
        )
    elif hint.block_n % (config.warps_n * row.m):
        yield f"block_n={hint.block_n} is not a multiple of {row.m} x the {config.warps_n} warps along n"
    if hint.block_m % (hint.warps_m * row.n):
        yield f"block_m={hint.block_m} is not a multiple of {row.n} x warps_m={hint.warps_m}"
    if hint.block_k.bit_count() != 1 or hint.block_k % (row.line_k * hint.warps_k):
        yield f"block_k={hint.block_k} must be a power of two and a multiple of {row.line_k} x warps_k={hint.warps_k}"
    if any(tile.row_bytes % tile.panel_bytes for tile in config.stage.scales.values() if tile.row_bytes):
        yield f"a tile with a scale for each row has at most {TMA_BOX} rows, or a multiple of that"
    if problem.k is None and config.blocks_k > 1:
        yield f"split_k={hint.split_k} must equal warps_k while k is symbolic"
    if config.stagings["a"] == "mn_major" and hint.block_n not in (16, 32) and hint.block_n % SLAB:
        yield f"block_n={hint.block_n} must be 16, 32 or a multiple of {SLAB} when B is stored [k, n]"
    if hint.split_k % hint.warps_k:
        yield f"split_k={hint.split_k} is not a multiple of warps_k={hint.warps_k}"
    if config.cluster > target.cluster_blocks:
        yield (
            f"split_k={hint.split_k} needs a cluster of {config.cluster} blocks and {target.name} allows "
            f"{target.cluster_blocks}; lower it, or raise warps_k"
        )
    if problem.k and config.blocks_k > (steps := ceil_div(problem.k, hint.block_k)):
        yield f"split_k={hint.split_k} leaves a block with no work: k={problem.k} is {steps} steps of block_k"


def _resource_violations(config: Config) -> Iterator[str]:
    yield from _shared_violations(config)
    if config.consumers <= 0 or config.hint.threads < WARP:
        return
    if config.registers > (limit := config.register_limit(1)):
        yield f"needs about {config.registers} registers a thread and can have {limit}; lower the tile or add warps"
    # ptxas wants one instruction's operands, and 26 registers more, to fit before the hand-over too.
    elif (needed := config.instruction.slots("c") + 30) > (limit := config.launch_registers(1)):
        yield f"{config.instruction.name} needs {needed} registers at launch and can have {limit}; lower threads"


def _scalar_violations(problem: Problem, hint: Hint) -> Iterator[str]:
    rows, columns = scalar_thread_grid(hint)
    if hint.threads % rows or hint.block_m % rows or hint.block_n % columns:
        yield f"{hint.threads} threads in {rows} rows do not divide the {hint.block_m} x {hint.block_n} tile"
    if (outputs := hint.block_m * hint.block_n // hint.threads) > 64:
        yield f"a thread would hold {outputs} sums and the scalar template allows 64; lower the tile"
    for name in ("stages", "split_k", "warps_m", "warps_k"):
        if getattr(hint, name) != 1:
            yield f"the scalar template needs {name}=1, got {getattr(hint, name)}"
    if hint.pipeline in ("tma", "tdm") or hint.dependent_launch or hint.prepass or hint.late_scales:
        yield "the scalar template has no TMA, dependent launch, prepass or late scales"
    element = max(32, *(_type_bits(dtype) for dtype in (problem.a.dtype, problem.b.dtype, problem.out_dtype))) // 8
    if (needed := (hint.block_m + hint.block_n) * (hint.block_k + 1) * element) > _STATIC_SHARED_BYTES:
        yield f"needs {needed} B of shared memory and the scalar template has {_STATIC_SHARED_BYTES}; lower block_k"
