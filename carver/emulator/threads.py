"""The state of running code: clusters, blocks, warps, and the strands into which a warp diverges."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from carver.emulator.faults import Diverged, EmulationError
from carver.emulator.ordering import ALWAYS, PUBLISHED, Knowledge, Timeline
from carver.errors import Unsupported

if TYPE_CHECKING:
    from carver.emulator.barriers import Barrier
    from carver.emulator.memory import Device, SharedBuffer
    from carver.emulator.registers import Registers

# Expression nodes that the warps of one launch may evaluate. A node takes about a microsecond.
WORK_LIMIT = 100_000_000

State = TypeVar("State")


class Scope:
    """Something that instruction tables can keep state in, such as a warp's copies in flight."""

    def __init__(self) -> None:
        self.barriers: dict[object, Barrier] = {}
        self._states: dict[type, Any] = {}

    def state(self, kind: type[State]) -> State:
        """Return this scope's one instance of `kind`."""
        if kind not in self._states:
            self._states[kind] = kind()
        return self._states[kind]

    def forget(self) -> None:
        self._states.clear()


class Cluster(Scope):
    """Blocks that run together. A launch without clusters has one for each block."""

    def __init__(self, kernel: str, device: Device, allowance: float) -> None:
        super().__init__()
        self.kernel, self.device, self.allowance = kernel, device, allowance
        self.timeline = Timeline()
        self.blocks: list[Block] = []
        self.strands: list[Strand] = []
        # The end of the launch before this one, which only an overlapping launch has to wait for.
        self.predecessor = ALWAYS

    def spend(self, work: int) -> None:
        self.allowance -= work
        if self.allowance < 0:
            raise Unsupported(
                f"{self.kernel} is too large to emulate: it would pass the limit of {WORK_LIMIT:,} warp-wide "
                "operations for one launch. Emulate a smaller problem, or look for a loop that never ends"
            )


class Block(Scope):
    def __init__(self, cluster: Cluster, index: tuple[int, ...]) -> None:
        super().__init__()
        self.cluster, self.index, self.rank = cluster, index, len(cluster.blocks)
        self.warps: list[Warp] = []
        self.shared: list[SharedBuffer] = []
        self.start = cluster.timeline.add("the start", self)
        # Events that touch this block's shared memory and that its own threads' exit does not end.
        self.visits: dict[int, int] = {}
        # What instruction tables require of the block when its last thread exits.
        self.at_exit: list[Callable[[Strand], None]] = []
        self.exited = False
        cluster.blocks.append(self)

    def __str__(self) -> str:
        return f"block {self.index}"


class Warp(Scope):
    """Threads that share one view of happens-before."""

    def __init__(self, block: Block, first_thread: int, width: int) -> None:
        super().__init__()
        self.block, self.first_thread, self.width, self.index = block, first_thread, width, len(block.warps)
        self.lanes = np.arange(width)
        self.live = (1 << width) - 1  # a bit for each lane that has not exited
        self.registers: dict[int, Registers] = {}
        self.known = Knowledge()
        self.known.learn(block.start)
        self._event: int | None = None
        block.warps.append(self)

    def __str__(self) -> str:
        return f"warp {self.index} of {self.block}"

    def begin(self, what: str) -> int:
        """Return a new event, which nobody knows yet."""
        return self.block.cluster.timeline.add(what, self)

    def now(self) -> int:
        """Return the event that this warp's ordinary accesses belong to."""
        if self._event is None:
            self._event = self.begin("an access")
            self.known.learn(self._event)
        return self._event

    def release(self, into: Knowledge, at_most: int = PUBLISHED) -> None:
        into.merge(self.known, at_most)
        self._event = None

    def publish(self) -> None:
        """Let asynchronous units see the stores that this warp knows of."""
        self.known.publish()
        self._event = None


class Wait(NamedTuple):
    """Why a strand has stopped. `passes` is polled, and does the acquiring when it returns True."""

    passes: Callable[[], bool]
    describe: Callable[[], str]


@dataclass(eq=False)
class Join:
    """The end of a branch that split a warp, where its lanes meet again."""

    position: int
    expected: np.ndarray
    parked: Strand | None = None


@dataclass(eq=False, slots=True)
class Strand:
    """Lanes of one warp that are at the same place in the program.

    A scalar value is a NumPy scalar if all lanes share it, or else has shape (width,). A vector value has shape
    (elements, width) or (elements, 1). Inactive lanes hold garbage.
    """

    warp: Warp
    values: list[Any]
    mask: np.ndarray | None = None  # None while every lane is active
    position: int = 0
    joins: list[Join] = field(default_factory=list)
    wait: Wait | None = None

    def active_mask(self) -> np.ndarray:
        return np.ones(self.warp.width, bool) if self.mask is None else self.mask

    def active_bits(self) -> int:
        if self.mask is None:
            return (1 << self.warp.width) - 1
        return int.from_bytes(np.packbits(self.mask, bitorder="little").tobytes(), "little")

    def active(self, value: Any) -> np.ndarray:
        """Return `value` with its last axis cut down to the active lanes."""
        if value.ndim == 0:
            value = np.full(self.warp.width, value)
        elif value.shape[-1] != self.warp.width:
            value = value.repeat(self.warp.width, axis=-1)
        return value if self.mask is None else value[..., self.mask]

    def spread(self, value: np.ndarray) -> np.ndarray:
        """Undo `active`."""
        if self.mask is None:
            return value
        whole = np.zeros((*value.shape[:-1], self.warp.width), value.dtype)
        whole[..., self.mask] = value
        return whole

    def uniform(self, value: Any, what: str) -> int:
        """Return an integer on which the active lanes have to agree."""
        if value.ndim == 0:
            return int(value)
        values = self.active(value)
        if np.count_nonzero(differs := values != values[0]):
            raise self.fault(f"{what} must be the same in every thread of the warp", differs)
        return int(values[0])

    def split(self, condition: Any) -> tuple[np.ndarray, np.ndarray] | bool:
        """Return the active lanes' common verdict, or else the masks of those for and those against."""
        if condition.ndim == 0:
            return bool(condition)
        if condition.dtype != bool:
            condition = condition != 0
        mask = self.mask
        taken = condition if mask is None else condition & mask
        count = np.count_nonzero(taken)
        if count == 0:
            return False
        if count == (taken.size if mask is None else np.count_nonzero(mask)):
            return True
        return taken, ~taken if mask is None else mask ^ taken

    def under(self, mask: np.ndarray, action: Callable[[Strand], Any]) -> Any:
        outer, self.mask = self.mask, mask
        result = action(self)
        self.mask = outer
        return result

    def require_whole_warp(self, instruction: str, width: int) -> None:
        if self.mask is not None or self.warp.width != width:
            count = self.active_bits().bit_count()
            raise Diverged(f"{self.locate()}: {instruction} needs all {width} threads of the warp, and has {count}")

    def locate(self, culprits: np.ndarray | None = None) -> str:
        block = self.warp.block
        if not block.index:
            return block.cluster.kernel
        lanes = self.active(self.warp.lanes)
        if culprits is not None and culprits.shape == lanes.shape:
            lanes = lanes[culprits]
        return f"{block.cluster.kernel}, {block}, thread {self.warp.first_thread + lanes[0]}"

    def fault(self, message: str, culprits: np.ndarray | None = None) -> EmulationError:
        """Return an error that blames the first active thread, or the first of `culprits` among them."""
        return EmulationError(f"{self.locate(culprits)}: {message}")
