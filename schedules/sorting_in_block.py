"""A tile of eight tokens that its block sorts along k for itself, so that a small layer waits for no prepass.

A block reads the whole rows, and keeps its own part of the sorted k in shared memory as [k][token]. What the tokens
have at one k is then one store, and ldmatrix transposes it back.
"""

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._config import Config
from carver._rounding import ceil_div
from carver._tir import Expr, cast, constant
from carver.analysis.layout import ALIGNMENT
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, u32
from carver.intrinsics.machine import machine
from carver.schedules import elements, interleaving
from carver.schedules.grid import Place, Team
from carver.schedules.prepass import WORDS
from carver.schedules.sorting import Sorting
from carver.schedules.streams import SharedMemory

_ELSEWHERE = 0xFFFF  # the place of a k that another block multiplies


class Tokens:
    """Each turn a thread takes eight k of every row. It finds their places while the previous kernel still runs."""

    def __init__(
        self, match: Match, config: Config, order: Sorting, shared: SharedMemory, place: Place, team: Team
    ) -> None:
        self._match, self._config, self._shared, self._place, self._team = match, config, shared, place, team
        self._pieces, self._turns = int(match.k.extent) // (2 * WORDS), config.sorting_turns
        self._step = emit.allocate("token_step", 1, "int32")[0]
        self._places = places = emit.allocate("places", self._turns * WORDS)
        with T.unroll(self._turns) as turn:
            machine().load_global(emit.span(places, turn * WORDS, WORDS), order.places[0, self._word(turn)])
        if config.sorted_rows <= config.hint.block_m // 2 or int(match.k.extent) % config.hint.block_k:
            self._clear()
        # TVM would fold them into sums with negative constants, which it cannot make unsigned.
        first, length = (u32(emit.hidden("steps", cast("int32", x))) for x in (place.first_step, place.steps))
        first, length = first * u32(config.hint.block_k), length * u32(config.hint.block_k)
        with T.unroll(self._turns * WORDS) as i:
            exists = i // WORDS * config.consumers + place.thread < self._pieces
            own = (emit.let("own", u32(half) - first) for half in emit.unpack_halves(places[i], "uint16"))
            low, high = (tirx.Select(tirx.all(exists, x < length), x, u32(_ELSEWHERE)) for x in own)
            emit.assign(places[i], emit.hidden("pair", low | high << u32(16)))

    def _word(self, turn: Index) -> Expr:
        return tirx.min(turn * self._config.consumers + self._place.thread, self._pieces - 1) * WORDS

    def _at(self, k: Index) -> Expr:
        return self._shared.at(self._config.sorted_offset + ALIGNMENT * k)

    def _clear(self) -> None:
        """For what `sort` leaves out: the tokens that do not exist, and the end of the last step."""
        threads, length = self._config.consumers, self._config.sorted_bytes // ALIGNMENT
        with T.serial(ceil_div(length, threads), unroll=False) as turn:
            with emit.when((k := turn * threads + self._place.thread) < length):
                machine().store_shared(self._at(k), [u32(0)] * WORDS)
        machine().barrier(threads)

    def sort(self) -> None:
        """All the loads wait together. They are not read-only, so ptxas keeps them below the wait for a kernel."""
        matrix, place, rows, count = self._match.a.matrix, self._place, self._config.sorted_rows, self._turns * WORDS
        assert matrix is not None
        source, words = emit.flat_view(matrix.buffer, "uint32"), emit.allocate("unsorted", rows * count)
        batch = 0 if constant(matrix.batch) == 1 else cast("int64", place.batch) * matrix.batch_pitch
        with T.unroll(self._turns) as turn, T.unroll(rows) as row:
            start = batch + cast("int64", elements.last(self._match.m, place.m + row)) * matrix.pitch
            element = source[start * matrix.element_bytes // 4 + cast("int64", self._word(turn))]
            machine().load_global(emit.span(words, row * count + turn * WORDS, WORDS), element)
        pairs = emit.span(emit.allocate("sorted", WORDS), 0, 1 << (ceil_div(rows, 2) - 1).bit_length())
        with T.unroll(count) as i:
            for k, selector in zip(emit.unpack_halves(self._places[i], "uint16"), (0x5410, 0x7632), strict=True):
                for j, pair in enumerate(pairs):
                    low, high = (words[min(row, rows - 1) * count + i] for row in (2 * j, 2 * j + 1))
                    machine().permute(pair, low, high, selector)
                with emit.when(u32(k) != u32(_ELSEWHERE)):
                    machine().store_shared(self._at(cast("int32", k)), pairs)
        machine().barrier(self._config.consumers)

    def begin_step(self, step: Index) -> None:
        emit.assign(self._step, cast("int32", step))

    def load(self, registers: list[Expr], k: Index) -> None:
        """Fill the fragments from `k` of the step."""
        hint = self._config.hint
        start = self._config.sorted_offset + ALIGNMENT * hint.block_k * self._step
        interleaving.load(registers, hint.block_m, start, self._shared, self._team.lane, 0, k)
