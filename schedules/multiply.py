"""A team's share of the product: its fragments, and the tensorized loop nest that multiplies them."""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._config import Config
from carver._staging import DECODED
from carver._tir import Buffer, Expr
from carver.analysis.match import Match
from carver.intrinsics import amd, emit
from carver.intrinsics.catalogue import LINE
from carver.intrinsics.emit import Index, ptx, u32
from carver.schedules import fragments, interleaving, scales, shifting, sorting_in_block, tensorizing, weights
from carver.schedules.grid import Place, Team
from carver.schedules.promotion import Promotion, promotion_of
from carver.schedules.streams import SharedMemory, Stream, Streams


class Product:
    """Emits the loads and multiplications of one chunk of k at a time, into registers that start at zero."""

    def __init__(
        self, match: Match, config: Config, streams: Streams, shared: SharedMemory, place: Place, team: Team
    ) -> None:
        self.config, self.row, self.shared, self.team = config, config.instruction, shared, team
        self.tokens, self.chunks = streams.tokens, config.warp_k // config.chunk_k
        self.weights = weights.reader(match, config, streams.weights, shared, place, team)
        self.weights.start(streams.repack)
        self._shifted = shifting.Reader(streams.tokens, shared, place, team) if streams.tokens.ragged else None
        self.sorted = None
        if config.sorted_rows:
            assert streams.repack and streams.repack.sorting
            self.sorted = sorting_in_block.Tokens(match, config, streams.repack.sorting, shared, place, team)
        self._scales = scales.InRegisters(match, config, place, team) if self.row.scaling else None
        self._promotion = promotion_of(config, streams, self.weights) if config.promotes else None
        self._atoms = config.chunk_k // self.row.k
        # With two sets of weights, one is decoded while the instruction reads the other.
        self.overlaps = self.row.asynchronous and not config.promotes
        self._per_band = self._atoms * self.row.registers("a")
        bands = 2 if config.in_halves else (1 + self.overlaps) * config.tiles_n
        self._a = emit.allocate("weights", bands * self._per_band)
        self._b = (
            emit.allocate("tokens", config.tiles_m * self._atoms * self.row.registers("b"))
            if self.row.b_source == "registers"
            else None
        )
        dtype = "float32" if config.promotes else self.row.register_dtype
        self.sums = emit.allocate("sums", config.accumulators, dtype)
        with T.unroll(config.accumulators) as i:
            T.buffer_store(self.sums, tirx.const(0, dtype), [i])

    def begin_step(self, step: Index) -> None:
        self.weights.begin_step(step)
        if self.sorted:
            self.sorted.begin_step(step)
        if self._scales:
            self._scales.begin_step(step)

    def stage(self, step: Index, slot: Index, after_reads: Callable[[], None] | None = None) -> None:
        """Multiply a whole stage, leaving nothing in flight. `after_reads` comes before the last chunk's products."""
        self.begin_step(step)
        with T.serial(self.chunks, unroll=False) if self.weights.is_mixed else T.unroll(self.chunks) as chunk:
            if self._promotion:
                self._promotion.at_step(step)
                self._promote(self._promotion, slot, chunk)
            else:
                self.load(slot, chunk)
                if after_reads:
                    with emit.when(chunk == self.chunks - 1):
                        after_reads()
                self.issue(slot, chunk)

    def load(self, slot: Index, chunk: Index) -> None:
        if self.config.hint.shared_weights:
            return
        with T.unroll(self.config.tiles_n) as tile:
            registers = emit.span(self._a, (self._first_band(chunk) + tile) * self._per_band, self._per_band)
            self.weights.load(registers, slot, tile, chunk * self.config.chunk_k)
        self._load_tokens(slot, chunk)

    def issue(self, slot: Index, chunk: Index) -> None:
        self._multiply(slot, chunk, self.sums, self.config.tiles_n, 0, self.config.chunk_k)

    def begin(self, step: Index, slot: Index) -> None:
        """Load what the first instructions of a step read."""
        self.begin_step(step)
        if self.config.in_halves:
            self._load_half(slot, 0, 0)
        else:
            self.load(slot, 0)

    def continue_step(self, step: Index, slot: Index, begin_next: Callable[[], None]) -> None:
        """Multiply a step that has begun. Each chunk is loaded while the one before it multiplies."""
        if self._promotion:
            self._promotion.at_step(step)
            return self._promote_in_halves(self._promotion, slot, begin_next)
        with T.unroll(self.chunks - 1) as chunk:
            self.issue(slot, chunk)
            self.load(slot, chunk + 1)
            self.wait()
        self.issue(slot, self.chunks - 1)
        begin_next()
        self.wait()

    def wait(self, pending: int = 0) -> None:
        """Wait for the asynchronous instructions of all chunks but the last few."""
        ptx("wgmma.wait_group.sync.aligned", pending)

    def _first_band(self, chunk: Index) -> Index:
        return chunk % 2 * self.config.tiles_n if self.overlaps else chunk % 2 * self.config.in_halves

    def _load_half(self, slot: Index, tile: Index, chunk: Index) -> None:
        registers = emit.span(self._a, chunk % 2 * self._per_band, self._per_band)
        self.weights.load(registers, slot, tile, chunk * self.config.chunk_k)

    def _promote_in_halves(self, promotion: Promotion, slot: Index, begin_next: Callable[[], None]) -> None:
        tiles, length = self.config.tiles_n, self.config.chunk_k
        runs, decodes = self.chunks // 2 * tiles, self.config.stagings["a"] in DECODED
        with T.unroll(runs) as run:
            chunk, tile = run // tiles * 2, run % tiles
            if not decodes:
                self._load_half(slot, tile, chunk + 1)
            self._multiply(slot, chunk, promotion.partial, 1, 0, length, overwrites=True)
            if decodes:
                self._load_half(slot, tile, chunk + 1)
            self._multiply(slot, chunk + 1, promotion.partial, 1, 0, length)
            promotion.fetch(slot, tile, chunk * length)
            self.wait(1)
            with emit.when(run + 1 < runs):
                self._load_half(slot, (run + 1) % tiles, (run + 1) // tiles * 2)
            with emit.when(run + 1 == runs):
                begin_next()
            self.wait()
            promotion.add_to(self.sums, slot, tile, chunk * length)

    def _promote(self, promotion: Promotion, slot: Index, chunk: Index) -> None:
        """One team's promotion runs beside another team's instructions."""
        config, length = self.config, self.config.promoted_k
        self._load_tokens(slot, chunk)
        with T.unroll(config.tiles_n) as tile:
            if not config.hint.shared_weights:
                self.weights.load(emit.span(self._a, 0, self._per_band), slot, tile, chunk * config.chunk_k)
            with T.unroll(config.chunk_k // length) as run:
                k = chunk * config.chunk_k + run * length
                if not self.row.asynchronous:
                    promotion.clear()
                if config.hint.shared_weights:  # After the last instruction there is too little time left for it.
                    promotion.fetch(slot, tile, k)
                self._multiply(
                    slot, chunk, promotion.partial, 1, run * length, length, overwrites=self.row.asynchronous, tile=tile
                )
                if not config.hint.shared_weights:
                    promotion.fetch(slot, tile, k)
                if self.row.asynchronous:
                    self.wait()
                promotion.add_to(self.sums, slot, tile, k)

    def _load_tokens(self, slot: Index, chunk: Index) -> None:
        config, k = self.config, chunk * self.config.chunk_k
        if self._b is None:
            return
        if fragments.are_by_lane(self.row) or self._shifted or self.sorted or config.interleaved:
            with T.unroll(config.tiles_m) as tile:
                count, lane = self._atoms * self.row.registers("b"), self.team.lane
                registers = emit.span(self._b, tile * count, count)
                place = self.team.m + tile * self.row.n, self.team.part * config.warp_k + k
                if self._shifted:
                    return self._shifted.load(registers, slot, place[0], place[1] * self.row.bits // 8)
                if self.sorted:
                    return self.sorted.load(registers, place[1])
                if config.interleaved:
                    start = self.tokens.address(slot, 0, 0)
                    return interleaving.load(registers, config.hint.block_m, start, self.shared, lane, *place)
                return fragments.load(registers, self.row, "b", self.tokens, self.shared, lane, slot, *place)
        # One ldmatrix fills the fragments of two instructions along k.
        _, j = self.row.element("b", 0, self.team.lane // 8 * (32 // self.row.bits))
        with T.unroll(config.tiles_m) as tile, T.unroll(self._atoms // 2) as pair:
            row = self.team.m + tile * self.row.n + self.team.lane % 8
            byte = (self.team.part * config.warp_k + k + 2 * pair * self.row.k + j) * self.row.bits // 8
            registers = emit.span(self._b, (tile * self._atoms + 2 * pair) * 2, 4)
            address = self.shared.at(self.tokens.address(slot, row, byte))
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *registers, address)

    def _multiply(
        self,
        slot: Index,
        chunk: Index,
        result: Buffer,
        tiles: int,
        first_k: Index,
        length: int,
        *,
        overwrites: bool = False,
        tile: Index = 0,
    ) -> None:
        """Multiply `length` from `first_k` of a chunk, for the first `tiles` of the weights that were loaded.

        Weights that stay in shared memory are those from `tile` on.
        """
        config, row = self.config, self.row

        def fragment(registers: Buffer, first: Expr, j: Expr) -> Expr:
            if row.bits == 64:
                words = emit.span(registers, first + 2 * j, 2)
                return amd.pack(words, "float64") if row.llvm else emit.pack_double(*words)
            if row.half_filled:  # The wave's first half fills the low four registers, and its second the high four.
                return tirx.Select(self.team.lane // 32 == j // 4, registers[first + j % 4], u32(0))
            return registers[first + j // (2 if row.bits == 16 else 1)]

        def in_shared(stream: Stream, first_row: Expr, j: Expr) -> Expr:
            """The instruction applies the swizzle itself, and the first of eight rows is not moved by it."""
            k = self.team.part * config.warp_k + chunk * config.chunk_k + first_k + j
            rows = k // row.line_k * stream.tile.rows + first_row
            return self.shared.buffer[stream.address(slot, 0, 0) + rows * LINE + k % row.line_k * row.bits // 8]

        def weights(i: Expr, j: Expr) -> Expr:
            if config.hint.shared_weights:
                return in_shared(self.weights.streams[0], self.team.n + tile * row.m + i, j)
            band, atom = self._first_band(chunk) + i // row.m, (first_k + j) // row.k
            return fragment(self._a, band * self._per_band + atom * row.registers("a"), j % row.k)

        def tokens(i: Expr, j: Expr) -> Expr:
            if self._b is not None:
                return fragment(
                    self._b, (i // row.n * self._atoms + (first_k + j) // row.k) * row.registers("b"), j % row.k
                )
            return in_shared(self.tokens, self.team.m + i, j)

        def scale(side: str, rows: int) -> tensorizing.Home:
            registers = self._scales
            assert registers is not None
            return lambda i, j: registers.at(side, i // rows, chunk * (config.chunk_k // registers.scaling.block) + j)

        def sums(i: Expr, j: Expr) -> Expr:
            return result[(i // row.m * config.tiles_m + j // row.n) * row.slots("c") + j % row.n]

        homes: dict[str, tensorizing.Home] = {"a": weights, "b": tokens, "c": sums}
        if self._scales:
            homes |= {"a_scales": scale("a", row.m), "b_scales": scale("b", row.n)}
        if row.asynchronous:
            ptx("wgmma.fence.sync.aligned")
        tensorizing.multiply(
            row,
            (tiles * row.m, config.tiles_m * row.n, length),
            homes,
            overwrites=overwrites,
            shared_a=config.hint.shared_weights,
        )
        if row.asynchronous:
            ptx("wgmma.commit_group.sync.aligned")
