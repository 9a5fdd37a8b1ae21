"""Threads bringing a stream's tiles into the ring: by cp.async, through their registers, or by computing them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._rounding import ceil_div
from carver._tir import Expr, Load, Var, cast, constant, substitute
from carver.analysis.layout import ALIGNMENT
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import shifting
from carver.schedules.grid import Place
from carver.schedules.streams import SharedMemory, Stream

_MOST_UNROLLED = 16
_MOST_CARRIED = 10


class _Pieces(NamedTuple):
    """A thread's share of a tile. All but `turns` are functions of `turn`."""

    turn: Var
    turns: int
    exists: Expr
    row: Expr
    byte: Expr

    def source(self, stream: Stream, place: Place, step: Index) -> tuple[Expr | bool, Load | list[Expr]]:
        first_row, first_byte = stream.origin(place, place.first_step + step)
        piece = stream.piece or partial(_line_of_matrix, stream)
        return piece(place.batch, first_row + self.row, first_byte + self.byte)


def _pieces(stream: Stream, place: Place, threads: int) -> _Pieces:
    tile, size, turn = stream.tile, stream.piece_bytes, Var("turn", "int32")
    per_row, count, index = tile.row_bytes // size, tile.size // size, turn * threads + place.thread
    row, column = (index % tile.rows, index // tile.rows) if stream.rows_first else (index // per_row, index % per_row)
    return _Pieces(turn, ceil_div(count, threads), index < count, row, column * size)


class ThroughRegisters:
    """A thread's pieces of a stream, which it loads before one step's products and stores after them."""

    def __init__(self, stream: Stream, shared: SharedMemory, place: Place, threads: int) -> None:
        self._stream, self._shared, self._place = stream, shared, place
        self._pieces, self._count = _pieces(stream, place, threads), stream.piece_bytes // 4
        self._words = emit.allocate("carried", self._pieces.turns * self._count)
        self._inside: Expr | bool = True

    def fetch(self, step: Index) -> None:
        self._inside, source = self._pieces.source(self._stream, self._place, step)
        for at, words in self._turns():
            if isinstance(source, Load):
                machine().load_global(words, at(source))
            else:
                for register, word in zip(words, source, strict=True):
                    emit.assign(register, at(word))

    def put(self, slot: Index) -> None:
        """Zeros are put in only now, so that nothing waits for a load before the products."""
        address = self._shared.at(self._stream.address(slot, self._pieces.row, self._pieces.byte))
        for at, words in self._turns():
            kept = words if self._inside is True else [tirx.Select(at(self._inside), word, u32(0)) for word in words]
            machine().store_shared(at(address), kept)

    def _turns(self) -> Iterator[tuple[Callable[[Expr], Expr], list[Expr]]]:
        with T.unroll(self._pieces.turns) as turn:
            at = partial(substitute, values={self._pieces.turn: turn})
            with emit.when(at(self._pieces.exists)):
                yield at, emit.span(self._words, turn * self._count, self._count)


def few_loads(streams: Sequence[Stream], place: Place, threads: int) -> list[Stream]:
    """Return the streams that threads only copy, if a step's share of them fits in a stager's registers.

    Their loads are not read-only ones, so they stay below a wait for the previous kernel.
    """
    shares = {stream: _pieces(stream, place, threads) for stream in streams if stream.matrix is None}
    copied = [stream for stream, share in shares.items() if isinstance(share.source(stream, place, 0)[1], Load)]
    return copied if sum(shares[x].turns * x.piece_bytes // 4 for x in copied) <= _MOST_CARRIED else []


def copy_by_threads(stream: Stream, shared: SharedMemory, place: Place, step: Index, slot: Index, threads: int) -> None:
    """Start the copy of a step's tile by cp.async, or compute it."""
    if stream.ragged:
        return shifting.copy(stream, shared, place, step, slot, threads)
    pieces, size = _pieces(stream, place, threads), stream.piece_bytes
    turn, turns, exists, row, byte = pieces
    (inside, source), destination = pieces.source(stream, place, step), shared.at(stream.address(slot, row, byte))
    if isinstance(source, Load):
        read = u32(size) if inside is True else tirx.Select(inside, u32(size), u32(0))
        if stream.ends_early and stream.matrix:
            first_byte = stream.origin(place, place.first_step + step)[1]
            left = stream.matrix.columns * stream.matrix.element_bytes - first_byte - byte
            read = u32(tirx.min(tirx.max(left, 0), size))
        # Unrolled further, the addresses would not fit in a stager's registers.
        with T.unroll(turns) if stream.matrix and turns <= _MOST_UNROLLED else T.serial(turns, unroll=4) as each:
            operands = substitute([destination, T.address_of(source), read], {turn: each})
            with emit.when(substitute(exists, {turn: each})):
                ptx(f"cp.async.{'cg' if size == ALIGNMENT else 'ca'}.shared.global", *operands[:2], size, operands[2])
        return
    # Several pieces are computed before any is stored, so that their loads wait together.
    count, at_once = len(source), min(turns, stream.pieces_at_once)
    words = emit.allocate("staged", at_once * count)
    with T.serial(ceil_div(turns, at_once), unroll=False) as batch:
        with T.serial(at_once, unroll=at_once) as i:
            for j, word in enumerate(source):
                word = word if inside is True else emit.kept_if(inside, word)
                T.buffer_store(words, substitute(word, {turn: batch * at_once + i}), [i * count + j])
        with T.serial(at_once, unroll=at_once) as i, emit.when(substitute(exists, {turn: batch * at_once + i})):
            address = substitute(destination, {turn: batch * at_once + i})
            machine().store_shared(address, emit.span(words, i * count, count))


def _line_of_matrix(stream: Stream, batch: Index, row: Expr, byte: Expr) -> tuple[Expr | bool, Load]:
    matrix, tile = stream.matrix, stream.tile
    assert matrix is not None
    rows, lines = constant(matrix.rows), ceil_div(matrix.columns * matrix.element_bytes, ALIGNMENT)
    # A line past the edge reads the last one instead. Along k it must give zeros; along m or n it is never stored.
    inside: Expr | bool = True
    if rows is None or rows % tile.rows or stream.starts_anywhere:
        inside = row < matrix.rows if stream.transposed else inside
        row = tirx.min(row, cast("int32", matrix.rows) - 1)
    if lines * ALIGNMENT % tile.row_bytes:
        inside = inside if stream.transposed else byte < lines * ALIGNMENT
        byte = tirx.min(byte, (lines - 1) * ALIGNMENT)
    offset = cast("int64", batch) * matrix.batch_pitch + cast("int64", row) * matrix.pitch
    source = emit.flat_view(matrix.buffer, f"uint{8 * matrix.element_bytes}")[
        offset + cast("int64", byte // matrix.element_bytes)
    ]
    return inside, source
