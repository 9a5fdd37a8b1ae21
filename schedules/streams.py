"""The tiles that fill the ring in shared memory: where each comes from, and where it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from carver._config import Config, TensorConfig
from carver._rounding import ceil_div, round_up
from carver._stage import BAND, Tile
from carver._staging import BY_THREADS, elements_at_once, loose_scales, staging_of
from carver._tir import Expr, Load, cast, constant
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.catalogue import Instruction
from carver.intrinsics.emit import Index, u32
from carver.intrinsics.machine import machine
from carver.schedules import elements
from carver.schedules.grid import Place
from carver.schedules.repack import Repack

# What is at (batch, row, byte): whether it counts or stands for zeros, and its first element or else its words.
Piece = Callable[[Index, Expr, Expr], tuple[Expr | bool, Load | list[Expr]]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Stream:
    """One tile for each step along k."""

    tile: Tile
    offset: int  # of the first stage in shared memory
    origin: Callable[[Place, Index], tuple[Index, Index]]  # the (row, byte) at which a step's tile starts
    matrix: Matrix | None = None
    # Where there is no matrix, a thread brings one piece at a time. With `rows_first` its neighbour has the next row's.
    piece: Piece | None = None
    piece_bytes: int = ALIGNMENT
    pieces_at_once: int = 8
    rows_first: bool = False
    starts_anywhere: bool = False  # a tile's first row is no multiple of its height, as an expert's is not
    ends_early: bool = False  # the matrix ends within its last 16 bytes, and the others must not be read
    padded: bool = False  # the matrix has 4-bit elements, and TMA gives each a byte
    transposed: bool = False  # k runs down the rows
    constant: bool = False  # no kernel that is still running can be writing it
    sharers: int = 1  # blocks of a cluster, which each fetch some rows for all
    # The matrix may have fewer rows than the tile, and TMA copies only those. Its own zeros cost far more than data.
    trimmed: bool = False
    ragged: Matrix | None = None  # in place of `matrix`: a row of the tile starts with the piece that it begins in
    span: int = 1  # steps that one tile serves. Unless that is 1, the tiles take the ring's slots in their own turn.

    @property
    def copied_rows(self) -> Index:
        """Of a tile, by this block and its twin."""
        if self.matrix is None or not self.trimmed:
            return self.tile.rows
        rows = tirx.min(cast("int64", self.matrix.rows), self.tile.rows)
        return constant(rows) or cast("int32", rows)

    @property
    def copied_bytes(self) -> Index:
        """What TMA counts on the barrier for a tile. Padding is not counted."""
        return self.copied_rows * (self.tile.row_bytes // (1 + self.padded))

    def slot_at(self, place: Place, step: Index, slot: Index, stages: int) -> Index:
        """Return where the tile is for a block's step, whose other tiles are in `slot`."""
        if self.span == 1:
            return slot
        earlier = place.turn * ((place.steps + (self.span - 1)) // self.span)
        # Half the slots are enough for tiles that last two steps, and a power of two spares a division.
        return (earlier + (place.first_step + step) // self.span) % (1 << stages.bit_length() - 1)

    def address(self, slot: Index, row: Index, byte: Index) -> Index:
        """Return the offset in shared memory of a byte of the tile in a slot of the ring."""
        tile, width = self.tile, self.tile.panel_bytes
        within = emit.swizzle(row, byte % width, width, tile.bank_bytes) if tile.swizzled else byte % width
        return self.offset + slot * tile.pitch + (byte // width * tile.rows + row) * (width + tile.padding) + within


class SharedMemory:
    """The block's one allocation."""

    def __init__(self, size: int) -> None:
        self.buffer, self._base = machine().allocate_shared(size)

    def at(self, offset: Index) -> Expr:
        return self._base + u32(offset)


class Layout:
    """Gives each tile its ring, one after the other. Swizzled tiles come first, which keeps them aligned."""

    def __init__(self, stages: int) -> None:
        self._stages, self._end = stages, 0

    def place(self, tile: Tile) -> int:
        start, self._end = self._end, self._end + self._stages * tile.pitch
        return start


class Streams:
    """Those of a kernel whose sums are in registers."""

    def __init__(self, match: Match, config: Config, repack: Repack | None, workspace: Matrix | None) -> None:
        row, layout, self.repack = config.instruction, Layout(config.hint.stages), repack
        rows = repack.matrices[0] if repack else None
        copies = {side: workspace if staging == "prepared" else rows for side, staging in config.stagings.items()}
        self.tokens = operand(match, row, "b", config.token_tile, layout, copies["b"])
        if config.interleaved:
            self.tokens = _interleaved(match, config, self.tokens)
        if config.stagings["a"] == "repacked":
            self.weights = repacked(match, config, config.weight_tiles, repack, layout)
        else:
            self.weights = [operand(match, row, "a", config.weight_tiles[0], layout, copies["a"])]
        if config.multicast == "b":
            self.tokens = replace(self.tokens, sharers=2)
        if config.multicast == "a":
            self.weights[0] = replace(self.weights[0], sharers=2)
        self.tokens = replace(self.tokens, trimmed=config.trims("b"))
        self.weights[0] = replace(self.weights[0], trimmed=config.trims("a"))
        self.scales = {side: _scales(match, config, side, layout, repack) for side in config.stage.scales}
        self.all = [*[self.tokens] * (not config.sorted_rows), *self.weights, *self.scales.values()]


def operand(match: Match, row: Instruction, side: str, tile: Tile, layout: Layout, copy: Matrix | None) -> Stream:
    """Return the stream of the instruction's operand "a" or "b", in rows of its type or as its packed words.

    `copy` is what the repack or the prepass has made of it.
    """
    (source, axis), staging = elements.side_of(match, side), staging_of(match.problem, row, side)
    view = source.elements if source.elements and row.bits < 16 else source
    along_k, size = elements.lies_along_k(match, view.value), elements.piece_bytes(match, row, side, view.value)

    def origin(place: Place, step: Index) -> tuple[Index, Index]:
        first = place.n if side == "a" else place.m
        return (step * tile.rows, first * row.bits // 8) if staging == "mn_major" else (first, step * tile.row_bytes)

    def computed(batch: Index, index: Expr, byte: Expr) -> tuple[Expr, list[Expr]]:
        length = 8 * size // row.bits
        place = batch, elements.last(axis, index), elements.last(match.k, byte // size, length)
        return byte // size * length < match.k.extent, elements.words(match, row, side, *place, size // 4)

    def run(batch: Index, index: Expr, byte: Expr) -> tuple[Expr, Load]:
        assert view.runs is not None
        length, runs = 8 * view.runs.size // row.bits, view.runs
        place = batch, elements.last(axis, index), elements.last(match.k, byte // runs.size, length)
        conditions = [] if runs.condition is None else [elements.at(match, side, runs.condition, *place)]
        return tirx.all(byte // runs.size * length < match.k.extent, *conditions), elements.at(
            match, side, runs.load, *place
        )

    stream = Stream(tile=tile, offset=layout.place(tile), origin=origin, starts_anywhere=bool(match.experts))
    if staging == "shifted":
        return replace(stream, ragged=view.ragged or view.matrix)
    if staging in ("rearranged", "prepared"):
        assert copy is not None
        return replace(stream, matrix=copy, constant=staging == "rearranged")
    if staging in ("runs", "rows") and view.runs:
        return replace(
            stream, matrix=view.runs.matrix if staging == "rows" else None, piece=run, piece_bytes=view.runs.size
        )
    if staging in (*BY_THREADS, "repacked"):
        at_once = max(1, elements_at_once(match.problem, row, side) * row.bits // (8 * size))
        return replace(stream, piece=computed, piece_bytes=size, pieces_at_once=at_once, rows_first=not along_k)
    if view.matrix is None:  # The tokens are one row, of any length.
        assert view.ragged is not None
        row_alone = replace(view.ragged, pitch=round_up(view.ragged.columns, ALIGNMENT // view.ragged.element_bytes))
        return replace(stream, matrix=row_alone, ends_early=True)
    return replace(stream, matrix=view.matrix, padded=staging == "padded", transposed=staging == "mn_major")


def _interleaved(match: Match, config: Config, tokens: Stream) -> Stream:
    """The workspace holds each step's tile in one stretch, as `interleaving` has written it."""
    assert tokens.matrix is not None
    hint, width = config.hint, 4 * tokens.matrix.columns
    rows, steps = tokens.tile.size // width, ceil_div(int(match.k.extent), hint.block_k)

    def origin(place: Place, step: Index) -> tuple[Index, Index]:
        return (place.m // hint.block_m * steps + step) * rows, 0

    return replace(tokens, tile=Tile(rows, width, False), origin=origin)


def repacked(
    match: Match, config: Config | TensorConfig, tiles: Sequence[Tile], repack: Repack | None, layout: Layout
) -> list[Stream]:
    """Return the streams of repacked codes and of their group values."""
    assert repack is not None

    def stream(tile: Tile, matrix: Matrix, steps_per_tile: int, band: int) -> Stream:
        def origin(place: Place, step: Index) -> tuple[Index, Index]:
            return place.n // band, step // steps_per_tile * tile.row_bytes

        return Stream(tile=tile, offset=layout.place(tile), origin=origin, matrix=matrix, constant=True)

    span = ceil_div(match.b.codes.group_size, config.hint.block_k) if match.b.codes else 1
    return list(
        map(stream, tiles, repack.matrices, [1] + [span] * len(tiles), [config.instruction.band] + [BAND] * len(tiles))
    )


def _scales(match: Match, config: Config, side: str, layout: Layout, repack: Repack | None) -> Stream:
    """Past an edge the last scale repeats. It meets zeros, or sums that are never stored."""
    (source, axis), tile = elements.side_of(match, side), config.stage.scales[side]
    group, share = config.scale_groups[side], config.scale_shares[side]
    assert source.scale is not None

    def origin(place: Place, step: Index) -> tuple[Index, Index]:
        return step * config.hint.block_k // group, (place.n if side == "a" else place.m) // share * 4

    def piece(batch: Index, index: Expr, byte: Expr) -> tuple[bool, Load | list[Expr]]:
        place = batch, elements.last(axis, byte // 4, share), elements.last(match.k, index, group)
        scale = elements.at(match, side, source.scale, *place)
        return True, scale if isinstance(scale, Load) else [tirx.reinterpret("uint32", scale)]

    stream = Stream(tile=tile, offset=layout.place(tile), origin=origin)
    if side not in loose_scales(config.problem, config.instruction):
        assert repack is not None
        return replace(stream, matrix=repack.scales, constant=True)
    if config.hint.copied_scales:
        assert source.scales is not None
        rows, span = source.scales.rows, max(1, 4 * group // config.hint.block_k)

        def in_rows(place: Place, step: Index) -> tuple[Index, Index]:
            return (place.n if side == "a" else place.m) // rows, step // span * tile.row_bytes

        if source.scales_layout == "k_major":
            return replace(stream, matrix=source.scale_matrix, origin=in_rows, span=span)
        return replace(stream, matrix=source.scale_matrix)
    return replace(stream, piece=piece, piece_bytes=4, rows_first=elements.lies_along_k(match, source.scale))
