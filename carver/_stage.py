"""What one slot of a ring holds, and what else takes room in shared memory."""

from math import gcd
from typing import NamedTuple

from carver._rounding import ceil_div, round_up
from carver._staging import (
    DECODED,
    code_bits,
    has_scales_in_rows,
    is_sorted,
    loose_scales,
    once_a_series,
    reads_halves_by_lane,
    software_scales,
    staging_of,
    with_tokens_first,
)
from carver.intrinsics.catalogue import WARP, Instruction
from carver.problem import Problem
from carver.targets import Target

BAND = 16  # weight rows that one warp holds of an instruction's A, and that the repack keeps together
LARGEST_GROUP = 128  # the repack repeats the values of a longer group, so that a group never straddles a stage
TMA_BOX = 256  # elements along each side
_PREPASS_ELEMENTS = 1024  # of 16 bits, that one of its blocks writes
MOST_GATHERED_TOKENS = 32  # With more, one block of a prepass sorts a whole row.
# A shorter row is gathered as quickly, unless 16 tokens meet so few weights that most fit in the rings.
_SHORTEST_INTERLEAVED, _SMALL_LAYER = 8192, 4096 * 4096
SORTED_TOKENS = 8  # of a block that sorts them itself. With 16 that was slower than a prepass.
SHIFT_PADDING = 32  # bytes after a shifted row: its last piece, and as much again to move the next row to other banks


def stored_group(group_size: int) -> int:
    """Return the length of the runs of k for which a kernel fetches a group's values."""
    return gcd(group_size, LARGEST_GROUP)


class Tile(NamedTuple):
    """A window of a matrix in one stage of shared memory, stored as panels that are each one TMA box."""

    rows: int
    row_bytes: int
    swizzled: bool
    padding: int = 0  # bytes after each row of a panel, where the copy cannot swizzle
    bank_bytes: int = 128
    before_swizzled: bool = False  # a swizzled tile may follow it

    @property
    def panel_bytes(self) -> int:
        return min(self.row_bytes, 128 if self.swizzled else 4 * TMA_BOX)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    @property
    def pitch(self) -> int:
        """Bytes from one stage to the next: the swizzle repeats every 1024, and TMA writes to multiples of 128."""
        padding = self.rows * self.padding * ceil_div(self.row_bytes, self.panel_bytes or 1)
        return round_up(self.size + padding, 1024 if self.swizzled or self.before_swizzled else 128)


_SWIZZLED = Tile(0, 0, True)


def lines_of(target: Target, pipeline: str) -> Tile:
    """Return an empty tile with the layout that suits a way of loading. The Tensor Data Mover can only pad."""
    return Tile(0, 0, False, padding=16) if pipeline == "tdm" else Tile(0, 0, True, 0, target.bank_bytes)


@once_a_series
def scale_shares(problem: Problem, row: Instruction, team_m: int) -> dict[str, int]:
    """Return, for each operand with scales in software, how many of a team's rows are staged as one scale."""
    shares = {}
    for operand, scales in software_scales(problem, row).items():
        share = gcd(scales.rows, BAND if operand == "a" else 1 if problem.experts else team_m)
        is_shared = share >= (BAND if operand == "a" else 8) and operand in loose_scales(problem, row)
        shares[operand] = share if is_shared else 1
    return shares


@once_a_series
def table_bytes(problem: Problem, row: Instruction) -> int:
    """Return the shared memory that a decoder fills once and then looks things up in."""
    format = problem.b.format
    if format is None or row.bits != 16 or staging_of(problem, row, "a") not in DECODED:
        return 0
    # A word for each value of a byte, once for each lane, so that no two meet in a bank.
    return 256 * WARP * 4 * (format.decoder == "table")


def is_small_layer(problem: Problem) -> bool:
    return (problem.n or 0) * (problem.k or 0) <= _SMALL_LAYER


def interleaves(problem: Problem, row: Instruction, block_m: int) -> bool:
    """Whether a prepass that sorts k writes a tile's tokens side by side, so that it moves them as one for each k."""
    is_long = (problem.k or 0) >= _SHORTEST_INTERLEAVED
    suits = block_m <= MOST_GATHERED_TOKENS if is_long else block_m == 16 and is_small_layer(problem)
    return suits and problem._prepass and not problem.experts and reads_halves_by_lane(row) and is_sorted(problem, row)


def sorts_lightly(problem: Problem, row: Instruction, block_m: int) -> bool:
    """Whether a prepass that sorts has few small blocks, which can start early beside a ring and displace none."""
    return (problem.k or 0) < _SHORTEST_INTERLEAVED and interleaves(problem, row, block_m)


def sorted_bytes(problem: Problem, row: Instruction, block_k: int, blocks_k: int) -> int:
    """Return the shared memory in which a block keeps the tokens that it has sorted, for all its steps."""
    steps = ceil_div(ceil_div(problem.k or 0, block_k), blocks_k)
    return 2 * SORTED_TOKENS * steps * block_k if staging_of(problem, row, "b") == "sorted" else 0


def prepass_crowds(problem: Problem, row: Instruction, target: Target, count: int) -> bool:
    """Whether there is a prepass with more blocks than the GPU has SMs, or with blocks that hold many threads."""
    if not problem._prepass:
        return False
    m, _, k = with_tokens_first(problem, row)._extents(count)
    return m > MOST_GATHERED_TOKENS if is_sorted(problem, row) else m * k > _PREPASS_ELEMENTS * target.sms


def prepass_bytes(problem: Problem, row: Instruction) -> int:
    """Return the shared memory that a block of the prepass takes from an SM, at most."""
    return problem._prepass * (6 * 1024 + 2 * (problem.k or 0) * is_sorted(problem, row))


class Stage(NamedTuple):
    """The tiles in one slot of the ring."""

    tokens: Tile
    weights: tuple[Tile, ...]  # the values or the codes, then any group values
    scales: dict[str, Tile]  # those in software, as float32
    size: int


@once_a_series
def stage_of(
    problem: Problem,
    row: Instruction,
    block_m: int,
    block_n: int,
    block_k: int,
    warps_m: int = 1,
    lines: Tile = _SWIZZLED,
) -> Stage:
    """`lines` says how the tiles that instructions read are kept free of bank conflicts."""
    format, row_bytes, staging = problem.b.format, block_k * row.bits // 8, staging_of(problem, row, "a")
    weights = [Tile(block_n, row_bytes, *lines[2:])]
    if staging == "repacked":
        weights = [Tile(block_n // row.band, block_k * row.band * code_bits(problem, row) // 8, False)]
        if format and row.bits == 16:
            groups = max(1, block_k // stored_group(format.group_size))
            weights += [Tile(block_n // BAND, groups * BAND * 2, False)] * format.group_values
    elif staging == "packed":
        weights = [Tile(block_n, block_k * code_bits(problem, row) // 8, True)]
    elif staging == "mn_major":
        weights = [Tile(block_k, block_n * row.bits // 8, True)]
    shares, scales = scale_shares(problem, row, block_m // warps_m), {}
    for operand, found in software_scales(problem, row).items():
        rows = block_n if operand == "a" else block_m
        if has_scales_in_rows(problem, row, operand):  # A tile may begin among rows that share a scale.
            count = ceil_div(rows + found.rows - gcd(rows, found.rows), found.rows)
            scales[operand] = Tile(count, 4 * max(4, block_k // found.group_size), False)
        else:
            groups = max(1, block_k // stored_group(found.group_size))
            scales[operand] = Tile(groups, 4 * rows // shares[operand], False)
    tokens = Tile(block_m, row_bytes, *lines[2:])
    if staging_of(problem, row, "b") == "sorted":  # They lie beside the ring.
        tokens = Tile(0, row_bytes, False)
    if staging_of(problem, row, "b") == "shifted":
        tokens = Tile(block_m, row_bytes, False, SHIFT_PADDING, before_swizzled=True)
    return Stage(tokens, tuple(weights), scales, sum(tile.pitch for tile in (tokens, *weights, *scales.values())))
