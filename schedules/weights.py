"""From shared memory to the instruction's A fragments. This is the only stage that knows of formats."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._config import Config
from carver._rounding import ceil_div
from carver._stage import BAND
from carver._tir import Expr, Load, cast, dtype_of, find, substitute, uses
from carver.analysis.match import Match
from carver.intrinsics import decoders, emit
from carver.intrinsics.catalogue import SLAB, WARP
from carver.intrinsics.decoders import NIBBLE
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import decoding, elements, fragments
from carver.schedules.grid import Place, Team
from carver.schedules.repack import Repack, words_per_slab
from carver.schedules.streams import SharedMemory, Stream


class Weights:
    """Values that are already of the instruction's type."""

    def __init__(
        self, match: Match, config: Config, streams: Sequence[Stream], shared: SharedMemory, place: Place, team: Team
    ) -> None:
        self.match, self.config, self.streams, self.shared = match, config, streams, shared
        self.place, self.team, self.row = place, team, config.instruction
        self.first_k = team.part * config.warp_k
        self.is_mixed = False  # each weight has a group of its own, and the loads of a whole step would spill

    def start(self, repack: Repack | None) -> None:
        """Do what needs nothing from the previous kernel."""

    def cases(self) -> Iterator[None]:
        """Yield once for each way of reading that the data can call for, within the branch that takes it."""
        yield

    def begin_step(self, step: Index) -> None:
        """Prepare for a step whose tile has arrived."""

    def late_scales(self, slot: Index, tile: Index, k: Index) -> list[Expr]:
        """Return, for this thread's two rows at `k`, the float32 factors that `load` left out."""
        raise NotImplementedError

    def band(self, tile: Index) -> Expr:
        """Return the first of the rows of the block's tile that this warp holds in one of its fragments."""
        return self.team.n + tile * self.row.m + self.team.thread // self.row.lanes * BAND

    def load(self, registers: list[Expr], slot: Index, tile: Index, k: Index) -> None:
        """Fill the fragments of one of the warp's bands for the chunk at `k` of the warp's part of a stage."""
        stream, lane = self.streams[0], self.team.lane
        if fragments.are_by_lane(self.row):
            return fragments.load(
                registers, self.row, "a", stream, self.shared, lane, slot, self.band(tile), self.first_k + k
            )
        # Each eight lanes name the rows of the 8x8 block that fills one register.
        i, j = self.row.element("a", 0, lane // 8 * (32 // self.row.bits))
        for atom in range(len(registers) // 4):
            n, first_k = self.band(tile) + i, self.first_k + k + atom * self.row.k + j
            row, column = (first_k, n) if stream.transposed else (n, first_k)
            ptx(
                f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * stream.transposed}.shared.b16",
                *registers[4 * atom : 4 * atom + 4],
                self.shared.at(stream.address(slot, row + lane % 8, column * self.row.bits // 8)),
            )


def reader(
    match: Match, config: Config, streams: Sequence[Stream], shared: SharedMemory, place: Place, team: Team
) -> Weights:
    indexed = config.instruction.bits == 16 and match.b.codes and match.b.codes.index
    kind = {"repacked": _Indexed if indexed else _Repacked, "packed": _Packed}.get(config.stagings["a"], Weights)
    return kind(match, config, streams, shared, place, team)


class _Quantized(Weights):
    """Codes that are decoded in registers, then scaled and shifted by their group's values."""

    def start(self, repack: Repack | None) -> None:
        self.field, self.codes = (
            decoding.field_of(self.match, self.row),
            self.match.b.codes if self.row.bits == 16 else None,
        )
        self.values = self.codes.group_values if self.codes else []
        # The k for which values are fetched once, and the k that a warp's registers of one number hold between them.
        self.run = (
            max(self.codes.group_size, 8 * self.row.lanes // self.row.band * bool(self.row.llvm)) if self.codes else 0
        )
        self.register_k = 2 * self.row.lanes // self.row.band
        # A word has a value for two rows that are eight apart. A lane of NVIDIA's has both, and one of AMD's either.
        first = self.row.held(self.team.lane, 0, 0)
        self.own_row, self.own_k = first[0], first[1] if self.row.llvm else 0
        either = tirx.Select(self.team.lane % BAND < 8, u32(0x5410), u32(0x7632))
        self.selectors = (either, either) if self.row.llvm else (0x5410, 0x7632)
        # The values that `load` applies. The rest are late.
        self.applied = len(self.values) - (self.codes.factors if self.codes and self.config.hint.late_scales else 0)
        converts = "fp8" in self.config.target.features
        self.decoder = decoding.decoder_of(self.match, self.row, in_place=repack is None, converts_fp8=converts)
        self.shifts = [
            (self.decoder.shift_of_row(row),) * 2 for row in range(2)
        ]  # of each row's codes, in their halves
        self.words = emit.allocate("words", 8)
        # [tile][value][upper or lower row]. A step's value is in both halves, and a tail's takes the first of two.
        self.spread = emit.allocate("group_values", max(1, self.config.tiles_n * len(self.values) * 2))
        self.table = self.shared.at(self.config.table_offset)
        if isinstance(self.decoder, decoders.Table):
            self.decoder.address = emit.let("table", self.table + u32(4 * (self.team.lane % WARP)))
        # Past the end of k the copies bring zeros. Where those decode to a NaN, the tokens' zeros would not remove it.
        is_padded = (self.match.k.size or 0) % self.config.hint.block_k
        self.masks = bool(self.codes and is_padded and not self.codes.is_finite_at_zero)
        if self.masks or (repack and repack.sorting):
            self._step = emit.allocate("own_step", 1, "int32")[0]

    def begin_step(self, step: Index) -> None:
        if self.masks or self.is_mixed:
            emit.assign(self._step, cast("int32", step))

    @property
    def step_k(self) -> Expr:
        """The first k of this warp's part of the step."""
        return (self.place.first_step + self._step) * self.config.hint.block_k + self.first_k

    def decode(self, registers: list[Expr], slot: Index, tile: Index, k: Index) -> None:
        raise NotImplementedError

    def group_value(self, index: int, slot: Index, tile: Index, k: Index) -> Expr:
        """Return a register with one of the group's values for this thread's two rows at `k`."""
        raise NotImplementedError

    def load(self, registers: list[Expr], slot: Index, tile: Index, k: Index) -> None:
        self.decode(registers, slot, tile, k)
        if (codes := self.codes) is None:
            return
        dtype, run = self.row.a_dtype, min(self.run, self.config.chunk_k)
        remainders = [self.decoder.remainder(shifts) for shifts in self.shifts]
        addends = [u32(emit.pair(*remainder, dtype=dtype)) if remainder else None for remainder in remainders]
        has_offset = bool(codes.steps) and codes.steps[0].operation == "offset"
        for first in range(0, self.config.chunk_k, run):
            with emit.when((k + first) % self.run == 0):
                self._spread_values(slot, tile, k + first)
                for row in range(2 * has_offset):  # One subtraction then serves the decoder and the zero point.
                    machine().on_pairs(self._value(tile, 0, row), "add", addends[row], dtype, exact=True)
            # Registers alternate between the two rows, or between the decoder's two shifts.
            for index in range(first // self.register_k, (first + run) // self.register_k):
                register, row = registers[index], index % 2
                if any(remainders[row] or ()) and not has_offset:
                    machine().on_pairs(register, "add", addends[row], dtype, exact=True)
                for i, step in enumerate(codes.steps[: self.applied]):
                    machine().on_pairs(
                        register, step.operation, self._value(tile, i, row), dtype, exact=step.operation == "offset"
                    )
                if (tail := codes.tail) and self.applied == len(self.values):
                    words = (self._value(tile, i, row) for i in range(len(codes.steps), len(self.values), 2))
                    values = {
                        var: tirx.reinterpret(dtype_of(var), x) for var, x in zip(tail.values, words, strict=True)
                    }
                    halves = emit.unpack_halves(register, dtype)
                    emit.assign(
                        register,
                        emit.pack_halves(*(substitute(tail.result, values | {tail.decoded: x}) for x in halves)),
                    )
                if self.masks:
                    own = self.step_k + k + self.row.held(self.team.lane, index, 0)[1]
                    emit.assign(register, emit.kept_if(own < self.match.k.extent, register))

    def late_scales(self, slot: Index, tile: Index, k: Index) -> list[Expr]:
        assert self.codes is not None
        pairs = [emit.let("pair", self.group_value(i, slot, tile, k)) for i in range(self.applied, len(self.values))]
        if self.codes.tail:
            rows = [[tirx.reinterpret("float32", emit.pack_halves(*halves))] for halves in _by_row(pairs, "uint16")]
        else:
            rows = [[half.astype("float32") for half in halves] for halves in _by_row(pairs, self.row.a_dtype)]
        return [prod(factors, start=tirx.const(self.decoder.factor, "float32")) for factors in rows]

    def _fill_table(self, entry: Callable[[Expr], Expr]) -> None:
        with emit.when(self.place.turn == 0):
            decoding.fill_table(self.table, entry, self.place.thread, self.config.consumers)

    def _value(self, tile: Index, index: int, row: int) -> Expr:
        return self.spread[(tile * len(self.values) + index) * 2 + row]

    def _spread_values(self, slot: Index, tile: Index, k: Index) -> None:
        assert self.codes is not None
        steps = min(len(self.codes.steps), self.applied)
        for i in (*range(steps), *range(steps, self.applied, 2)):
            low = emit.let("pair", self.group_value(i, slot, tile, k))
            high = low if i < steps else self.group_value(i + 1, slot, tile, k)
            for row, selector in enumerate(self.selectors):
                machine().permute(self._value(tile, i, row), low, high, selector)


def _by_row(pairs: Sequence[Expr], dtype: str) -> Iterator[tuple[Expr, ...]]:
    return (tuple(emit.unpack_halves(pair, dtype)[row] for pair in pairs) for row in range(2))


class _Repacked(_Quantized):
    """Codes and group values in the layout of `repack`."""

    def start(self, repack: Repack | None) -> None:
        super().start(repack)
        if repack and repack.table is not None and isinstance(self.decoder, decoders.Table):
            entries = repack.table
            self._fill_table(lambda byte: entries[0, byte])

    def decode(self, registers: list[Expr], slot: Index, tile: Index, k: Index) -> None:
        decoder, count = self.decoder, len(registers) // self.decoder.registers
        per_slab, lanes = words_per_slab(self.row, decoder.bits), self.row.lanes
        together = min(4, per_slab)  # words of one lane
        for first in range(0, count, together):
            word, size = (self.first_k + k) * per_slab // SLAB + first, min(count, together)
            byte = ((word // together * lanes + self.team.lane) * together + word % together) * 4
            address = self.shared.at(self.streams[0].address(slot, self.band(tile) // self.row.band, byte))
            machine().load_shared(emit.span(self.words, first, size), address)
        for i, register in enumerate(registers):
            decoder.decode(register, self.words[i // decoder.registers], i % decoder.registers)

    def group_value(self, index: int, slot: Index, tile: Index, k: Index) -> Expr:
        assert self.codes is not None
        byte = ((self.first_k + k + self.own_k) // self.codes.group_size * 8 + self.own_row % 8) * 4
        address = self.streams[1 + index].address(slot, (self.band(tile) + self.own_row) // BAND, byte)
        machine().load_shared([self.words[0]], self.shared.at(address))
        return self.words[0]


class _Indexed(_Repacked):
    """Codes whose k is sorted by a group index. Unless the groups are uneven, they are then like any others."""

    def start(self, repack: Repack | None) -> None:
        super().start(repack)
        assert repack is not None and repack.sorting is not None
        self.sorting = repack.sorting

    def cases(self) -> Iterator[None]:
        with T.If(self.sorting.mixed[0, 0] == u32(0)):
            with T.Then():
                yield
            with T.Else():
                self.is_mixed, self.run, self.applied = (
                    True,
                    self.register_k * (1 if self.row.llvm else 2),
                    len(self.values),
                )
                yield

    def _spread_values(self, slot: Index, tile: Index, k: Index) -> None:
        """Look up the values of each weight's own group."""
        if not self.is_mixed:
            return super()._spread_values(slot, tile, k)
        lane, matrix = self.team.lane, self.sorting.values[0]
        # One clamp for a whole slab leaves the loads constant offsets, and so needs few registers.
        slab = self.step_k // SLAB + k // SLAB
        entry = self.sorting.order[
            0, elements.last(self.match.k, slab, SLAB) + self.row.held(lane, k % SLAB // self.register_k, 0)[1]
        ]
        machine().load_global(emit.span(self.words, 0, 2), entry)
        groups = [cast("int32", word >> u32(16)) for word in emit.span(self.words, 0, 2)]
        band = tirx.min((self.place.n + self.band(tile) + self.own_row) // BAND, matrix.rows - 1)
        band += self.place.batch * matrix.rows if matrix.batch > 1 else 0
        for i, values in enumerate(self.sorting.values):
            low, high = (emit.let("pair", values.buffer[band, group * 8 + self.own_row % 8]) for group in groups)
            for row, selector in enumerate(self.selectors):
                machine().permute(self._value(tile, i, row), low, high, selector)


class _Packed(_Quantized):
    """Codes in the user's own words. Group values come straight from the user's expression, one step ahead."""

    def start(self, repack: Repack | None) -> None:
        super().start(None)
        assert self.codes is not None and self.field.places is not None
        self.group_size = self.codes.group_size
        # A load costs a cycle for each row that it touches, so the lanes of a quad fetch different groups of a row.
        groups = max(1, self.config.warp_k // self.group_size)
        self.sharers = min(4, groups)
        self.groups = groups // self.sharers  # of each lane
        self.count = len(self.values) * self.config.tiles_n * self.groups
        self.current = emit.allocate("current_values", max(1, self.count))  # [value][tile][group]
        self.coming = emit.allocate("coming_values", max(1, 2 * self.count), "uint16")
        if self.decoder.bits == NIBBLE:
            # A word has 8 of k, and each lane of a quad wants two of them: one for each half of its register.
            self.nibbles = self.field.places[0::2], self.field.places[1::2]
            shifts, self.moves = zip(*map(self._shift_and_move, self.nibbles), strict=True)
            self.shifts = [shifts] * 2
        self._prefetch()

    def begin_step(self, step: Index) -> None:
        super().begin_step(step)
        with emit.when(step == 0):
            self._fetch(step)
            if isinstance(self.decoder, decoders.Table):
                self._fill_table(partial(decoding.table_entry, self.field, flip=self.field.flip))
        for i in range(self.count):
            T.buffer_store(self.current, u32(self.coming[2 * i]) | u32(self.coming[2 * i + 1]) << u32(16), [i])
        self._fetch(step + 1)

    def _fetch(self, step: Index) -> None:
        config = self.config
        for i, value in enumerate(self.values):
            with T.unroll(config.tiles_n) as tile, T.unroll(self.groups) as group, T.unroll(2) as half:
                k = (self.place.first_step + step) * config.hint.block_k + self.first_k
                row = self.band(tile) + self.team.lane // 4 + 8 * half
                own = k // self.group_size + group * self.sharers + self.team.lane % self.sharers
                index = ((i * config.tiles_n + tile) * self.groups + group) * 2 + half
                T.buffer_store(self.coming, self._at(value, row, own), [index])

    def _prefetch(self) -> None:
        """Bring the block's group values to the L2. One step's lead hides that latency, but not the memory's."""
        hint, size, threads = self.config.hint, self.group_size, self.config.consumers
        loads = [load for load in dict.fromkeys(find(self.values, Load)) if uses(load, self.match.k.index)]
        # Every eighth group touches each 32-byte sector of a row.
        per_row = ceil_div(ceil_div(int(self.match.k.extent), self.config.cluster) + hint.block_k, 8 * size) + 1
        with T.serial(ceil_div(hint.block_n * per_row, threads), unroll=False) as turn:
            index = turn * threads + self.place.thread
            group = self.place.first_step * hint.block_k // size + index % per_row * 8
            for load in loads:
                if not find(list(load.indices), Load):
                    row = tirx.min(index // per_row, hint.block_n - 1)
                    ptx("prefetch.global.L2", T.address_of(self._at(load, row, group)))

    def _at(self, value: Expr, row: Expr, group: Expr) -> Expr:
        """Return a function of n and k at a row of the block and a group, each clamped to the last that exists."""
        n, k = elements.last(self.match.n, self.place.n + row), elements.last(self.match.k, group, self.group_size)
        return elements.at(self.match, "a", value, self.place.batch, n, k)

    def group_value(self, index: int, slot: Index, tile: Index, k: Index) -> Expr:
        group = k // self.group_size
        value = self.current[(index * self.config.tiles_n + tile) * self.groups + group // self.sharers]
        if self.sharers == 1:
            return value
        return emit.let("value", T.tvm_warp_shuffle(u32(0xFFFFFFFF), value, group % self.sharers, 4, WARP))

    def decode(self, registers: list[Expr], slot: Index, tile: Index, k: Index) -> None:
        for half in range(2):
            row, bits = self.band(tile) + self.team.lane // 4 + 8 * half, self.decoder.bits
            for first in range(0, self.config.chunk_k, 128 // bits):
                address = self.streams[0].address(slot, row, (self.first_k + k + first) * bits // 8)
                own = registers[first // 4 + half :: 2]
                (self._decode_nibbles if bits == NIBBLE else self._decode_bytes)(own, address)

    def _decode_bytes(self, registers: list[Expr], address: Index) -> None:
        pair = emit.allocate("pair", 1, "uint16")
        for i in range(2):
            ptx("ld.shared.b16", pair[0], self.shared.at(address + 8 * i + 2 * (self.team.lane % 4)))
            self.decoder.decode(registers[i], u32(pair[0]), 0)

    def _decode_nibbles(self, registers: list[Expr], address: Index) -> None:
        low, high = self.nibbles
        selector = self._by_quad([a // 2 for a in low]) | self._by_quad([4 + b // 2 for b in high]) << u32(8)
        ptx("ld.shared.v4.b32", *emit.span(self.words, 0, 4), self.shared.at(address))
        for register, word in zip(registers, emit.span(self.words, 0, 4), strict=False):
            if isinstance(self.decoder, decoders.Table) and self.field.places == tuple(range(8)):
                self.decoder.look_up(register, word, self.team.lane % 4)
                continue
            ptx("prmt.b32", register, word >> self.moves[0], word >> self.moves[1], selector)
            self.decoder.decode_halves(register, register, self.shifts[0])

    def _shift_and_move(self, nibbles: Sequence[int]) -> tuple[int, Expr]:
        """Return where the decoder finds each lane's nibble in its byte, once the word has moved down by how much."""
        shifts = [nibble % 2 * NIBBLE for nibble in nibbles]
        if len(set(shifts)) == 1 and self.decoder.reaches(shifts[0]):
            return shifts[0], u32(0)
        return 0, self._by_quad(shifts)

    def _by_quad(self, values: Sequence[int]) -> Expr:
        """Return, in each lane, the one of four small values that its place in the quad picks."""
        if len(set(values)) == 1:
            return u32(values[0])
        return u32(sum(value << 4 * i for i, value in enumerate(values))) >> u32(self.team.lane % 4 * 4) & u32(0xF)
