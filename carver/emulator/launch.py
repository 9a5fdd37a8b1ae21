"""Run one kernel over its grid, a cluster at a time, with the cluster's warps in a seeded order."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from carver._rounding import ceil_div, round_up
from carver.emulator import divergence, threads
from carver.emulator.expressions import Semantics
from carver.emulator.faults import Diverged, EmulationError
from carver.emulator.memory import SHARED_START, WIDEST_ACCESS, Device, SharedBuffer
from carver.emulator.statements import Program
from carver.emulator.threads import Block, Cluster, Strand, Warp

# What setting up a warp costs, in the units of `threads.WORK_LIMIT`.
_WARP_WORK = 200
_DEADLOCK_LINES = 12


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """All that the core knows of one family of GPUs."""

    device: Mapping[str, Semantics]
    host: Mapping[str, Semantics]
    max_threads: int
    max_grid: tuple[int, int, int]
    max_cluster: int
    # The shared address of a block's first buffer.
    shared_start: int = SHARED_START
    shared_buffer: type[SharedBuffer] = SharedBuffer
    # Raises if a launch passes limits that differ between the family's GPUs.
    check: Callable[["Launch"], None] = lambda launch: None


@dataclass(frozen=True, kw_only=True)
class Launch:
    name: str
    program: Program
    arguments: Sequence[Any]
    extents: Mapping[str, int]  # by thread tag
    dynamic_shared_bytes: int
    # Whether it may start before the previous launch has ended.
    overlaps: bool
    warp_size: int
    vendor: Vendor

    def shape(self, tag: str) -> tuple[int, ...]:
        return tuple(self.extents.get(f"{tag}.{axis}", 1) for axis in "xyz")

    def check(self) -> None:
        vendor = self.vendor
        grid, cluster, block = self.shape("blockIdx"), self.shape("clusterCtaIdx"), self.shape("threadIdx")
        if not all(0 < extent <= most for extent, most in zip(grid, vendor.max_grid, strict=True)):
            raise EmulationError(f"{self.name}: a grid of {grid} is empty or larger than {vendor.max_grid}")
        if not 0 < math.prod(block) <= vendor.max_threads:
            raise EmulationError(f"{self.name}: a block has 1 to {vendor.max_threads} threads, not {block}")
        if not 0 < math.prod(cluster) <= vendor.max_cluster:
            raise EmulationError(f"{self.name}: a cluster has 1 to {vendor.max_cluster} blocks, not {cluster}")
        if any(whole % part for whole, part in zip(grid, cluster, strict=True)):
            raise EmulationError(f"{self.name}: clusters of {cluster} do not divide the grid of {grid}")
        vendor.check(self)

    def run(self, device: Device, random: Random) -> None:
        device.launches += 1
        grid, shape = self.shape("blockIdx"), self.shape("clusterCtaIdx")
        counts = [whole // part for whole, part in zip(grid, shape, strict=True)]
        warps = math.prod(shape) * ceil_div(math.prod(self.shape("threadIdx")), self.warp_size)
        allowance = 0.0
        for number in range(math.prod(counts)):
            # Each cluster brings an equal share of the limit, so that the first one already shows a launch too large.
            cluster = Cluster(self.name, device, allowance + threads.WORK_LIMIT / math.prod(counts))
            cluster.spend(warps * (_WARP_WORK + self.program.work))
            if self.overlaps:
                cluster.predecessor = cluster.timeline.add("the previous launch", "the host")
            corner = np.multiply(np.unravel_index(number, counts, order="F"), shape)
            for z, y, x in itertools.product(*map(range, reversed(shape))):
                self._start_block(Block(cluster, tuple((corner + np.array([x, y, z])).tolist())), (x, y, z))
            schedule(cluster, self.program, random)
            allowance = cluster.allowance
            # Blocks and clusters refer to each other, so their arrays would otherwise outlive them by a long way.
            cluster.forget()
            for block in cluster.blocks:
                block.shared.clear()
                block.at_exit.clear()
                for warp in block.warps:
                    warp.registers.clear()

    def _start_block(self, block: Block, within_cluster: tuple[int, ...]) -> None:
        values: list[Any] = [None] * self.program.slots
        for slot, argument in zip(self.program.parameters, self.arguments, strict=True):
            values[slot] = argument
        start = self.vendor.shared_start
        # The dynamic allocation follows the static ones.
        for allocation in sorted(self.program.shared, key=lambda allocation: allocation.size is None):
            size = self.dynamic_shared_bytes if allocation.size is None else allocation.size
            start = round_up(start, max(allocation.alignment, WIDEST_ACCESS))
            values[allocation.slot] = self.vendor.shared_buffer(allocation.name, block, start, size)
            block.shared.append(values[allocation.slot])
            start += size
        shape = self.shape("threadIdx")
        for first in range(0, math.prod(shape), self.warp_size):
            warp = Warp(block, first, min(self.warp_size, math.prod(shape) - first))
            thread = np.unravel_index(first + warp.lanes, shape, order="F")
            indices: dict[str, Any] = {
                "blockIdx": block.index,
                "clusterCtaIdx": within_cluster,
                "threadIdx": [lanes[0] if (lanes == lanes[0]).all() else lanes for lanes in thread],
            }
            strand = Strand(warp, list(values))
            for tag, slot, dtype in self.program.axes:
                family, _, axis = tag.partition(".")
                if family not in indices:
                    raise EmulationError(f"{self.name}: unknown launch variable {tag}")
                strand.values[slot] = dtype.type(indices[family]["xyz".index(axis)])
            block.cluster.strands.append(strand)


def schedule(cluster: Cluster, program: Program, random: Random) -> None:
    """Run the cluster's strands to their end, each for as long as it can, in an order drawn anew for every round."""
    deadlock: EmulationError | None = None
    while cluster.strands:
        random.shuffle(cluster.strands)
        try:
            progress = [_advance(strand, program) for strand in list(cluster.strands)]
        except Diverged as consequence:
            # The lanes are apart only because some were stuck, and that is the fault to report.
            if deadlock is None:
                raise
            raise EmulationError(f"{deadlock}\nLanes that went on alone then failed: {consequence}") from None
        cluster.strands = [strand for strand in cluster.strands if strand.wait is not divergence.FINISHED]
        if not any(progress):
            deadlock = _deadlock(cluster)
            parked = [strand for strand in cluster.strands if strand.wait is divergence.PARKED]
            if not parked:
                raise deadlock
            # The innermost first, which keeps the most lanes together.
            divergence.unpark(max(parked, key=lambda strand: len(strand.joins)))


def _advance(strand: Strand, program: Program) -> bool:
    steps, moved = program.steps, False
    while strand.wait is None or strand.wait.passes():
        strand.wait, moved = None, True
        while strand.wait is None:
            strand.position += 1
            steps[strand.position - 1](strand)
    return moved


def _deadlock(cluster: Cluster) -> EmulationError:
    waiting = sorted(cluster.strands, key=lambda strand: (strand.warp.block.rank, strand.warp.index))
    # One line for each thing that a block waits for, under the name of its first thread that does.
    lines: dict[tuple[int, str], str] = {}
    for strand in waiting:
        if strand.wait is not None and strand.wait is not divergence.PARKED:
            reason = strand.wait.describe()
            lines.setdefault((strand.warp.block.rank, reason), f"{strand.locate()} waits for {reason}")
    return EmulationError("\n  ".join(["deadlock:", *list(lines.values())[:_DEADLOCK_LINES]]))
