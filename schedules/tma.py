"""Copying a stream's tiles by TMA."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from carver._tir import Expr, Var, cast, constant
from carver.analysis.layout import ALIGNMENT, Matrix
from carver.formats import FP4
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules.grid import Place
from carver.schedules.streams import SharedMemory, Stream

_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_PROMOTE_256_BYTES = 3  # CUtensorMapL2promotion


def encode_tensor_maps(streams: Iterable[Stream]) -> dict[Stream, Var]:
    """Describe each stream that has a matrix. Those that copy the same boxes share a descriptor."""
    keys = {
        stream: (stream.matrix, stream.tile, stream.padded, stream.sharers, stream.trimmed)
        for stream in streams
        if stream.matrix
    }
    shared = {key: _encode_tensor_map(stream) for key, stream in {key: stream for stream, key in keys.items()}.items()}
    return {stream: shared[key] for stream, key in keys.items()}


def _encode_tensor_map(stream: Stream) -> Var:
    """Emit the host code that describes a stream's matrix to TMA, which fills what is out of bounds with zeros."""
    matrix, tile = stream.matrix, stream.tile
    assert matrix is not None
    size, unit = matrix.element_bytes, _unit(stream)
    extents = [matrix.columns * size * (1 + stream.padded) // unit, matrix.rows]
    pitches, box = [matrix.pitch * size], [tile.panel_bytes // unit, stream.copied_rows // stream.sharers]
    if _is_batched(matrix):
        extents, pitches, box = [*extents, matrix.batch], [*pitches, matrix.batch_pitch * size], [*box, 1]
    descriptor = Var("tensor_map", tvm.ir.PointerType(tirx.TensorMapType()))
    T.Bind(T.tvm_stack_alloca("tensormap", 1), var=descriptor)
    encode = tirx.tensormap_encode_tiled(
        descriptor,
        matrix.buffer.data,
        *(cast("int64", value) for value in (*extents, *pitches)),
        *box,
        *[1] * len(box),
        descriptor_dtype=FP4 if stream.padded else f"uint{8 * size}",
        rank=len(box),
        swizzle=_SWIZZLES[tile.panel_bytes] if tile.swizzled else 0,
        l2_promotion=_PROMOTE_256_BYTES,
    )
    T.evaluate(encode)
    return descriptor


def copy(
    stream: Stream, descriptor: Var, shared: SharedMemory, place: Place, step: Index, slot: Index, barrier: Expr
) -> None:
    """Start the copy of a step's tile. One thread calls this, and the bytes are counted on `barrier`."""
    everyone = [tirx.const(2**stream.sharers - 1, "uint16")] * (stream.sharers > 1)
    with _boxes(stream, place, step) as (byte, corner):
        ptx(
            f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
            + ".multicast::cluster" * bool(everyone),
            shared.at(stream.address(slot, 0, byte) + _own_row(stream, place) * stream.tile.panel_bytes),
            T.address_of(descriptor),
            *corner,
            barrier,
            *everyone,
        )


def clear_missing_rows(stream: Stream, shared: SharedMemory, stages: int, thread: Expr, threads: int) -> None:
    """Write zeros, once, to the rows of each slot that a trimmed stream's copies leave out."""
    tile, first = stream.tile, stream.copied_rows
    panels, pieces = tile.row_bytes // tile.panel_bytes, tile.panel_bytes // ALIGNMENT
    per_row, zeros = stages * panels * pieces, [u32(0)] * 4
    count = (tile.rows - first) * per_row
    with T.serial(emit.let("turns", (count + (threads - 1)) // threads), unroll=False) as turn:
        with emit.when((i := turn * threads + thread) < count):
            slot, byte = i % per_row // (panels * pieces), i % (panels * pieces) * ALIGNMENT
            machine().store_shared(shared.at(stream.address(slot, first + i // per_row, byte)), zeros)


def store(stream: Stream, descriptor: Var, source: Expr, batch: Index, row: Index, column: Index) -> None:
    """Start the copy of a tile of one panel to the stream's matrix. What lies outside that is dropped."""
    assert stream.matrix is not None
    corner = [column, row] + [batch] * _is_batched(stream.matrix)
    ptx(f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group", T.address_of(descriptor), *corner, source)


def prefetch(stream: Stream, descriptor: Var, place: Place, step: Index) -> None:
    """Bring a step's tile as far as the L2. That is safe while another kernel writes it: the L2 sees those writes."""
    with _boxes(stream, place, step) as (_, corner):
        ptx(f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global", T.address_of(descriptor), *corner)


@contextmanager
def _boxes(stream: Stream, place: Place, step: Index) -> Iterator[tuple[Index, list[Index]]]:
    """Loop over the panels of a step's tile, with each one's first byte and its coordinates for TMA."""
    matrix, width = stream.matrix, stream.tile.panel_bytes
    assert matrix is not None
    row, byte = stream.origin(place, place.first_step + step)
    row += _own_row(stream, place)
    with T.unroll(stream.tile.row_bytes // width) as panel:
        yield panel * width, [(byte + panel * width) // _unit(stream), row] + [place.batch] * _is_batched(matrix)


def _own_row(stream: Stream, place: Place) -> Index:
    """Return the first of the tile's rows that this block fetches."""
    return place.twin * (stream.tile.rows // stream.sharers) if stream.sharers > 1 else 0


def _unit(stream: Stream) -> int:
    """Return the bytes of shared memory that one of TMA's elements takes."""
    assert stream.matrix is not None
    return 1 if stream.padded else stream.matrix.element_bytes


def _is_batched(matrix: Matrix) -> bool:
    return constant(matrix.batch) != 1
