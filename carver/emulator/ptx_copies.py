"""PTX ISA 9.7.9.25, "Asynchronous copy", and 9.7.9.27.1, "Tensor copy".

A copy moves its bytes at once, as an event that becomes known only through its mbarrier or its group.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from carver.emulator import memory
from carver.emulator.memory import Operation
from carver.emulator.places import Evaluator
from carver.emulator.ptx_barriers import find_mbarrier, in_block, multicast_ranks, per_thread
from carver.emulator.ptx_operands import Entry, Instruction
from carver.emulator.tensor_maps import CHUNK, TensorMap, swizzle
from carver.emulator.threads import Strand, Warp

# The alignment of a box in shared memory. The ISA does not give it; the CUDA Programming Guide does.
_BOX_ALIGNMENT = 128


class _Groups:
    """9.7.9.25.1.1: a warp's copies, as one event for each group or each part of one that an mbarrier tracks."""

    what = "a cp.async"

    def __init__(self) -> None:
        self.latest: int | None = None
        self.open: list[int] = []
        self.committed: list[list[int]] = []

    def event(self, warp: Warp) -> int:
        if self.latest is None:
            self.latest = warp.begin(self.what)
            self.open.append(self.latest)
        return self.latest

    def commit(self) -> None:
        self.committed.append(self.open)
        self.latest, self.open = None, []

    def so_far(self) -> list[int]:
        """Return the events that the warp has not waited for. Later copies belong to another."""
        self.latest = None
        return [event for group in (*self.committed, self.open) for event in group]

    def wait(self, warp: Warp, pending: int) -> None:
        while len(self.committed) > pending:
            for event in self.committed.pop(0):
                warp.known.learn(event)


class _BulkGroups(_Groups):
    what = "a bulk store"


def _commit(groups: type[_Groups]) -> Entry:
    return lambda instruction: lambda strand: strand.warp.state(groups).commit()


def _wait(groups: type[_Groups]) -> Entry:
    def entry(instruction: Instruction) -> Evaluator:
        pending, commits = instruction.immediate("group"), instruction.modifiers["action"] == "wait_all"

        def wait(strand: Strand) -> None:
            if commits:
                strand.warp.state(groups).commit()
            strand.warp.state(groups).wait(strand.warp, pending)

        return wait

    return entry


def _copy(instruction: Instruction) -> Evaluator:
    """9.7.9.25.3.1: the bytes after `src_size` are not read, and arrive as zeros."""
    destinations, sources = instruction.address("dst_mem", "shared"), instruction.address("src_mem", "global")
    size = instruction.immediate("cp_size")
    source_sizes = instruction.value("src_size", size)

    def copy(strand: Strand) -> None:
        pointers, lengths = sources(strand), strand.active(source_sizes(strand))
        if np.count_nonzero(lengths != size):
            rows = _read_prefixes(strand, pointers, lengths, size)
        else:
            rows = memory.read(strand, pointers, size)
        groups = strand.warp.state(_Groups)
        memory.write(strand, destinations(strand), rows, Operation(groups.event(strand.warp), groups, bypasses=False))

    return copy


def _arrive_after_copies(instruction: Instruction) -> Evaluator:
    """`cp.async.mbarrier.arrive`: the current phase also waits for the copies so far, and its count is unchanged."""
    instruction.allow(noinc=("",))
    pointers = instruction.address("addr", "shared")

    def arrive(strand: Strand) -> None:
        events = strand.warp.state(_Groups).so_far()
        for pointer in set(pointers(strand).tolist()):
            for event in events:
                find_mbarrier(strand, pointer).gathered.learn(event)

    return arrive


def _read_prefixes(strand: Strand, pointers: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    if (excessive := (lengths < 0) | (lengths > size)).any():
        raise strand.fault(f"a cp.async of {size} bytes cannot read {lengths[excessive][0]}", excessive)
    if (askew := (pointers % size != 0) & (lengths > 0)).any():
        buffer, offset = memory.resolve(strand, int(pointers[askew][0]))
        raise strand.fault(f"misaligned read of {size} bytes at byte {offset} of {buffer.name}", askew)
    rows, wanted = np.zeros((pointers.size, size), np.uint8), np.arange(size) < lengths[:, None]
    if wanted.any():
        rows[wanted] = memory.read(strand, (pointers[:, None] + np.arange(size))[wanted], 1)[:, 0]
    return rows


def _chunks(strand: Strand, pointer: int, size: int) -> np.ndarray:
    if size <= 0 or size % CHUNK:
        raise strand.fault(f"a bulk copy moves a positive multiple of {CHUNK} bytes, not {size}")
    return pointer + np.arange(0, size, CHUNK)


def _box_chunks(strand: Strand, pointer: int, tensor_map: TensorMap) -> np.ndarray:
    if pointer % _BOX_ALIGNMENT:
        buffer, offset = memory.resolve(strand, pointer)
        raise strand.fault(f"misaligned box at byte {offset} of {buffer.name}: a box needs {_BOX_ALIGNMENT} bytes")
    return swizzle(_chunks(strand, pointer, tensor_map.box_bytes), tensor_map.span)


def _tensor_map(strand: Strand, pointer: int) -> TensorMap:
    tensor_map = strand.warp.block.cluster.device.descriptors.get(pointer)
    if tensor_map is None:
        raise strand.fault("uses a tensor map that the host has not encoded")
    return tensor_map


def _box_operands(instruction: Instruction) -> Callable[[Strand], list[np.ndarray]]:
    instruction.allow(load_mode=("", "tile"))
    maps, corners = instruction.address("tmap", "global"), instruction.registers("coords")
    return lambda strand: [maps(strand), *strand.active(corners.load(strand).view(np.int32))]


def _linear_operands(instruction: Instruction, global_operand: str) -> Callable[[Strand], list[np.ndarray]]:
    instruction.allow(ignore_oob=("",), cp_mask=("",))
    pointers, sizes = instruction.address(global_operand, "global"), instruction.value("size")
    return lambda strand: [pointers(strand), strand.active(sizes(strand))]


class _Fetched(NamedTuple):
    chunks: np.ndarray
    rows: np.ndarray
    # What the mbarrier counts.
    size: int


def _fetch_linear(strand: Strand, destination: int, source: int, size: int) -> _Fetched:
    return _Fetched(_chunks(strand, destination, size), memory.read(strand, _chunks(strand, source, size), CHUNK), size)


def _fetch_box(strand: Strand, destination: int, pointer: int, *corner: int) -> _Fetched:
    """5.5.3.3: what lies outside the tensor arrives as zeros.

    The mbarrier counts those zeros, but not a sub-byte type's padding. The manual says neither; DeepGEMM's
    transaction sizes show both.
    """
    tensor_map = _tensor_map(strand, pointer)
    offsets, inside, size = tensor_map.pieces(strand, corner)
    rows = np.zeros((offsets.size, size), np.uint8)
    rows[inside] = tensor_map.buffer.read(strand, offsets[inside], size)
    return _Fetched(_box_chunks(strand, destination, tensor_map), tensor_map.pad(rows), rows.size)


def _bulk_load(instruction: Instruction) -> Evaluator:
    """9.7.9.25.4.1 and 9.7.9.27.1.2: `cp.async.bulk` and `cp.async.bulk.tensor`, from global to shared memory."""
    is_box, space = "tmap" in instruction.operands, instruction.modifiers["dst"]
    operands = _box_operands(instruction) if is_box else _linear_operands(instruction, "src_mem")
    fetch: Callable[..., _Fetched] = _fetch_box if is_box else _fetch_linear
    in_pairs = instruction.modifiers.get("cta_group") == "cta_group::2"
    destinations = instruction.address("dst_mem", space)
    barriers = instruction.address("mbar", "shared::cluster" if in_pairs else space)
    is_multicast, masks = "cta_mask" in instruction.operands, instruction.value("cta_mask", 0)

    def load(strand: Strand) -> None:
        columns = [barriers(strand), strand.active(masks(strand)), destinations(strand), *operands(strand)]
        for pointer, mask, destination, *source in per_thread(strand, *columns):
            if is_box and space == "shared::cluster":
                _require_cluster_form(strand, _tensor_map(strand, source[0]))
            chunks, rows, size = fetch(strand, destination, *source)
            receiver, _ = memory.resolve_shared(strand, destination)
            signalled = memory.resolve_shared(strand, pointer)[0].block.rank
            if signalled >> in_pairs != receiver.block.rank >> in_pairs:
                peer = " or in its peer" if in_pairs else ""
                raise strand.fault(f"a bulk copy's mbarrier must be in the block that receives the bytes{peer}")
            # A multicast goes to the same offsets in each block that the mask names.
            for rank in multicast_ranks(strand, mask) if is_multicast else [receiver.block.rank]:
                event = strand.warp.begin("a bulk copy")
                buffer, _ = memory.resolve_shared(strand, in_block(destination, rank))
                buffer.write(strand, chunks - receiver.address, rows, Operation(event, None, bypasses=True))
                # In each pair, the signal goes to the block that is odd or even as the named mbarrier's is.
                barrier = find_mbarrier(strand, in_block(pointer, rank & ~1 | signalled & 1 if in_pairs else rank))
                if barrier.buffer.block is not buffer.block:
                    barrier.buffer.visit(strand, event)
                barrier.complete_copy(strand, event, size)

    return load


def _require_cluster_form(strand: Strand, tensor_map: TensorMap) -> None:
    """9.7.9.27.1.1. ptxas cannot check this, since the type is in the map."""
    if tensor_map.element_bits < 8 and strand.warp.block.cluster.device.architecture.startswith("sm_120"):
        raise strand.fault("sm_120a copies sub-byte types to .shared::cta only, not to .shared::cluster")


def _bulk_store(instruction: Instruction) -> Evaluator:
    """The same two instructions, from shared to global memory. What lies outside a tensor is dropped."""
    is_box, sources = "tmap" in instruction.operands, instruction.address("src_mem", "shared")
    operands = _box_operands(instruction) if is_box else _linear_operands(instruction, "dst_mem")

    def store(strand: Strand) -> None:
        groups = strand.warp.state(_BulkGroups)
        operation = Operation(groups.event(strand.warp), groups, bypasses=True)
        for source, pointer, *rest in per_thread(strand, sources(strand), *operands(strand)):
            if is_box:
                tensor_map = _tensor_map(strand, pointer)
                if tensor_map.is_padded:
                    raise strand.fault("the emulator has no semantics for a store through a padded tensor map")
                offsets, inside, size = tensor_map.pieces(strand, rest)
                rows = memory.read(strand, _box_chunks(strand, source, tensor_map), CHUNK, operation)
                tensor_map.buffer.write(strand, offsets[inside], rows.reshape(-1, size)[inside])
            else:
                rows = memory.read(strand, _chunks(strand, source, *rest), CHUNK, operation)
                memory.write(strand, _chunks(strand, pointer, *rest), rows)

    return store


def _prefetch(instruction: Instruction) -> Evaluator:
    """A hint to the cache changes no value, so it may name any address at any time."""
    return lambda strand: None


ENTRIES: dict[str, Entry] = {
    "cp_async_bulk_commit_group": _commit(_BulkGroups),
    "cp_async_bulk_g2s_cluster": _bulk_load,
    "cp_async_bulk_g2s_cta": _bulk_load,
    "cp_async_bulk_prefetch": _prefetch,
    "cp_async_bulk_s2g": _bulk_store,
    "cp_async_bulk_tensor_g2s_cluster": _bulk_load,
    "cp_async_bulk_tensor_g2s_cta": _bulk_load,
    "cp_async_bulk_tensor_prefetch": _prefetch,
    "cp_async_bulk_tensor_s2g": _bulk_store,
    "cp_async_bulk_wait_group": _wait(_BulkGroups),
    "cp_async_ca": _copy,
    "cp_async_ca_src_size": _copy,
    "cp_async_cg": _copy,
    "cp_async_cg_src_size": _copy,
    "cp_async_commit_group": _commit(_Groups),
    "cp_async_mbarrier_arrive": _arrive_after_copies,
    "cp_async_wait_all": _wait(_Groups),
    "cp_async_wait_group": _wait(_Groups),
}
