"""PTX ISA 9.7.13, "Parallel Synchronization and Communication Instructions"."""

from collections import Counter

import numpy as np
from tvm import ir

from carver.emulator import memory
from carver.emulator.barriers import Phase, block_barrier, cluster_barrier, warp_barrier
from carver.emulator.expressions import Blocking, Compiler
from carver.emulator.memory import RANK_SHIFT, SHARED_WINDOW, Operation, SharedBuffer
from carver.emulator.ordering import ORDERED, PUBLISHED, Knowledge
from carver.emulator.places import Evaluator
from carver.emulator.ptx_operands import WARP_SIZE, Entry, Instruction, address
from carver.emulator.threads import Strand, Wait

# 9.7.13.15.2: the range of an mbarrier's counts.
_MOST_COUNTED = 2**20 - 1
_MBARRIER_BYTES = 8
_NAMED_BARRIERS = 16


class MBarrier:
    """9.7.13.15.6: a phase completes when no arrivals and no bytes are pending."""

    def __init__(self, buffer: SharedBuffer, offset: int, count: int, initialisation: int) -> None:
        self.buffer, self.offset, self.count, self.initialisation = buffer, offset, count, initialisation
        self.phase, self.pending, self.pending_bytes = 0, count, 0
        # What the current phase has been told so far, and what all complete phases were told.
        self.gathered, self.released = Knowledge(), Knowledge()

    def __str__(self) -> str:
        return f"the mbarrier at byte {self.offset} of {self.buffer.name}"

    def arrive(self, strand: Strand, count: int, expected_bytes: int = 0) -> None:
        if not 1 <= count <= self.pending:
            raise strand.fault(f"{count} arrivals at {self}, whose phase {self.phase} has room for {self.pending}")
        self.pending -= count
        self.expect(strand, expected_bytes)

    def expect(self, strand: Strand, size: int) -> None:
        self.pending_bytes += size
        if abs(self.pending_bytes) > _MOST_COUNTED:
            raise strand.fault(f"{self} has {self.pending_bytes} bytes pending, and can count {_MOST_COUNTED}")
        if self.pending == 0 and self.pending_bytes == 0:
            self.released.merge(self.gathered)
            self.phase, self.pending = self.phase + 1, self.count

    def complete_copy(self, strand: Strand, event: int, size: int) -> None:
        strand.warp.release(self.gathered)
        self.gathered.learn(event, PUBLISHED)
        self.expect(strand, -size)


class _MBarriers(dict[int, MBarrier]):
    """A cluster's, by address."""


def find_mbarrier(strand: Strand, pointer: int) -> MBarrier:
    cluster = strand.warp.block.cluster
    barrier = cluster.state(_MBarriers).get(pointer)
    if barrier is None:
        buffer, offset = memory.resolve(strand, pointer)
        raise strand.fault(f"byte {offset} of {buffer.name} is used as an mbarrier, but nothing has initialised it")
    for event in barrier.buffer.writers(barrier.offset, _MBARRIER_BYTES):
        if event != barrier.initialisation:
            raise strand.fault(f"{barrier} was overwritten in {cluster.timeline.describe(event)}")
    if not strand.warp.known.knows(barrier.initialisation):
        writer = cluster.timeline.describe(barrier.initialisation)
        raise strand.fault(f"race: use of {barrier}, written in {writer} with no barrier since")
    return barrier


def per_thread(strand: Strand, *columns: np.ndarray) -> list[tuple[int, ...]]:
    """Return the operands of each active thread, for an instruction that threads execute one by one."""
    return list(zip(*[column.tolist() for column in columns], strict=True))


def multicast_ranks(strand: Strand, mask: int) -> list[int]:
    blocks = len(strand.warp.block.cluster.blocks)
    if not 0 < mask < 1 << blocks:
        raise strand.fault(f"multicast mask {mask:#b} does not name blocks of a cluster of {blocks}")
    return [rank for rank in range(blocks) if mask >> rank & 1]


def in_block(pointer: int, rank: int) -> int:
    """Return the pointer to the same offset in another block's shared memory."""
    return SHARED_WINDOW + (rank << RANK_SHIFT) + pointer % (1 << RANK_SHIFT)


def _mbarrier_init(instruction: Instruction) -> Evaluator:
    instruction.allow(layout=("",))
    pointers, counts = instruction.address("addr", "shared"), instruction.value("count")
    blank = np.zeros((1, _MBARRIER_BYTES), np.uint8)

    def initialise(strand: Strand) -> None:
        for pointer, count in per_thread(strand, pointers(strand), strand.active(counts(strand))):
            if not 1 <= count <= _MOST_COUNTED:
                raise strand.fault(f"an mbarrier expects 1 to {_MOST_COUNTED} arrivals, not {count}")
            buffer, offset = memory.resolve_shared(strand, pointer)
            # An event of its own, so that any later write to these bytes shows.
            event = strand.warp.begin("an mbarrier.init")
            buffer.write(strand, np.array([offset]), blank, Operation(event, None, bypasses=False))
            strand.warp.known.learn(event)
            strand.warp.block.cluster.state(_MBarriers)[pointer] = MBarrier(buffer, offset, count, event)

    return initialise


def _mbarrier_invalidate(instruction: Instruction) -> Evaluator:
    """9.7.13.15.10: the bytes are plain memory again."""
    pointers = instruction.address("addr", "shared")

    def invalidate(strand: Strand) -> None:
        for (pointer,) in per_thread(strand, pointers(strand)):
            find_mbarrier(strand, pointer)
            del strand.warp.block.cluster.state(_MBarriers)[pointer]

    return invalidate


def _mbarrier_arrive(instruction: Instruction) -> Evaluator:
    """9.7.13.15.13 and 11: `mbarrier.arrive`, with or without `.expect_tx`, and `mbarrier.expect_tx` alone."""
    pointers = instruction.address("addr", instruction.modifiers["space"] or "shared::cluster")
    counts, sizes = instruction.value("count", 1), instruction.value("tx_count", 0)
    arrives = instruction.modifiers["action"] == "arrive"

    def arrive(strand: Strand) -> None:
        warp = strand.warp
        operands = per_thread(strand, pointers(strand), strand.active(counts(strand)), strand.active(sizes(strand)))
        for (pointer, count, size), threads in Counter(operands).items():
            barrier = find_mbarrier(strand, pointer)
            if barrier.buffer.block is not warp.block:  # Nothing comes back, so a relaxed barrier may overtake it.
                barrier.buffer.visit(strand, warp.now(), ORDERED)
            if not arrives:
                barrier.expect(strand, size * threads)
                continue
            warp.release(barrier.gathered)
            for _ in range(threads):
                barrier.arrive(strand, count, size)

    return arrive


def _wait_for_parity(pointers: Evaluator, parities: Evaluator) -> Evaluator:
    """9.7.13.15.16: a wait passes once the current phase has the other parity."""

    def wait(strand: Strand) -> None:
        operands = dict.fromkeys(per_thread(strand, pointers(strand), strand.active(parities(strand))))
        awaited = [(find_mbarrier(strand, pointer), parity) for pointer, parity in operands]
        for barrier, parity in awaited:
            if parity not in (0, 1):
                raise strand.fault(f"waits for parity {parity} of {barrier}; a parity is 0 or 1")

        def passes() -> bool:
            while awaited and awaited[-1][0].phase % 2 != awaited[-1][1]:
                strand.warp.known.merge(awaited.pop()[0].released)
            return not awaited

        def describe() -> str:
            barrier = awaited[-1][0]
            return (
                f"phase {barrier.phase} of {barrier}, which lacks {barrier.pending} of {barrier.count} arrivals "
                f"and {barrier.pending_bytes} bytes"
            )

        strand.wait = Wait(passes, describe)

    return wait


def mbarrier_wait(compiler: Compiler, call: ir.Call) -> Blocking:
    """TVM's loop around `mbarrier.try_wait.parity`."""
    return Blocking([_wait_for_parity(address(compiler, call.args[0], "shared"), compiler.expression(call.args[1]))])


def _mbarrier_try_wait(instruction: Instruction) -> Blocking:
    """A thread may be suspended for as long as the system likes, so here the wait never times out."""
    instruction.allow(phase_type=("",))
    result = instruction.registers("wait_complete")
    wait = _wait_for_parity(instruction.address("addr", "shared"), instruction.value("phase"))
    return Blocking([wait, lambda strand: result.store(strand, np.ones((1, 1), np.uint32))])


def _named_barrier(instruction: Instruction) -> Blocking:
    """9.7.13.1."""
    numbers, counts = instruction.value("a"), instruction.value("b") if "b" in instruction.operands else None
    waits = instruction.modifiers["action"] == "sync"

    def arrive(strand: Strand) -> None:
        number, quorum = strand.uniform(numbers(strand), "a barrier's number"), None
        if not 0 <= number < _NAMED_BARRIERS:
            raise strand.fault(f"a block has barriers 0 to {_NAMED_BARRIERS - 1}, not {number}")
        if counts is not None:
            quorum, rest = divmod(strand.uniform(counts(strand), "a barrier's thread count"), WARP_SIZE)
            if rest or not quorum:
                raise strand.fault(f"a barrier counts whole warps, not {quorum * WARP_SIZE + rest} threads")
        phase = block_barrier(strand.warp, number).arrive(strand, quorum)
        if waits:
            strand.wait = phase.wait(strand.warp)

    return Blocking([arrive])


def _warp_sync(instruction: Instruction) -> Blocking:
    """9.7.13.2."""
    members = instruction.value("membermask")

    def sync(strand: Strand) -> None:
        named = strand.uniform(members(strand), "a member mask") & strand.warp.live
        if named == strand.active_bits():
            return
        if named != strand.warp.live:
            raise instruction.unknown("a mask that names neither the active threads nor the whole warp")
        strand.wait = warp_barrier(strand.warp).arrive(strand).wait(strand.warp)

    return Blocking([sync])


class _Fenced(Knowledge):
    """What a warp knew at its latest releasing fence."""


def _release(strand: Strand) -> None:
    strand.warp.release(strand.warp.state(_Fenced))


def _fence(instruction: Instruction) -> Evaluator:
    """9.7.13.4. Only a relaxed arrival at the cluster's barrier needs one here, so `.cta` is too narrow."""
    if instruction.modifiers["sem"] == "acquire" or instruction.modifiers["scope"] == "cta":
        return _no_effect(instruction)
    return _release


class _ClusterArrival:
    """A warp's lanes that have arrived at the cluster's barrier and not yet waited."""

    lanes = 0
    phase: Phase


def _cluster_arrive(instruction: Instruction) -> Evaluator:
    """9.7.13.3: a relaxed arrival orders only what a fence before it has released."""
    is_relaxed = instruction.modifiers["sem"] == "relaxed"

    def arrive(strand: Strand) -> None:
        arrival = strand.warp.state(_ClusterArrival)
        if arrival.lanes & strand.active_bits():
            raise strand.fault("arrives at the cluster's barrier again without having waited there")
        arrival.lanes |= strand.active_bits()
        only = strand.warp.state(_Fenced) if is_relaxed else None
        arrival.phase = cluster_barrier(strand.warp).arrive(strand, only=only)

    return arrive


def _cluster_wait(instruction: Instruction) -> Blocking:
    def wait(strand: Strand) -> None:
        arrival = strand.warp.state(_ClusterArrival)
        if strand.active_bits() & ~arrival.lanes:
            raise strand.fault("waits at the cluster's barrier without having arrived there")
        arrival.lanes &= ~strand.active_bits()
        strand.wait = arrival.phase.wait(strand.warp)

    return Blocking([wait])


def _proxy_fence(instruction: Instruction) -> Evaluator:
    """9.7.13.4 and 9.7.9.25.2."""
    instruction.allow(proxykind=("async",))
    if instruction.modifiers["space"] == "global":
        return _no_effect(instruction)
    return lambda strand: strand.warp.publish()


def _grid_dependency(instruction: Instruction) -> Evaluator:
    """9.7.13.13. Launches run one after the other, so a wait only has to be remembered."""
    if instruction.modifiers["action"] != "wait":
        return _no_effect(instruction)
    return lambda strand: strand.warp.known.learn(strand.warp.block.cluster.predecessor)


def _elect(instruction: Instruction) -> Evaluator:
    """9.7.13.14."""
    leader, elected = instruction.registers("d"), instruction.registers("p")

    def elect(strand: Strand) -> None:
        lanes = strand.warp.lanes[None]
        first = strand.active(lanes)[:, :1]
        leader.store(strand, first.astype(np.uint32))
        elected.store(strand, (lanes == first).astype(np.uint32))

    return elect


def _set_max_registers(instruction: Instruction) -> Evaluator:
    return lambda strand: strand.require_whole_warp(instruction.text, WARP_SIZE)


def _no_effect(instruction: Instruction) -> Evaluator:
    return lambda strand: None


ENTRIES: dict[str, Entry] = {
    "bar_arrive": _named_barrier,
    "bar_sync": _named_barrier,
    "bar_sync_count": _named_barrier,
    "bar_warp_sync": _warp_sync,
    "barrier_arrive": _named_barrier,
    "barrier_cluster_arrive": _cluster_arrive,
    "barrier_cluster_wait": _cluster_wait,
    "barrier_sync": _named_barrier,
    "barrier_sync_count": _named_barrier,
    "elect_sync": _elect,
    "fence": _fence,
    "fence_mbarrier_init": _fence,
    "fence_proxy": _proxy_fence,
    "griddepcontrol": _grid_dependency,
    "mbarrier_arrive": _mbarrier_arrive,
    "mbarrier_arrive_expect_tx": _mbarrier_arrive,
    "mbarrier_arrive_nocount": _mbarrier_arrive,
    "mbarrier_expect_tx": _mbarrier_arrive,
    "mbarrier_init": _mbarrier_init,
    "mbarrier_inval": _mbarrier_invalidate,
    "mbarrier_try_wait_parity": _mbarrier_try_wait,
    "mbarrier_try_wait_parity_no_hint": _mbarrier_try_wait,
    "prefetch": _no_effect,
    "setmaxnreg": _set_max_registers,
}

# Instructions with no operands that TVM's table lacks, by their text.
UNLISTED: dict[str, Evaluator] = {"fence.release.sync_restrict::shared::cta.cluster": _release}
