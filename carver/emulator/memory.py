"""Global and shared buffers, and the addresses that lead to them.

An access names `size` bytes at each of some byte offsets. `size` is a power of two, and is the alignment too.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from carver._rounding import ceil_div
from carver.emulator.ordering import ALWAYS, NEVER, ORDERED, OVER, PUBLISHED
from carver.emulator.threads import Block, Strand, Warp
from carver.errors import InvalidArgument

# Each global buffer sits in the middle of a span of its own, so that a stray pointer still tells whose it is.
_SPAN_BITS = 44
# A 64-bit pointer to shared memory is this plus the 32-bit shared address.
SHARED_WINDOW = 1 << 62
# As on Hopper, a shared address has its block's rank above the offset, and the first KiB is not the kernel's.
RANK_SHIFT = 24
SHARED_START = 1024

WIDEST_ACCESS = 16


class Operation(NamedTuple):
    """An asynchronous access, which is over only for those who have waited for `event`."""

    event: int
    # Whose reads finish in order, so that the latest stands for the earlier ones.
    queue: object
    # Whether it takes the path on which ordinary stores are invisible until they are published.
    bypasses: bool


class Buffer:
    """Bytes at an address."""

    def __init__(self, name: str, address: int, data: np.ndarray) -> None:
        self.name, self.address, self.data = name, address, data

    def read(self, strand: Strand, offsets: np.ndarray, size: int, operation: Operation | None = None) -> np.ndarray:
        """Return one row of `size` bytes for each offset."""
        raise NotImplementedError

    def write(self, strand: Strand, offsets: np.ndarray, rows: np.ndarray, operation: Operation | None = None) -> None:
        raise NotImplementedError

    def _row_numbers(self, strand: Strand, offsets: np.ndarray, size: int, verb: str) -> np.ndarray:
        # Seen as unsigned, a negative offset is a huge one.
        outside = offsets.view(np.uint64) >= max(self.data.size - size + 1, 0)
        if np.count_nonzero(outside):
            where = f"{size} bytes at byte {offsets[outside][0]} of {self.name}, which has {self.data.size}"
            raise strand.fault(f"out-of-bounds {verb} of {where}", outside)
        if np.count_nonzero(offsets & (size - 1)):
            askew = offsets % size != 0
            raise strand.fault(f"misaligned {verb} of {size} bytes at byte {offsets[askew][0]} of {self.name}", askew)
        return offsets >> (size.bit_length() - 1)


def _rows(array: np.ndarray, length: int) -> np.ndarray:
    return array[: array.size - array.size % length].reshape(-1, length)


class GlobalBuffer(Buffer):
    def __init__(self, name: str, address: int, data: np.ndarray, *, initialised: bool) -> None:
        super().__init__(f"global buffer {name}", address, data)
        self._written = None if initialised else np.zeros(data.size, bool)
        self.last_writer: int | None = None  # the number of a launch

    def read(self, strand: Strand, offsets: np.ndarray, size: int, operation: Operation | None = None) -> np.ndarray:
        numbers = self._row_numbers(strand, offsets, size, "read")
        if self._written is not None and not (written := _rows(self._written, size)[numbers].all(axis=1)).all():
            raise strand.fault(f"read of unwritten byte {offsets[~written][0]} of {self.name}", ~written)
        if self.last_writer == strand.warp.block.cluster.device.launches - 1:
            self._require_predecessor(strand, "reads")
        return _rows(self.data, size).take(numbers, axis=0)

    def write(self, strand: Strand, offsets: np.ndarray, rows: np.ndarray, operation: Operation | None = None) -> None:
        size = rows.shape[1]
        numbers = self._row_numbers(strand, offsets, size, "write")
        if not self.data.flags.writeable:
            raise InvalidArgument(f"the kernel writes {self.name}, but its array is read-only")
        self._require_predecessor(strand, "writes")
        self.last_writer = strand.warp.block.cluster.device.launches
        _rows(self.data, size)[numbers] = rows
        if self._written is not None:
            _rows(self._written, size)[numbers] = True

    def _require_predecessor(self, strand: Strand, verb: str) -> None:
        if not strand.warp.known.knows(strand.warp.block.cluster.predecessor, OVER):
            raise strand.fault(f"{verb} {self.name} without having waited for the launch that this one overlaps")


class SharedBuffer(Buffer):
    """Remembers, for each cell, the event that wrote it and each reader's latest event that read it."""

    def __init__(self, name: str, block: Block, start: int, size: int) -> None:
        address = SHARED_WINDOW + (block.rank << RANK_SHIFT) + start
        super().__init__(f"shared buffer {name}", address, np.zeros(size, np.uint8))
        self.block = block
        # Cells are as wide as the narrowest access so far, which is exact and keeps wide accesses cheap.
        self._cell = WIDEST_ACCESS
        cells = ceil_div(size, WIDEST_ACCESS)
        self._writes = np.full(cells, NEVER, np.int32)
        self._reads = np.zeros((4, cells), np.int32)
        self._readers: dict[object, int] = {}

    def read(self, strand: Strand, offsets: np.ndarray, size: int, operation: Operation | None = None) -> np.ndarray:
        numbers = self._row_numbers(strand, offsets, size, "read")
        cells, warp = self._cells(size), strand.warp
        writes = self._writes.reshape(-1, cells).take(numbers, axis=0)
        level = PUBLISHED if operation and operation.bypasses else ORDERED
        if (missing := warp.known.missing(writes, level)) is not None:
            raise self._hazard(strand, "read", offsets, writes, missing, "written")
        reader = self._reader(operation.queue if operation else warp)
        self._reads[reader].reshape(-1, cells)[numbers] = self._event(strand, operation)
        return _rows(self.data, size).take(numbers, axis=0)

    def write(self, strand: Strand, offsets: np.ndarray, rows: np.ndarray, operation: Operation | None = None) -> None:
        size = rows.shape[1]
        numbers = self._row_numbers(strand, offsets, size, "write")
        cells, known = self._cells(size), strand.warp.known
        if readers := len(self._readers):
            reads = self._reads[:readers].reshape(readers, -1, cells).take(numbers, axis=1)
            missing = known.missing(reads, OVER)
            if missing is None and operation and operation.bypasses and strand.warp.block is self.block:
                # A copy can overtake ordinary loads, even those that a barrier has ordered before it.
                reads = reads[[row for reader, row in self._readers.items() if isinstance(reader, Warp)]]
                missing = known.missing(reads, PUBLISHED)
            if missing is not None:
                raise self._hazard(strand, "write", offsets, reads.swapaxes(0, 1), missing.swapaxes(0, 1), "read")
        writes = self._writes.reshape(-1, cells).take(numbers, axis=0)
        writes[writes == NEVER] = ALWAYS
        if (missing := known.missing(writes)) is not None:
            raise self._hazard(strand, "write", offsets, writes, missing, "written")
        self._writes.reshape(-1, cells)[numbers] = self._event(strand, operation)
        _rows(self.data, size)[numbers] = rows

    def writers(self, offset: int, size: int) -> list[int]:
        """Return the events that last wrote some bytes."""
        return self._writes[offset // self._cell : ceil_div(offset + size, self._cell)].tolist()

    def visit(self, strand: Strand, event: int, level: int = OVER) -> None:
        """Require this buffer's block to run until it knows of `event` at this level."""
        if self.block.exited:
            raise strand.fault(f"touches {self.name} of {self.block}, which has exited")
        if not strand.warp.known.knows(self.block.start, OVER):
            raise strand.fault(f"touches {self.name} of {self.block} with no barrier to show that it has started")
        self.block.visits[event] = self.block.visits.get(event, 0) | level

    def _event(self, strand: Strand, operation: Operation | None) -> int:
        event = operation.event if operation else strand.warp.now()
        if strand.warp.block is not self.block or (operation and operation.bypasses):
            self.visit(strand, event)
        return event

    def _cells(self, size: int) -> int:
        if size < self._cell:
            self._writes = self._writes.repeat(self._cell // size)
            self._reads = self._reads.repeat(self._cell // size, axis=1)
            self._cell = size
        return size // self._cell

    def _reader(self, queue: object) -> int:
        row = self._readers.setdefault(queue, len(self._readers))
        if row == len(self._reads):
            self._reads = np.concatenate([self._reads, np.zeros_like(self._reads)])
        return row

    def _hazard(
        self, strand: Strand, verb: str, offsets: np.ndarray, events: np.ndarray, missing: np.ndarray, earlier: str
    ) -> Exception:
        culprits = np.count_nonzero(missing.reshape(len(offsets), -1), axis=1) > 0
        event = int(events[missing][0])
        where = f"byte {offsets[culprits][0]} of {self.name}"
        if self.block is not strand.warp.block:
            where += f" of {self.block}"
        if event == NEVER:
            return strand.fault(f"read of unwritten {where}", culprits)
        other = self.block.cluster.timeline.describe(event)
        if strand.warp.known.knows(event):
            message = f"asynchronous {verb} of {where}, {earlier} in {other} with no proxy fence since"
        elif strand.warp.known.knows(event, OVER):
            message = f"race: {verb} of {where}, written in {other} with no fence before the relaxed barrier since"
        else:
            message = f"race: {verb} of {where}, {earlier} in {other} with no wait or barrier since"
        return strand.fault(message, culprits)


class Device:
    """The global address space."""

    def __init__(self, architecture: str, lds_reads: list[Any] | None = None) -> None:
        self.architecture, self.lds_reads = architecture, lds_reads
        self._buffers: dict[int, GlobalBuffer] = {}
        # What the host has encoded for kernels in opaque structures, by address.
        self.descriptors: dict[int, Any] = {}
        self.launches = 0

    def allocate(self, name: str, data: np.ndarray, *, initialised: bool) -> GlobalBuffer:
        span = len(self._buffers) + 1
        address = (2 * span + 1) << (_SPAN_BITS - 1)
        self._buffers[span] = GlobalBuffer(name, address, data, initialised=initialised)
        return self._buffers[span]

    def find(self, address: int) -> GlobalBuffer | None:
        return self._buffers.get(address >> _SPAN_BITS)


def resolve(strand: Strand, address: int) -> tuple[Buffer, int]:
    """Return the buffer that a 64-bit pointer belongs to and its offset there, which may be out of bounds."""
    cluster = strand.warp.block.cluster
    buffer: Buffer | None
    if address < SHARED_WINDOW:
        buffer = cluster.device.find(address)
    elif (rank := (address - SHARED_WINDOW) >> RANK_SHIFT) < len(cluster.blocks):
        buffer = None
        for candidate in cluster.blocks[rank].shared:
            if buffer is None or candidate.address <= address:
                buffer = candidate
    else:
        buffer = None
    if buffer is None:
        shown = f"shared address {address - SHARED_WINDOW:#x}" if address >= SHARED_WINDOW else f"address {address:#x}"
        raise strand.fault(f"out-of-bounds access: {shown} is in no buffer")
    return buffer, address - buffer.address


def resolve_shared(strand: Strand, address: int) -> tuple[SharedBuffer, int]:
    buffer, offset = resolve(strand, address)
    if not isinstance(buffer, SharedBuffer):
        raise strand.fault(f"{buffer.name} is used as shared memory")
    return buffer, offset


def _by_buffer(strand: Strand, addresses: np.ndarray) -> Iterator[tuple[Buffer, np.ndarray, Any]]:
    """Yield each buffer that `addresses` touch, the offsets there, and which of the addresses those are."""
    buffer, _ = resolve(strand, int(addresses[0]))
    offsets = addresses - buffer.address
    if not np.count_nonzero(offsets.view(np.uint64) >= buffer.data.size):
        yield buffer, offsets, slice(None)
        return
    owners = [resolve(strand, address)[0] for address in addresses.tolist()]
    for buffer in dict.fromkeys(owners):
        chosen = np.array([owner is buffer for owner in owners])
        yield buffer, addresses[chosen] - buffer.address, chosen


def read(strand: Strand, addresses: np.ndarray, size: int, operation: Operation | None = None) -> np.ndarray:
    """Return one row of `size` bytes for each pointer, given as int64."""
    rows = np.empty((addresses.size, size), np.uint8)
    for buffer, offsets, chosen in _by_buffer(strand, addresses):
        rows[chosen] = buffer.read(strand, offsets, size, operation)
    return rows


def write(strand: Strand, addresses: np.ndarray, rows: np.ndarray, operation: Operation | None = None) -> None:
    for buffer, offsets, chosen in _by_buffer(strand, addresses):
        buffer.write(strand, offsets, rows[chosen], operation)
