"""Everything that follows from a hint."""

from dataclasses import replace
from math import gcd

from carver._rounding import ceil_div, round_up
from carver._stage import (
    SORTED_TOKENS,
    Tile,
    interleaves,
    lines_of,
    scale_shares,
    sorted_bytes,
    stage_of,
    stored_group,
    table_bytes,
)
from carver._staging import (
    BY_THREADS,
    code_bits,
    promotes,
    software_scales,
    staged_scales,
    staging_of,
)
from carver.formats import _type_bits
from carver.hint import Hint
from carver.intrinsics.catalogue import CATALOGUE, LINE, SERIES, WARP, WARPGROUP
from carver.problem import Problem
from carver.targets import Target

SCALAR = "scalar"
CHUNK_ROWS, CHUNK_BYTES = 128, 512  # four scales of each of 128 rows are copied to tensor memory together
PARTIAL_PADDING = 4  # floats, so that the four lanes of a quad store their sums to different banks

OUTPUT_PADDING = 16  # bytes after each line of an output tile, for the same reason

MOST_STAGES = 8
MOST_SORTED_SEGMENTS = 20  # of a grouped product, for its blocks to take the longest tiles first
_MOST_WIDTHS, _NARROWEST_WIDTH = 8, 32  # A tile of 64 gained nothing from narrower ones, but one of up to 32 does.


class Config:
    """The geometry of a matrix kernel. A team is the threads that issue one instruction: a warp or a warpgroup."""

    def __init__(self, problem: Problem, hint: Hint, target: Target) -> None:
        self.problem, self.hint, self.target = problem, hint, target
        self.instruction = row = CATALOGUE[hint.instruction]
        self.stagings = {operand: staging_of(problem, row, operand) for operand in "ab"}
        self._lines = lines_of(target, hint.pipeline)
        self.stage = stage_of(problem, row, hint.block_m, hint.block_n, hint.block_k, hint.warps_m, self._lines)
        self.token_tile, self.weight_tiles = self.stage.tokens, self.stage.weights
        self.interleaved = interleaves(problem, row, hint.block_m) and not hint.multicast
        self._share_out()
        self._divide_a_step()
        self._lay_out_memory()
        self.registers = self._registers_on_amd() if row.llvm else self._registers()

    def _share_out(self) -> None:
        """Give the threads their roles, and the teams their parts of the tile."""
        problem, hint, row = self.problem, self.hint, self.instruction
        # The first producer warp drives TMA, and the others take turns to stage what it cannot copy. A whole warpgroup
        # of producers hands its registers to the consumers.
        self.producers = (hint.threads % WARPGROUP or WARPGROUP) if hint.pipeline == "tma" else 0
        self.consumers = hint.threads - self.producers
        self.hands_over = self.producers == WARPGROUP and self.consumers > WARPGROUP
        self.staged_scales = staged_scales(problem, row)
        self.needs_stagers = bool(self.staged_scales) or any(way in BY_THREADS for way in self.stagings.values())
        # A stager skips the steps of the others, and would mistake a barrier's phase if it fell a whole ring behind.
        self.stagers = min(self.producers // WARP - 1, hint.stages) if self.producers and self.needs_stagers else 0
        # The steps whose operands the consumers stage, before they have anything to multiply.
        by_threads = self.stagers and not hint.persistent and any(way in BY_THREADS for way in self.stagings.values())
        most = hint.stages if hint.shifted_tokens else self.consumers // WARP
        self.head_start = min(hint.stages, most) if by_threads else 0
        # The rows that a block sorts for itself, and how many pieces of 16 bytes a thread takes of each.
        self.sorted_rows = min(problem.m or SORTED_TOKENS, SORTED_TOKENS) * (self.stagings["b"] == "sorted")
        self.sorting_turns = ceil_div(problem.k or 0, 8 * max(1, self.consumers)) * bool(self.sorted_rows)
        self.producer_registers = 80 if "computed" in self.stagings.values() else 40 if self.stagers else 32
        # The blocks that share a tile add their sums within a cluster, or else through a workspace and a second kernel.
        self.blocks_k = hint.split_k // hint.warps_k
        self.cluster = 1 if row.llvm else self.blocks_k
        self.multicast = self._operand_to_share() if hint.multicast else None
        self.warps_n = self.consumers // (row.threads * hint.warps_m * hint.warps_k)

        # Instruction tiles of one team. The instruction's m runs along the user's n.
        self.tiles_n = hint.block_n // (max(self.warps_n, 1) * row.m)
        self.tiles_m = hint.block_m // (hint.warps_m * row.n)
        self.warp_k = hint.block_k // hint.warps_k
        self.accumulators = self.tiles_n * self.tiles_m * row.m * row.n // row.threads

    def _operand_to_share(self) -> str:
        """Return the instruction's operand whose tile two blocks share: the larger tile.

        Between equal ones it is the larger matrix, which comes from memory while the other stays in the L2.
        """
        tokens, weights, m, n = self.token_tile.size, self.weight_tiles[0].size, self.problem.m, self.problem.n
        if tokens == weights and set(self.stagings.values()) <= {"k_major", "rearranged", "prepared"} and m and n:
            return "a" if m < n and ceil_div(m, self.hint.block_m) % 2 == 0 else "b"
        return "b" if tokens >= weights else "a"

    def _divide_a_step(self) -> None:
        """Find the k that is in registers at once, and the k that is summed apart."""
        problem, hint, row = self.problem, self.hint, self.instruction
        self.promotes = promotes(problem, row)
        if row.llvm:
            roomy = True
        elif self.promotes:
            roomy = row.asynchronous or self.tiles_m <= 4
        elif row.asynchronous:  # It needs two chunks a stage to overlap them.
            roomy = self.warp_k > row.line_k and self.accumulators + 32 * self.tiles_n <= 160
        else:
            roomy = self.accumulators <= 32 and self.tiles_m <= 2
        self.chunk_k = row.line_k if roomy else max(row.k, row.line_k // 2)
        self.scale_groups = {side: stored_group(x.group_size) for side, x in software_scales(problem, row).items()}
        self.scale_shares = scale_shares(problem, row, hint.block_m // hint.warps_m)
        late = [stored_group(problem.b.format.group_size)] if hint.late_scales and problem.b.format else []
        longest = min([self.warp_k, *self.scale_groups.values(), *late])
        if (
            self.scale_groups
            and row.asynchronous
            and self.accumulators + self.accumulators // max(1, self.tiles_n) <= 160
        ):
            self.chunk_k = max(self.chunk_k, longest)  # Each promotion stops the warpgroup, so there are few.
        if hint.shared_weights:
            self.chunk_k = min(longest, row.line_k) if row.sums_coarsely else longest
        self.promoted_k = min(self.chunk_k, longest)
        # A run that is long enough is multiplied in two halves, and each is loaded while the other multiplies.
        self.in_halves = (
            self.promotes
            and row.asynchronous
            and not (hint.late_scales or hint.shared_weights)
            and longest >= row.line_k
        )
        if self.in_halves:
            self.promoted_k = min(longest, max(self.chunk_k, row.line_k))
            self.chunk_k = self.promoted_k // 2

    def _lay_out_memory(self) -> None:
        """A decoder's table and sorted tokens follow the ring. The partial sums reuse all. The barriers come last."""
        problem, hint, row = self.problem, self.hint, self.instruction
        self.table_offset = hint.stages * self.stage.size
        self.sorted_offset = self.table_offset + table_bytes(problem, row)
        self.sorted_bytes = sorted_bytes(problem, row, hint.block_k, max(1, self.blocks_k))
        padded_sums = hint.block_m * hint.block_n + PARTIAL_PADDING * max(hint.block_m, hint.block_n)
        # An LDS is small, so with nothing to add the tile goes through it in the output's type.
        self.stages_output = bool(row.llvm) and hint.split_k == 1
        last_tile = hint.warps_k * padded_sums * _type_bits(row.sum_dtype) // 8
        if self.stages_output:
            padding = OUTPUT_PADDING * max(hint.block_m, hint.block_n)
            last_tile = hint.block_m * hint.block_n * _type_bits(problem.out_dtype) // 8 + padding
        self.barrier_offset = max(self.sorted_offset + self.sorted_bytes, last_tile)
        if hint.persistent:  # The ring is never idle, so each team has room of its own for pieces of the output.
            self.output_offset = round_up(self.sorted_offset, 1024)
            self.piece_m = gcd(hint.block_m // hint.warps_m, row.m)
            self.piece_bytes, teams = 2 * row.m * self.piece_m, max(1, self.consumers // row.threads)
            pieces = max(1, self.tiles_n * (hint.block_m // hint.warps_m) // self.piece_m)
            room = (self.target.shared_bytes - self.output_offset - 16 * hint.stages) // (teams * self.piece_bytes)
            self.output_rounds = ceil_div(pieces, max(1, room))
            self.pieces_a_round = ceil_div(pieces, self.output_rounds)
            self.barrier_offset = self.output_offset + teams * self.pieces_a_round * self.piece_bytes
        self.shared_bytes = round_up(self.barrier_offset + 16 * hint.stages * bool(self.producers), 128)

    def _registers_on_amd(self) -> int:
        """Estimate the registers of a thread. The constants follow LLVM 22's code objects."""
        row, hint = self.instruction, self.hint
        sums = self.accumulators * _type_bits(row.sum_dtype) // 32
        fragments = (self.tiles_n + self.tiles_m) * row.m * LINE // (4 * row.threads) * (1 + row.half_filled)
        tiles = {"b": self.token_tile.size, "a": sum(tile.size for tile in self.weight_tiles)}
        staged = [size for side, size in tiles.items() if hint.pipeline != "tdm" or self.stagings[side] in BY_THREADS]
        # A piece in flight takes its words and its address.
        in_flight = 3 * sum(staged) // (8 * hint.threads) + 48 * ("computed" in self.stagings.values())
        scales = 2 * (self.tiles_n + self.tiles_m) * ceil_div(self.warp_k, 128) * bool(row.scaling)
        return (
            sums + self.promotes * (sums // max(1, self.tiles_n) + 48) + fragments + in_flight + scales + sums // 8 + 40
        )

    def _registers(self) -> int:
        """Estimate the registers of a consumer thread. The constants follow ptxas 13.0's reports."""
        row, weights = self.instruction, self.problem.b
        fragments = self.tiles_n * self.chunk_k // row.k * row.registers("a") * (not self.hint.shared_weights)
        if self.promotes:  # one tile's weights and partial sums, and the scales unless the tokens share theirs
            fragments *= 1 + self.in_halves
            fragments = (
                (fragments + self.accumulators) // max(1, self.tiles_n) - 8 + 16 * (self.scale_shares.get("b") == 1)
            )
        elif row.asynchronous:
            fragments *= 2
        if row.b_source == "registers":
            fragments += min(self.tiles_m, 4) * self.chunk_k // row.k * row.registers("b")
            fragments += 16 * self.hint.shifted_tokens  # words on their way to be shifted
        values = 0
        if weights.format and self.stagings["a"] == "packed":  # this stage's, and the next one's in flight
            groups = max(1, self.warp_k // stored_group(weights.format.group_size))
            values = 3 * self.tiles_n * groups * weights.format.group_values
        if weights.format and row.bits == 16 and self.stagings["a"] != "computed":
            values += 2 * self.tiles_n * max(0, weights.format.group_values - 1) + 8 * weights.format.widened
            values += 8 * (code_bits(self.problem, row) == 8) + 8 * weights.format.indexed
        if "computed" in self.stagings.values() and not self.producers:
            values += 40
        if row.scaling:
            values += 2 * (self.tiles_n + self.tiles_m) * (self.warp_k // (4 * row.scaling.block)) + 16
        sums = self.accumulators * _type_bits(row.sum_dtype) // 32
        sorting = 4 * self.sorting_turns * (self.sorted_rows + 1) + 20  # the pieces and their places, before the loop
        return max(sums + fragments + values + (32 if self.producers else 48), sorting)

    def trims(self, operand: str) -> bool:
        """Whether TMA's copies stop at an operand's last row, should that lie within the first tile."""
        problem, hint = self.problem, self.hint
        rows, size = (problem.n, hint.block_n) if operand == "a" else (problem.m, hint.block_m)
        is_copied = hint.pipeline == "tma" and self.stagings[operand] in ("k_major", "packed", "rearranged", "prepared")
        is_copied = is_copied and not (operand == "b" and self.interleaved)
        return is_copied and not problem.experts and self.multicast != operand and (rows is None or 0 < rows < size)

    def launch_registers(self, blocks: int) -> int:
        """Return the registers that each thread can start with, with this many blocks on an SM."""
        # Each scheduler has its own register file, which it allots in units of 8.
        target = self.target
        warps = max(1, ceil_div(blocks * self.hint.threads // target.lanes, target.schedulers))
        return min(
            target.registers_per_sm // target.schedulers // (warps * target.lanes) // 8 * 8, target.most_registers
        )

    def register_limit(self, blocks: int) -> int:
        """Return the registers that a consumer thread can have, after any hand-over."""
        limit = self.launch_registers(blocks)
        if self.hands_over:
            limit = (limit * self.hint.threads - self.producer_registers * self.producers) // self.consumers // 8 * 8
        return min(limit, self.target.most_registers)

    @property
    def blocks_per_sm(self) -> int:
        if self.hands_over or self.hint.persistent:
            return 1
        reserved = self.target.reserved_shared_bytes
        by_memory = (self.target.shared_bytes + reserved) // (self.shared_bytes + reserved)
        blocks = min(by_memory, self.target.threads_per_sm // self.hint.threads, 16)
        while blocks > 1 and self.register_limit(blocks) < self.registers:
            blocks -= 1
        return blocks

    @property
    def widths(self) -> list[int]:
        """The token tiles that a block can choose among at run time. An expert's last tile is seldom full."""
        hint = self.hint
        narrowest = _NARROWEST_WIDTH if hint.block_m > _NARROWEST_WIDTH or self.instruction.llvm else 8
        count = min(_MOST_WIDTHS, hint.block_m // narrowest) if self.problem.experts else 1
        unit = max(min(16, narrowest), self.instruction.n * bool(self.instruction.llvm)) * hint.warps_m
        return sorted(
            {min(round_up(hint.block_m * i // count, unit), hint.block_m) for i in range(1, count)} | {hint.block_m}
        )

    def by_width(self) -> list["Config"]:
        """Return a config for each width. Each fills the same shared memory, so the narrower have more stages."""
        configs, hint, rows = [], self.hint, SERIES[self.instruction.series]
        for width in self.widths[:-1]:
            row = next(row for row in rows if row.n == width or len(rows) == 1)
            stage = stage_of(self.problem, row, width, hint.block_n, hint.block_k, hint.warps_m, self._lines)
            stages = min(MOST_STAGES, hint.stages * self.stage.size // stage.size)
            narrow = replace(hint, instruction=row.name, block_m=width, stages=max(stages, hint.stages))
            config = Config(self.problem, narrow, self.target)
            if config.shared_bytes <= self.shared_bytes and config.registers <= self.register_limit(self.blocks_per_sm):
                configs.append(config)
        return [*configs, self]


class TensorConfig:
    """The geometry of a kernel whose sums are in tensor memory. Sizes are those of one block of a pair.

    Warps 0 to 3 store the sums, warp 4 drives TMA and warp 5 multiplies. Any further warps are stagers: they take
    turns to write what TMA cannot copy, and tell a pair's first block when a stage is whole.
    """

    FIRST_STAGER = 6

    def __init__(self, problem: Problem, hint: Hint, target: Target) -> None:
        self.problem, self.hint, self.target = problem, hint, target
        self.instruction = row = CATALOGUE[hint.instruction]
        self.stagers = hint.threads // WARP - self.FIRST_STAGER
        self.stagings = {operand: staging_of(problem, row, operand) for operand in "ab"}
        rows, row_bytes = row.m // row.blocks, hint.block_k * row.bits // 8
        stage = stage_of(problem, row, hint.block_m // row.blocks, rows, hint.block_k)
        self.token_tile, stored = stage.tokens, stage.weights
        self.weight_tile = Tile(rows, row_bytes, True)
        self.code_tiles = stored if self.stagings["a"] == "repacked" else ()

        # Each block holds the scales of its own weights, and those of all the pair's tokens.
        self.quads = hint.block_k // (4 * row.scaling.block) if row.scaling else 0
        self.chunks = {"a": 1, "b": ceil_div(hint.block_m, CHUNK_ROWS)} if row.scaling else {}
        self.scale_tiles = {side: Tile(count, self.quads * CHUNK_BYTES, False) for side, count in self.chunks.items()}
        fixed = problem.b.constant and problem.batch == 1 and problem.n and not problem.experts
        self.repacks_scales = bool(row.scaling and fixed and problem.b.scales)
        copied = all(staging in ("k_major", "padded", "rearranged", "prepared") for staging in self.stagings.values())
        self.needs_stagers = bool(row.scaling) or row.blocks > 1 or not copied

        scale_columns = 4 * self.quads * sum(self.chunks.values())
        # With two sets of sums, one tile is stored while the next is multiplied.
        self.accumulators = 2 if 2 * hint.block_m + scale_columns <= target.tensor_columns else 1
        self.columns = max(32, 1 << (self.accumulators * hint.block_m + scale_columns - 1).bit_length())

        staged = (self.token_tile, self.weight_tile, *self.code_tiles, *self.scale_tiles.values())
        self.stage_bytes = sum(tile.pitch for tile in staged)
        self.barrier_offset = hint.stages * self.stage_bytes
        self.shared_bytes = round_up(self.barrier_offset + 8 * (3 * hint.stages + 2 * self.accumulators + 1), 128)


def config_of(problem: Problem, hint: Hint, target: Target) -> Config | TensorConfig:
    """The config has the problem and the hint as the instruction sees them: transposed, if the hint says so."""
    problem = replace(
        problem,
        _prepass=hint.prepass,
        _late_scales=hint.late_scales,
        _copied_scales=hint.copied_scales,
        _shifted_tokens=hint.shifted_tokens,
    )
    if hint.transposed:
        problem, hint = problem._transposed(), hint._transposed()
    return (TensorConfig if CATALOGUE[hint.instruction].accumulator == "tensor" else Config)(problem, hint, target)


def scalar_thread_grid(hint: Hint) -> tuple[int, int]:
    """Return how the scalar template lays its threads over a tile: (along m, along n)."""
    rows = min(hint.block_m, 16)
    return rows, hint.threads // rows
