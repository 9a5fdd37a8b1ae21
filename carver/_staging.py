"""How an operand meets an instruction. Its "a" is the problem's B, the weights, and its "b" the tokens."""

from collections.abc import Callable, Hashable
from functools import wraps
from math import gcd
from typing import Any, TypeVar, cast

from carver.formats import Scales, _type_bits
from carver.intrinsics.catalogue import LINE, Instruction
from carver.problem import Operand, Problem

# How an operand reaches shared memory, by name.
STAGINGS = {
    "k_major": "copied as it lies",
    "mn_major": "copied as it lies and transposed as it is read",
    "padded": "copied by TMA, which pads each element to a byte",
    "packed": "read in its own packing and decoded in registers; naming its buffers as constants lets it be repacked",
    "repacked": "repacked once into fragment order, then decoded in registers",
    "rearranged": "repacked once into aligned rows of the instruction's type",
    "prepared": "written to a workspace by a first kernel, in aligned rows of the instruction's type",
    "rows": "copied as it lies by the Tensor Data Mover, which needs no aligned rows, or else gathered in short runs",
    "runs": "gathered in short runs, since it is no matrix with 16-byte-aligned rows",
    "shifted": "copied in the aligned pieces that cover each row, and shifted into place as it is read",
    "sorted": "read whole by each block, which sorts them along k as the repack has sorted the weights",
    "computed": "computed element by element into shared memory, which is slow",
}
BY_THREADS = ("runs", "shifted", "computed")  # TMA can do the others
DECODED = ("packed", "repacked")
REPACKS = ("repacked", "rearranged")

SECTOR = 32  # bytes that the L2 reads or writes as one
SHORTEST_ROW_IN_LINES = 1024  # bytes of a repacked row that is filled up to whole lines, which so adds under an eighth
_LONGEST_SORTED_IN_LDS = 30 * 1024
_MOST_INTEGER_TERMS = 1 << 15  # products of two bytes that an int32 is sure to hold


_Fact = TypeVar("_Fact", bound=Callable[..., Any])


def once_a_series(fact: _Fact) -> _Fact:
    """Remember what a function says of a problem and an instruction. Of m and n, only m = 1 may matter to it."""

    @wraps(fact)
    def remembered(problem: Problem, row: Instruction, *others: Hashable) -> Any:
        key = fact.__name__, row.series, others
        try:
            return problem._derived[key]
        except KeyError:
            return problem._derived.setdefault(key, fact(problem, row, *others))

    return cast(_Fact, remembered)


def operand_of(problem: Problem, operand: str) -> Operand:
    return problem.b if operand == "a" else problem.a


def is_float32(problem: Problem) -> bool:
    """Whether one operand is float32, and float32 holds the other."""
    types = {problem.a.dtype, problem.b.dtype}
    return "float32" in types and all(dtype == "float32" or _type_bits(dtype) <= 16 for dtype in types)


@once_a_series
def staging_of(problem: Problem, row: Instruction, operand: str) -> str:
    side, is_weights, tokens = operand_of(problem, operand), operand == "a", tokens_place(problem, row)
    if not is_weights and tokens == "a":
        return "rearranged"
    repacks = is_weights and side.constant and all((problem.batch, problem.n, problem.k))
    repacks = repacks and bool(row.llvm or not row.scaling)  # NVIDIA's scaled instructions have their own repack.
    if side.format and side.format.indexed:  # Sorting k would break up the groups of other scales.
        fits = not row.llvm or (problem.k or 0) <= _LONGEST_SORTED_IN_LDS
        repacks = repacks and fits and not software_scales(problem, row)
    staging = _as_stored(problem, row, operand, repacks)
    staging = "rearranged" if repacks and _gains_from_lines(problem, row) else staging
    # Tensor memory's instructions read whole tiles along k, and the warps that stage them only compute.
    staging = "computed" if row.accumulator == "tensor" and staging in ("packed", "mn_major", "runs") else staging
    staging = "computed" if row.llvm and staging == "packed" else staging
    staging = "rows" if staging == "runs" and side.runs_are_rows and row.feature == "gfx1250" else staging
    if not is_weights and _is_one_row(problem, row) and not problem._prepass:
        staging = "k_major"
    if problem._shifted_tokens and not is_weights and not shifting_obstacle(problem, row):
        staging = "shifted"
    if not is_weights and is_sorted(problem, row) and not sorting_obstacle(problem, row):
        staging = "sorted"
    gains = staging in BY_THREADS or row_alignment(problem, row, operand) < LINE
    return "prepared" if problem._prepass and operand == tokens and (gains or is_sorted(problem, row)) else staging


@once_a_series
def tokens_place(problem: Problem, row: Instruction) -> str:
    """Return the instruction's operand that a prepass would write, while a repack serves the other.

    That is "b", but a scale for each token and group costs less on "a". Rows are the same repack on either side.
    """
    is_symmetric = row.bits == 8 and row.a_dtype == row.b_dtype and row.accumulator == "registers" and not row.llvm
    gains = is_symmetric and problem.a.constant and not problem.b.constant and "a" in software_scales(problem, row)
    return "a" if gains and staging_of(problem._transposed(), row, "a") == "rearranged" else "b"


def with_tokens_first(problem: Problem, row: Instruction) -> Problem:
    """Return the problem whose A a prepass would write."""
    return problem._transposed() if tokens_place(problem, row) == "a" else problem


def is_repacked(problem: Problem, row: Instruction) -> bool:
    return staging_of(with_tokens_first(problem, row), row, "a") in REPACKS


def _is_one_row(problem: Problem, row: Instruction) -> bool:
    """Whether the tokens are a vector of any length, whose end NVIDIA's copies can fill up with zeros."""
    return _are_ragged(problem, row) and problem.m == problem.batch == 1 and not (problem.a.constant or row.llvm)


def _are_ragged(problem: Problem, row: Instruction) -> bool:
    """Whether the tokens are stored in the instruction's type, in rows along k that are not aligned."""
    if narrow := problem.a.narrow:
        return problem.a._ragged_rows and row.bits == 8 and narrow.element == row.dtype("b")
    return problem.a._ragged_rows and row.bits == 16


@once_a_series
def row_alignment(problem: Problem, row: Instruction, operand: str) -> int:
    """Return the bytes, up to a line, to which the rows are aligned that NVIDIA's copies would read in place."""
    pitch = _pitch_in_place(problem, row, operand)
    return gcd(pitch, LINE) if pitch > LINE else LINE


def _pitch_in_place(problem: Problem, row: Instruction, operand: str) -> int:
    """Return the bytes from row to row of elements that NVIDIA's copies can read in place, or else 0."""
    side, staging = operand_of(problem, operand), _as_stored(problem, row, operand, False)
    if row.llvm or staging not in ("k_major", "mn_major"):
        return 0
    dense = (problem.k or 0) * row.bits // 8 if staging == "k_major" else 0
    return side.narrow.row_bytes if side.narrow and row.bits < 16 else side._pitch_bytes or dense


def _gains_from_lines(problem: Problem, row: Instruction) -> bool:
    """Whether weights that could be read in place are better repacked, so that each row begins a line.

    Users store the result, so this is a rule. Rows that are aligned to half a line gained only 5% on an H100.
    """
    if min(_pitch_in_place(problem, row, "a"), (problem.k or 0) * row.bits // 8) < SHORTEST_ROW_IN_LINES:
        return False
    return row_alignment(problem, row, "a") < LINE // 2


def is_sorted(problem: Problem, row: Instruction) -> bool:
    """Whether the repack orders k by a group index, which the tokens must follow."""
    format = problem.b.format
    return bool(format and format.indexed) and row.bits == 16 and staging_of(problem, row, "a") == "repacked"


@once_a_series
def prepass_obstacle(problem: Problem, row: Instruction) -> str | None:
    """Return why the tokens are not to be written to a workspace, or None if they may be."""
    problem = with_tokens_first(problem, row)
    tokens, weights = problem.a, problem.b
    if is_sorted(problem, row):
        return None
    if staging_of(problem, row, "b") not in (*BY_THREADS, "prepared") and row_alignment(problem, row, "b") == LINE:
        return "the tokens can be copied as they lie"
    if not problem.k:
        return "k is not a constant"
    if tokens.windows:
        return "the tokens are overlapping windows, which a workspace would repeat"
    # With nothing to tell them apart, what is decoded may be the weights, and those are never written out.
    has_weights = weights.format or weights.narrow or weights.constant
    if tokens.constant or not (has_weights or is_only_moved(problem, row, "b")):
        return "the operand may be the weights"
    return None


def shifting_obstacle(problem: Problem, row: Instruction) -> str | None:
    """Return why the tokens cannot be shifted into place as they are read, or None if they can."""
    if row.b_source != "registers" or row.bits not in (8, 16) or row.llvm:
        return "only NVIDIA's mma of 8 or 16 bits has its lanes read them"
    if tokens_place(problem, row) == "a":
        return "they are the instruction's first operand"
    if not _are_ragged(problem, row) and row_alignment(problem, row, "b") >= SECTOR:
        return "they are no matrix along k with unaligned rows"
    if problem._prepass or is_sorted(problem, row):
        return "a prepass aligns them"
    return None


def sorting_obstacle(problem: Problem, row: Instruction) -> str | None:
    """Return why no block can sort its tokens for itself, or None if it can."""
    if not reads_halves_by_lane(row):
        return "only NVIDIA's 16-bit mma can read what a block has sorted"
    if problem.experts:
        return "the product is grouped"
    if _as_values(problem.a, row, False, False) != "k_major" or (problem.k or 1) % 8:
        return "they are no plain matrix with rows of a multiple of 16 bytes"
    return None


def reads_halves_by_lane(row: Instruction) -> bool:
    """Whether NVIDIA's lanes load the 16-bit tokens, which so may lie in shared memory in any way."""
    return row.b_source == "registers" and row.bits == 16 and not row.llvm


def _as_stored(problem: Problem, row: Instruction, operand: str, repacks: bool) -> str:
    if row.bits >= 16:
        return _as_values(operand_of(problem, operand), row, operand == "a", repacks)
    return _as_elements(problem, row, operand, repacks)


def _as_values(side: Operand, row: Instruction, is_weights: bool, repacks: bool) -> str:
    if _type_bits(side.dtype) != row.bits:
        return "computed"
    if side.format:
        return "repacked" if repacks else "packed" if is_weights and side.layout == "k_major" else "computed"
    if side.layout == "k_major" or (side.layout == "mn_major" and is_weights and row.bits in (16, 64) and not row.llvm):
        return side.layout
    if repacks and side.layout != "computed":  # Computed values would take more room than their sources.
        return "rearranged"
    return "runs" if side.layout == "runs" else "computed"


def _as_elements(problem: Problem, row: Instruction, operand: str, repacks: bool) -> str:
    narrow = operand_of(problem, operand).narrow
    if narrow is None:
        return "computed"
    if repacks and narrow.nibbles and row.bits == 8:
        return "repacked"
    if narrow.element == row.dtype(operand) and narrow.row_bytes:
        if _type_bits(narrow.element) == row.bits:
            return "k_major"
        # TMA can pad 4-bit elements as tcgen05 wants them, in whole lines from rows that are aligned to 32 bytes.
        if row.accumulator == "tensor" and (problem.k or 1) % row.line_k == 0 and narrow.row_bytes % 32 == 0:
            return "padded"
    return "rearranged" if repacks else "runs" if narrow.run_bytes else "computed"


def is_only_moved(problem: Problem, row: Instruction, operand: str) -> bool:
    """Whether an operand that is computed is stored in the instruction's type, and so needs no arithmetic."""
    side = operand_of(problem, operand)
    if side.narrow and row.bits < 16:
        return _type_bits(side.narrow.element) == row.bits == 8 and not side.narrow.nibbles
    return side.layout != "computed" and not side.format and _type_bits(side.dtype) == row.bits


def elements_at_once(problem: Problem, row: Instruction, operand: str) -> int:
    """Return how many elements of a computed operand a thread loads before it stores any."""
    return 32 if is_only_moved(problem, row, operand) else 16


def run_bytes(problem: Problem, row: Instruction, operand: str) -> int:
    side = operand_of(problem, operand)
    return side.narrow.run_bytes if side.narrow and row.bits < 16 else side.run_bytes


def code_bits(problem: Problem, row: Instruction) -> int:
    """Return the room that a code takes in weights that are decoded in registers."""
    return problem.b.format._stored_bits if problem.b.format and row.bits == 16 else 4


@once_a_series
def software_scales(problem: Problem, row: Instruction) -> dict[str, Scales]:
    """Return the scales that neither the operand's values nor the instruction take, and so the partial sums must."""
    scales = {operand: operand_of(problem, operand).scales for operand in "ab" if not row.scaling}
    return {operand: found for operand, found in scales.items() if found and (row.bits < 16 or not found.folded)}


@once_a_series
def loose_scales(problem: Problem, row: Instruction) -> list[str]:
    """Return the operands whose scales in software are the user's own. Weights in fragment order take theirs along."""
    repacked = staging_of(problem, row, "a") == "repacked"
    return [operand for operand in software_scales(problem, row) if operand == "b" or not repacked]


def staged_scales(problem: Problem, row: Instruction) -> list[str]:
    """Return the operands whose scales threads must bring."""
    return [] if problem._copied_scales else loose_scales(problem, row)


def has_scales_in_rows(problem: Problem, row: Instruction, operand: str) -> bool:
    """Whether an operand's scales reach shared memory as [row][group], and not as [group][row]."""
    is_copied = problem._copied_scales and operand in loose_scales(problem, row)
    return is_copied and operand_of(problem, operand)._scales_layout == "k_major"


@once_a_series
def copied_scales_obstacle(problem: Problem, row: Instruction) -> str | None:
    """Return why TMA cannot bring the scales, or None if it can."""
    if row.accumulator == "tensor" or not (operands := loose_scales(problem, row)):
        return "the partial sums take none of the user's own"
    for operand in operands:
        layout, scales = operand_of(problem, operand)._scales_layout, software_scales(problem, row)[operand]
        # An expert's tokens start anywhere, and a copy only at a multiple of 16 bytes.
        along_rows = layout == "mn_major" and not (problem.experts and operand == "b")
        if not (along_rows or (layout == "k_major" and scales._fill_lines(problem.k))):
            return "they are no float32 matrix with 16-byte-aligned rows, of groups that divide 128"
    return None


def can_share_weights(problem: Problem, row: Instruction) -> bool:
    """Whether wgmma can read the weights where TMA has put them."""
    is_copied = staging_of(problem, row, "a") in ("k_major", "rearranged", "prepared")
    return row.family == "wgmma" and row.bits <= 16 and is_copied


@once_a_series
def late_scales_obstacle(problem: Problem, row: Instruction) -> str | None:
    """Return why the scales of weights that are decoded cannot wait for the partial sums, or None if they can."""
    format = problem.b.format
    if not format or not format.factors or row.bits != 16 or staging_of(problem, row, "a") not in DECODED:
        return "the weights are not codes whose decoding in registers ends with a scale"
    if row.llvm:
        return f"a lane of {row.family} holds the sums of other rows than those whose scales it reads"
    if format.group_size % row.k:
        return f"the instruction sums {row.k} along k at once, and a scale serves {format.group_size}"
    if row.accumulator == "tensor" or software_scales(problem, row):
        return "the partial sums are in tensor memory, or already take other scales"
    return None


@once_a_series
def promotes(problem: Problem, row: Instruction) -> bool:
    """Whether the instruction sums only short runs of k, which are then added up in float32."""
    overflows = (
        row.sum_dtype == "int32" and "float" in problem.a.dtype and not 0 < (problem.k or 0) <= _MOST_INTEGER_TERMS
    )
    return row.sums_coarsely or overflows or problem._late_scales or bool(software_scales(problem, row))
