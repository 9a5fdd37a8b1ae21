"""Arrays of mbarriers in shared memory."""

from tvm.tirx.script import builder as T

from carver._tir import Expr
from carver.intrinsics import emit
from carver.intrinsics.emit import Index, ptx, u32
from carver.schedules.streams import SharedMemory


class Barriers:
    """One barrier for each slot of a ring. A phase completes after `arrivals` arrivals and all the expected bytes."""

    def __init__(self, shared: SharedMemory, offset: int, slots: int, arrivals: int) -> None:
        self.shared, self.offset, self.slots, self.arrivals = shared, offset, slots, arrivals
        self.end = offset + 8 * slots

    def initialise(self) -> None:
        with T.unroll(self.slots) as slot:
            ptx("mbarrier.init.shared.b64", self.at(slot), u32(self.arrivals))

    def at(self, slot: Index) -> Expr:
        return self.shared.at(self.offset + 8 * slot)

    def wait(self, slot: Index, parity: Index) -> None:
        """Wait for the phase of this parity to complete. On a new barrier, parity 1 passes at once."""
        T.evaluate(T.cuda.mbarrier_wait(T.address_of(self.shared.buffer[self.offset + 8 * slot]), parity))

    def expect(self, slot: Index, size: Index) -> None:
        ptx("mbarrier.arrive.expect_tx.shared.b64", self.at(slot), u32(size))

    def arrive(self, slot: Index, lane: Expr, *, first_blocks: int = 0) -> None:
        """Arrive once for the whole warp, on this block's barrier or on those of its cluster's first blocks."""
        ptx("bar.warp.sync", u32(0xFFFFFFFF))
        with emit.when(lane < max(1, first_blocks)):
            if first_blocks:
                remote = emit.allocate("remote_barrier", 1)
                ptx("mapa.shared::cluster.u32", remote[0], self.at(slot), u32(lane))
                ptx("mbarrier.arrive.shared::cluster.b64", remote[0])
            else:
                ptx("mbarrier.arrive.shared.b64", self.at(slot), u32(1))
