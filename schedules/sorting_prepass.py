"""A prepass that also puts each token's elements in the order of weights that were sorted along k.

A row passes through shared memory. Gathered from the L2, each element would cost a sector.
"""

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._rounding import ceil_div, round_up
from carver._tir import Buffer, Expr, cast, dtype_of
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.catalogue import LINE, WARPGROUP, Instruction
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import elements, grid, prepass
from carver.schedules.prepass import WORDS
from carver.schedules.sorting import Sorting
from carver.schedules.streams import SharedMemory

_GATHERERS, _MOST_SCATTERERS = 512, 1024
_PIECES_AT_ONCE, _MOST_BLOCKS_A_ROW = 4, 8
_LENGTH = 2 * WORDS  # elements of a piece


class _Row:
    """A block's row of the tokens. Each turn a thread takes one piece, and some turns' loads wait together."""

    def __init__(
        self, match: Match, row: Instruction, space: Matrix, index: Expr, threads: int, *, scatters: bool
    ) -> None:
        self._match, self._row, self._threads, rows = match, row, threads, cast("int32", space.rows)
        self._batch, self._m = (emit.let("row", part(index, rows)) for part in (tirx.truncdiv, tirx.truncmod))
        matrix = match.a.matrix if match.problem.a.layout == "k_major" and not match.a.codes else None
        self._is_copy = matrix and dtype_of(matrix.buffer) == row.b_dtype and matrix.columns == 2 * space.columns
        self.pieces = space.columns // WORDS
        self.turns = ceil_div(self.pieces, threads)
        self.at_once = min(self.turns, _PIECES_AT_ONCE)
        self.start = 4 * threads * (scatters or not self._is_copy)  # for a word of each thread's own, before the row
        self.shared = SharedMemory(self.start + round_up(4 * space.columns, LINE))
        self.words = emit.allocate("words", self.at_once * WORDS)

    def piece(self, turn: Index, thread: Expr) -> Expr:
        return emit.let("piece", tirx.min(turn * self._threads + thread, self.pieces - 1))

    def wait(self, thread: Expr) -> Expr:
        """Wait for the previous kernel, and return the thread's index to give to `load`."""
        if not self._is_copy:
            return prepass.after_previous_kernel(self.shared, thread, self._threads)
        ptx("griddepcontrol.wait")
        return thread

    def load(self, first_turn: Index, thread: Expr) -> None:
        match, batch, m = self._match, self._batch, self._m
        with T.unroll(self.at_once) as i:
            piece, own = self.piece(first_turn + i, thread), emit.span(self.words, i * WORDS, WORDS)
            if self._is_copy:
                machine().load_global(own, elements.at(match, "b", match.a.value, batch, m, piece * _LENGTH))
            else:
                for register, word in zip(own, prepass.piece_of(match, self._row, batch, m, piece), strict=True):
                    emit.assign(register, word)


def emit_gathering_kernel(
    match: Match, row: Instruction, space: Matrix, order: Sorting, sms_a_row: int, *, dependent_launch: bool
) -> None:
    """For few tokens: several blocks each read a whole row, and gather a part of the sorted one."""
    pieces = space.columns // WORDS
    blocks = max(ceil_div(pieces, _GATHERERS), min(sms_a_row, _MOST_BLOCKS_A_ROW, ceil_div(pieces, LINE)))
    share = ceil_div(pieces, blocks)
    with grid.threads(cast("int32", space.buffer.shape[0]) * blocks, _GATHERERS, cluster=1) as (block, _, thread):
        prepass.let_next_kernel_in(dependent_launch)
        tokens = _Row(match, row, space, block // blocks, _GATHERERS, scatters=False)
        shared, sources = tokens.shared, emit.allocate("sources", _LENGTH)
        own = emit.hidden("own_piece", tirx.Select(thread < share, block % blocks * share + thread, pieces))
        with emit.when(own < pieces):
            with T.unroll(2) as half:
                entry = order.order[0, own * _LENGTH + half * WORDS]
                machine().load_global(emit.span(sources, half * WORDS, WORDS), entry)
            with T.unroll(_LENGTH) as i:
                emit.assign(sources[i], shared.at(tokens.start + 2 * Sorting.k_of(sources[i])))
        later = tokens.wait(thread) if dependent_launch else thread
        with T.serial(ceil_div(tokens.turns, tokens.at_once), unroll=False) as turn:
            tokens.load(turn * tokens.at_once, later)
            with T.unroll(tokens.at_once) as i:
                piece = (turn * tokens.at_once + i) * _GATHERERS + thread
                with emit.when(piece < pieces):
                    address = shared.at(tokens.start + ALIGNMENT * piece)
                    machine().store_shared(address, emit.span(tokens.words, i * WORDS, WORDS))
        machine().barrier(_GATHERERS)
        with emit.when(own < pieces):
            machine().store_global(space.buffer[block // blocks, own * WORDS], _gathered(match, sources, own))


def _gathered(match: Match, addresses: Buffer, piece: Expr) -> list[Expr]:
    found = emit.allocate("gathered", _LENGTH, "uint16")
    for i in range(_LENGTH):
        machine().load_shared([found[i]], addresses[i])
    halves = [emit.kept_if(piece * _LENGTH + i < match.k.extent, u32(found[i])) for i in range(_LENGTH)]
    return [low | high << u32(16) for low, high in zip(halves[::2], halves[1::2], strict=True)]


def emit_scattering_kernel(
    match: Match, row: Instruction, space: Matrix, order: Sorting, *, dependent_launch: bool
) -> None:
    """For many tokens: a block scatters its row, which takes half the bytes of indices that gathering does."""
    threads = min(_MOST_SCATTERERS, round_up(space.columns // WORDS, WARPGROUP))
    with grid.threads(cast("int32", space.buffer.shape[0]), threads, cluster=1) as (block, _, thread):
        prepass.let_next_kernel_in(dependent_launch)
        tokens = _Row(match, row, space, block, threads, scatters=True)
        shared, words, at_once = tokens.shared, tokens.words, tokens.at_once
        places = emit.allocate("places", at_once * WORDS)

        def load_places(first: Index) -> None:
            with T.unroll(at_once) as i:
                element = order.places[0, tokens.piece(first + i, thread) * WORDS]
                machine().load_global(emit.span(places, i * WORDS, WORDS), element)

        load_places(0)
        later = tokens.wait(thread) if dependent_launch else thread
        with T.serial(ceil_div(tokens.turns, at_once), unroll=False) as turn:
            with emit.when(turn > 0):
                load_places(turn * at_once)
            tokens.load(turn * at_once, later)
            # A piece past the end goes to the thread's own word. Behind a branch, its loads would wait alone.
            with T.unroll(at_once * WORDS) as i:
                exists = (turn * at_once + i // WORDS) * threads + thread < tokens.pieces
                pairs = emit.let("places", _swizzled(places[i])), words[i]
                for place, half in zip(*(emit.unpack_halves(pair, "uint16") for pair in pairs), strict=True):
                    offset = tirx.Select(exists, tokens.start + 2 * cast("int32", place), 4 * thread)
                    machine().store_shared(shared.at(offset), [half])
        machine().barrier(threads)
        with T.serial(tokens.turns, unroll=at_once) as turn:
            with emit.when((column := (turn * threads + thread) * WORDS) < space.columns):
                offset = tokens.start + 2 * cast("int32", _swizzled(u32(2 * column)))
                machine().load_shared(emit.span(words, 0, WORDS), shared.at(offset))
                machine().store_global(space.buffer[block, column], emit.span(words, 0, WORDS))


def _swizzled(places: Expr) -> Expr:
    """Return where in shared memory the two places of a word lie.

    Neighbours along k go to about the same place in different groups, and would meet in a few banks. Moving both
    places at once keeps the kernel within 32 registers, so that an SM holds two blocks.
    """
    return places ^ (places >> u32(3) ^ places >> u32(6)) & u32(0x00380038)
