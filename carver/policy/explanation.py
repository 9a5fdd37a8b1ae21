"""Saying what the policy chose, and why."""

from collections.abc import Iterator, Sequence

from carver._config import SCALAR, Config, TensorConfig, config_of
from carver._staging import (
    DECODED,
    STAGINGS,
    is_float32,
    is_sorted,
    operand_of,
    prepass_obstacle,
    row_alignment,
    software_scales,
)
from carver._violations import instruction_violations
from carver.hint import Hint
from carver.intrinsics.catalogue import LINE, SERIES, Instruction
from carver.policy import compiler_search, rivals, search, space
from carver.policy.rivals import Candidate
from carver.problem import Problem
from carver.targets import Target

_TILES_SHOWN = 5
_BOUNDS = {
    "memory": "moving each operand from memory once",
    "tensor cores": "the multiply-adds of the busiest SM",
    "instruction issue": "decoding, loading fragments and copying",
    "shared memory": "filling the ring and reading it",
    "L2": "fetching the operands again for each tile",
    "latency": "waiting within each step, with too little else to run",
    "staging": "the warps that write what TMA cannot copy",
    "fixed": "the launch, the start of each wave and the epilogue",
    "prepass": "writing the tokens to a workspace",
    "second kernel": "adding up the parts of k",
}


def obstacles(problem: Problem, target: Target) -> Iterator[str]:
    """Yield why instructions cannot be used: for each feature, the reasons of the rows that fit the operands best."""
    scaled, usable = problem.a.scales or problem.b.scales, [row for row, *_ in space.usable_series(problem, target)]
    nearest: dict[tuple[str, int, bool], list[str]] = {}
    for row, *_ in SERIES.values():
        # AMD's generations share little, so what the others have is beside the point.
        if (row.llvm or target.kind == "rocm") and row.feature not in target.features:
            continue
        if row.bits == 64 and problem.a.dtype != row.a_dtype:
            continue
        sides = ((problem.b, row.a_dtype), (problem.a, row.b_dtype))
        if row.bits < 16 and not all(side.narrow and side.narrow._fits(dtype) for side, dtype in sides):
            continue
        if (row.bits == 32 and not is_float32(problem)) or (row.scaling and not scaled):
            continue
        key, reasons = _kind(row), list(instruction_violations(problem, row, target))
        reasons = reasons if row.feature in target.features else reasons[:1]
        if key not in nearest or len(reasons) < len(nearest[key]):
            nearest[key] = reasons
    # What a wider instruction lacks is beside the point if a narrower one serves.
    served = min((_kind(row)[1] for row in usable), default=32)
    if not usable and not problem.b.narrow and all("int" in side.dtype for side in (problem.a, problem.b)):
        yield (
            "integer instructions need the values of each operand to fit int8 or uint8, and their sum 32 bits; "
            "take any zero point out of the sum, and correct for it in the epilogue"
        )
    if target.kind == "rocm" and problem.a.narrow and problem.b.narrow and not any(bits == 8 for _, bits, _ in nearest):
        widened = ", so both are widened exactly" * (served == 16)
        yield f"{target.name} has no instruction for {problem.a.narrow.element} x {problem.b.narrow.element}{widened}"
    kept = (reasons for (_, bits, _), reasons in nearest.items() if bits <= served)
    yield from dict.fromkeys(reason for reasons in kept for reason in reasons)


def _kind(row: Instruction) -> tuple[str, int, bool]:
    return row.feature, max(row.bits, 8), bool(row.scaling)


def explain(problem: Problem, target: Target, compiler: str | None = None) -> str:
    lines = [f"problem: {problem}", f"target: {target.name} ({target.arch})"]
    if compiler is not None:
        chosen, *others = rivals.for_compiler(problem, target, compiler)
        lines[-1] += f", for {compiler}"
        lines += compiler_search.notes(problem, target, compiler)
        lines.append(f"chosen: {_tile(chosen.hint)}, predicted {chosen.hint.predicted_us:.1f} us")
        lines.append(f"  {chosen.hint.stages} stages by {chosen.hint.pipeline}")
        return "\n".join([*lines, *_reasons(problem, target, search.TYPICAL_EXTENT, chosen, others)])
    lines += [f"Ruled out: {reason}." for reason in obstacles(problem, target)]
    served, said, name = 0, [""], "m" if problem.m is None or problem.n is not None else "n"
    for limit, hint in search.dispatch(problem, target):
        if (extent := getattr(problem, name)) is None:
            lines += ["", f"{served + 1} to {limit} tokens:" if limit else f"{served + 1} tokens and more:"]
        if (ways := list(_ways(problem, target, hint))) != said:
            lines += (said := ways)
        lines += _choice(problem, target, hint, name, extent or search.ranked_at(limit)[-1])
        served = limit or 0
    return "\n".join(lines)


def _ways(problem: Problem, target: Target, hint: Hint) -> Iterator[str]:
    """Yield how each operand and its scales reach the instruction."""
    if hint.instruction == SCALAR:
        return
    config = config_of(problem, hint, target)
    for name, operand in zip("AB", "ab" if hint.transposed else "ba", strict=True):
        staging = config.stagings[operand]
        reason = _why_computed(config, operand) if staging == "computed" else ""
        if staging == "prepared":
            reason = _why_prepared(config, operand, may_be_weights=name == "B")
        yield f"{name} is {STAGINGS[staging]}{reason}."
        if operand in software_scales(config.problem, config.instruction) or (operand == "a" and hint.late_scales):
            yield f"{name}'s scales are applied in software, to partial sums."
    if isinstance(config, Config) and config.promotes:
        yield f"Each {config.promoted_k} of k is summed apart, then added in float32."


def _why_prepared(config: Config | TensorConfig, operand: str, *, may_be_weights: bool) -> str:
    problem, row = config.problem, config.instruction
    if is_sorted(problem, row):
        return ": it must follow the order of k in the repack"
    is_open = may_be_weights and not (problem.a.constant or problem.b.constant)
    remedy = "; if it is the weights, name its buffers in `constants` to have it repacked once" * is_open
    if row_alignment(problem, row, operand) < LINE:
        return f": its rows do not begin lines of {LINE} bytes, which slows each copy of them{remedy}"
    return f": it does not lie along k in such rows{remedy}"


def _why_computed(config: Config | TensorConfig, operand: str) -> str:
    side = operand_of(config.problem, operand)
    if side.layout == "computed" and not side.format and not side.narrow:
        return ": no decoder is exact for its expression"
    is_decoded = (side.format and config.instruction.bits == 16) or (side.narrow and side.narrow.nibbles)
    if operand == "b" and is_decoded and config.stagings["a"] in DECODED:
        return ": only one operand can be decoded in registers"
    # A transposed hint may put the only codes in the tokens' place.
    is_weights = operand == "a" or bool(side.format and not config.problem.b.format)
    remedy = "; name its buffers in `constants` to have it repacked" * (is_weights and not side.constant)
    if is_decoded and (
        side.narrow.row_bytes if side.narrow and config.instruction.bits < 16 else side.layout == "k_major"
    ):
        return f": this kernel cannot decode its codes where they lie{remedy}"
    if operand == "b" and (reason := prepass_obstacle(config.problem, config.instruction)):
        return f": it does not lie along k in 16-byte-aligned rows, and has no prepass because {reason}{remedy}"
    return f": it does not lie along k in 16-byte-aligned rows of a type that can be read in place{remedy}"


def _choice(problem: Problem, target: Target, hint: Hint, axis: str, tokens: int) -> Iterator[str]:
    yield f"chosen: {_tile(hint)}, predicted {hint.predicted_us:.1f} us at {axis}={tokens}"
    if hint.instruction == SCALAR:
        yield "  the scalar template, because no matrix instruction serves this problem"
        return
    config = config_of(problem, hint, target)
    yield f"  {hint.stages} stages by {hint.pipeline}, in {config.shared_bytes} B of shared memory"
    if isinstance(config, TensorConfig):
        yield f"  {config.columns} columns of tensor memory, with room for {config.accumulators} tiles of sums"
    elif hint.split_k > 1:
        yield f"  k is split {hint.split_k} ways: {hint.warps_k} within a block x {config.blocks_k} across blocks"
    chosen, *others = rivals.for_carver(problem, target, hint, tokens)
    yield from _reasons(problem, target, tokens, chosen, others)
    ranked = {candidate.family for candidate in (chosen, *others)}
    usable = dict.fromkeys(rows[0].family for rows in space.usable_series(problem, target))
    for family in (family for family in usable if family not in ranked):
        yield f"  {family} suits the operands, but none of its tiles fits or can read the weights as they are repacked"


def _reasons(
    problem: Problem, target: Target, tokens: int, chosen: Candidate, others: Sequence[Candidate]
) -> Iterator[str]:
    """Yield a choice's costs, what bounds it, and why the best of the others lost."""
    estimate, roof = chosen.estimate, rivals.roofline(problem, target, chosen.hint, tokens)
    yield f"  {estimate.blocks} blocks on {target.sms} SMs, {estimate.blocks_per_sm} at a time on each"
    parts = sorted(estimate.parts_us.items(), key=lambda part: -part[1])
    yield "  each cost alone, in us: " + ", ".join(f"{name} {us:.1f}" for name, us in parts)
    yield f"  bound by {chosen.bound}" + (f": {_BOUNDS[chosen.bound]}" if chosen.bound in _BOUNDS else "")
    yield (
        f"  the roofline is {roof.us:.1f} us, set by {'memory' if roof.is_memory_bound else 'the tensor cores'} at "
        f"{roof.flops / roof.bytes:.1f} flops a byte; the prediction reaches {roof.us / estimate.us:.0%} of that"
    )
    families = {other.family: other for other in reversed(others) if other.family != chosen.family}
    for family, best in families.items():
        yield f"  {family} can run too, but its best tile is {_time(best)}: {rivals.why_it_lost(best, chosen)}"
    if tiles := [other for other in others if other.family == chosen.family][:_TILES_SHOWN]:
        yield "  the next tiles, each with its best ring:"
        yield from (f"    {_tile(x.hint, named=False)}, {_time(x)}: {rivals.why_it_lost(x, chosen)}" for x in tiles)


def _tile(hint: Hint, *, named: bool = True) -> str:
    tile = f"{hint.block_m} x {hint.block_n} x {hint.block_k}, {hint.threads} threads"
    return f"{hint.instruction}, tile {tile}" if named else tile + f", split_k={hint.split_k}" * (hint.split_k > 1)


def _time(candidate: Candidate) -> str:
    return f"predicted at {candidate.estimate.us:.1f} us"


def table(hints: Sequence[Hint], extra: dict[str, list[str]] | None = None) -> str:
    """Return hints as aligned text, with any further columns."""
    return aligned(hint_columns(hints) | (extra or {}))


def hint_columns(hints: Sequence[Hint]) -> dict[str, list[str]]:
    """Return the cells of each field, but for options that all leave off."""
    names = [name for name in hints[0].to_dict() if name not in ("version", "predicted_us")]
    names = [name for name in names if any(getattr(hint, name) is not False for hint in hints)]
    columns = {name: [str(getattr(hint, name)) for hint in hints] for name in names}
    return columns | {"predicted_us": [f"{hint.predicted_us:.1f}" for hint in hints]}


def aligned(columns: dict[str, list[str]]) -> str:
    widths = [max(map(len, (name, *cells))) for name, cells in columns.items()]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)
