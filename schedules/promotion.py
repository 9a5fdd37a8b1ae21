"""Adding the sums of a short run of k to the float32 total, times any scales that the operands have for that run."""

from functools import reduce
from operator import mul

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._config import Config
from carver._stage import BAND
from carver._staging import has_scales_in_rows, software_scales
from carver._tir import Buffer, Expr
from carver.intrinsics import amd, emit
from carver.intrinsics.catalogue import WARP
from carver.intrinsics.emit import Index
from carver.intrinsics.machine import machine
from carver.schedules.streams import Streams
from carver.schedules.weights import Weights

_COLUMNS = 8  # tokens of a block of C, of which a thread has two, in each of two rows


class Promotion:
    """The partial sums of one of a team's tiles of weights."""

    def __init__(self, config: Config, streams: Streams, weights: Weights) -> None:
        self._weights = weights
        self._config, self._streams, self._shared, self._team = config, streams.scales, weights.shared, weights.team
        self._count = config.accumulators // config.tiles_n
        self._tokens, self._shares = config.tiles_m * config.instruction.n, config.scale_shares
        self.partial = emit.allocate("partial", self._count, config.instruction.register_dtype)
        self._rows = emit.allocate(
            "row_scales", config.instruction.slots("c") if config.instruction.llvm else 2, "float32"
        )
        self._columns = emit.allocate("column_scales", self._count // 2, "float32")
        self.clear()

    def at_step(self, step: Index) -> None:
        """Say which of the block's steps the scales that follow are for."""
        self._step = step

    def clear(self) -> None:
        with T.unroll(self._count) as i:
            T.buffer_store(self.partial, tirx.const(0, self._config.instruction.register_dtype), [i])

    def fetch(self, slot: Index, tile: Index, k: Index) -> None:
        """Load the scales that need few registers, while the instruction runs."""
        team, row = self._team, self._config.instruction
        if self._config.hint.late_scales:
            for half, scale in enumerate(self._weights.late_scales(slot, tile, k)):
                T.buffer_store(self._rows, scale, [half])
        elif share := self._shares.get("a"):
            first = team.n + tile * row.m + team.thread // WARP * BAND + team.lane // 4
            for half in range(1 if share > 1 else 2):
                self._load("a", [self._rows[half]], slot, k, (first + 8 * half) // share)
        if (share := self._shares.get("b", 1)) > 1:
            with T.unroll(self._tokens // share) as i:
                self._load("b", [self._columns[i]], slot, k, team.m // share + i)

    def add_to(self, sums: Buffer, slot: Index, tile: Index, k: Index) -> None:
        a, b = 1 if self._config.hint.late_scales else self._shares.get("a"), self._shares.get("b")
        with T.unroll(self._tokens // _COLUMNS) as block:
            if b == 1:
                token = self._team.m + block * _COLUMNS + self._team.lane % 4 * 2
                self._load("b", emit.span(self._columns, 2 * block, 2), slot, k, token)
            for i in range(4):
                scales = [self._rows[i // 2 * (a == 1)]] if a else []
                scales += [self._columns[2 * block + i % 2 if b == 1 else block * _COLUMNS // b]] if b else []
                self._add(sums, tile, 4 * block + i, scales)
        if self._config.hint.shared_weights and not (a or b):  # NVVM would put plain sums off, and spill.
            with T.unroll(self._count) as i:
                emit.ptx("mov.f32", *[sums[tile * self._count + i]] * 2)

    def _add(self, sums: Buffer, tile: Index, i: Index, scales: list[Expr]) -> None:
        term, index = (
            self.partial[i].astype(self._config.instruction.sum_dtype).astype("float32"),
            tile * self._count + i,
        )
        T.buffer_store(sums, sums[index] + (term * reduce(mul, scales) if scales else term), [index])

    def _load(self, side: str, registers: list[Expr], slot: Index, k: Index, index: Index) -> None:
        """Load consecutive scales from the tile's `index`, which counts rows that share one as one."""
        config, stream, place = self._config, self._streams[side], self._weights.place
        scales, k = software_scales(config.problem, config.instruction)[side], self._team.part * config.warp_k + k
        size = config.scale_groups[side]
        if not has_scales_in_rows(config.problem, config.instruction, side):
            return machine().load_shared(registers, self._shared.at(stream.address(slot, k // size, 4 * index)))
        slot = stream.slot_at(place, self._step, slot, config.hint.stages)
        group = ((place.first_step + self._step) % stream.span * config.hint.block_k + k) // size
        first = (place.n if side == "a" else place.m) % scales.rows + index * self._shares[side]
        for i, register in enumerate(registers):
            address = stream.address(slot, (first + i) // scales.rows, 4 * group)
            machine().load_shared([register], self._shared.at(address))


class _ByColumn(Promotion):
    """On AMD a lane has one token of each instruction's tile, and runs of its rows."""

    def fetch(self, slot: Index, tile: Index, k: Index) -> None:
        team, row = self._team, self._config.instruction
        for first in range(0, row.slots("c"), 4) if (share := self._shares.get("a", 0)) else ():
            n = team.n + tile * row.m + row.element("c", team.lane, first)[0]
            self._load("a", emit.span(self._rows, first, 1 if share > 1 else 4), slot, k, n // share)
        for i in range(self._config.tiles_m) if (share := self._shares.get("b", 0)) else ():
            self._load("b", [self._columns[i]], slot, k, (team.m + i * row.n + team.lane % row.n) // share)

    def add_to(self, sums: Buffer, slot: Index, tile: Index, k: Index) -> None:
        a, b, slots = self._shares.get("a"), self._shares.get("b"), self._config.instruction.slots("c")
        with T.unroll(self._count) as i:
            scales = [self._rows[i % slots if a == 1 else i % slots // 4 * 4]] if a else []
            self._add(sums, tile, i, scales + [self._columns[i // slots]] * bool(b))
        # LLVM would put these additions off until after all the products, and spill the partial sums.
        with T.unroll(self._count) as i:
            amd.compute_by_now(sums[tile * self._count + i])


def promotion_of(config: Config, streams: Streams, weights: Weights) -> Promotion:
    return (_ByColumn if config.instruction.llvm else Promotion)(config, streams, weights)
