"""Tokens whose rows are not aligned, with no prepass.

cp.async brings the aligned pieces that cover a row, so in shared memory the row begins up to 15 bytes late. A lane
reads two words for each register, and keeps four of their bytes. Its rows are eight apart, and so equally late, or by
eight bytes more or less if their length is odd.
"""

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._rounding import ceil_div
from carver._tir import Expr, cast, constant
from carver.analysis.layout import ALIGNMENT
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules.grid import Place, Team
from carver.schedules.streams import SharedMemory, Stream


class _Rows:
    """Where the rows of a block's tile lie in their array, in bytes."""

    def __init__(self, stream: Stream, place: Place) -> None:
        matrix = stream.ragged
        assert matrix is not None
        size = matrix.element_bytes
        self.pitch, self.length = size * matrix.pitch, size * matrix.columns
        self.first = size * cast("int64", place.batch) * matrix.batch_pitch + cast("int64", place.m) * self.pitch
        is_aligned = constant(matrix.batch) == 1 and not stream.starts_anywhere
        is_aligned = is_aligned and stream.tile.rows * self.pitch % ALIGNMENT == 0
        self._skew = 0 if is_aligned else emit.let("skew", cast("int32", self.first % ALIGNMENT))

    def shift(self, row: Expr) -> Expr:
        return (self._skew + row * (self.pitch % ALIGNMENT)) % ALIGNMENT


def copy(stream: Stream, shared: SharedMemory, place: Place, step: Index, slot: Index, threads: int) -> None:
    """Start the copy of a step's tile. Past the end of k, and of the rows, it brings zeros and reads nothing."""
    matrix, tile, rows = stream.ragged, stream.tile, _Rows(stream, place)
    assert matrix is not None
    first_byte = (place.first_step + step) * tile.row_bytes
    start, left = emit.let("start", rows.first + first_byte), emit.let("left", rows.length - first_byte)
    is_full = (constant(matrix.rows) or 1) % tile.rows == 0 and not stream.starts_anywhere
    height = emit.let("height", cast("int32", tirx.min(cast("int64", matrix.rows) - place.m, tile.rows)))
    source = emit.flat_view(matrix.buffer, "uint8")

    def piece(row: Expr, byte: Expr, beyond: int, *, ends: bool) -> None:
        offset = byte + beyond - rows.shift(row)
        size = tirx.min(tirx.max(left - offset, 0), ALIGNMENT) if ends else ALIGNMENT
        ptx(
            "cp.async.ca.shared.global",  # Past the L1, pieces that do not begin a line come more slowly.
            shared.at(stream.address(slot, row, byte) + beyond),
            T.address_of(source[start + cast("int64", row) * rows.pitch + cast("int64", offset)]),
            ALIGNMENT,
            u32(size if is_full else size * cast("int32", row < height)),
        )

    def pieces(*, ends: bool) -> None:
        # Each panel of a row has one more piece, in its padding.
        for stride, beyond in ((ALIGNMENT, 0), (tile.panel_bytes, tile.panel_bytes)):
            per_row = tile.row_bytes // stride
            with T.unroll(ceil_div(tile.rows * per_row, threads)) as turn:
                with emit.when((index := turn * threads + place.thread) < tile.rows * per_row):
                    piece(index // per_row, index % per_row * stride, beyond, ends=ends)

    with T.If(left >= tile.row_bytes + ALIGNMENT):  # A size that varies costs six instructions for each piece.
        with T.Then():
            pieces(ends=False)
        with T.Else():
            pieces(ends=True)


class Reader:
    """Loads a lane's fragments.

    Four rows span the banks. Of a lane's two words one is even and one is odd, so no two lanes meet in a bank if those
    of the other four rows read theirs in the opposite order.
    """

    def __init__(self, stream: Stream, shared: SharedMemory, place: Place, team: Team) -> None:
        self._stream, self._shared, self._row = stream, shared, team.lane // 4
        rows = _Rows(stream, place)
        shift = emit.let("shift", rows.shift(self._row))
        self._jog = emit.let("jog", rows.shift(self._row + 8) - shift) if rows.pitch % 2 else 0
        word = shift // 4 + team.lane % 4
        swaps = emit.let("swaps", (word + self._row // 4) % 2)
        self._offsets = 4 * (word + swaps), 4 * (word + 1 - swaps)
        self._selector = emit.let("selector", u32(0x3210 + shift % 4 * 0x1111) ^ u32(swaps * 0x4444))
        self._words = emit.span(emit.allocate("unshifted", 2), 0, 2)

    def load(self, registers: list[Expr], slot: Index, first_row: Index, byte: Index) -> None:
        """Each register is for 16 more bytes of the rows."""
        start = self._stream.address(slot, first_row + self._row, byte) + first_row // 8 % 2 * self._jog
        for i, register in enumerate(registers):
            for word, offset in zip(self._words, self._offsets, strict=True):
                machine().load_shared([word], self._shared.at(start + offset + ALIGNMENT * i))
            machine().permute(register, self._words[0], self._words[1], self._selector)
