"""What follows from a hint for a chain: its phases, where each array lies in shared memory, and whether it can run."""

from collections.abc import Iterator
from dataclasses import fields
from enum import IntEnum
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from carver._chain import DOUBLE, Array, Chain, Step
from carver._chain_banks import LINE, Arrangement, Layout, arrange, reordered
from carver._rounding import ceil_div, round_up
from carver.hint import Hint
from carver.intrinsics.catalogue import CATALOGUE, WARP, Instruction
from carver.targets import Target

BULK, PLAIN = "tma", "cp.async"
BULK_ALIGNMENT = 16  # of a bulk copy's addresses and size
ROWS = {row.name: row for row in CATALOGUE.values() if (row.family, row.bits) == ("mma", 64)}

_LEAST_COPY = 64  # values of a plane that a bulk copy of its own is worth
_MOST_TOGETHER = 3  # contractions that share a warp's matrix and indices
_LOADS_IN_FLIGHT = 16  # from global memory, of a thread
_MOST_BLOCKS_PER_SM = 16  # Every architecture holds this many.
_ENOUGH_BLOCKS = 4  # of an SM, for some to load while others multiply
_CHOICES = ("instruction", "block_m", "stages", "threads", "pipeline", "predicted_us")

# Steps that one loop runs.
Group = tuple[Step, ...]


class Thrift(IntEnum):
    """Ways to need less shared memory, at the price of more phases. Each includes the one before."""

    NONE = 0
    IN_PLACE = 1  # an operand's last contraction waits for its other readers, and then overwrites it
    BY_OUTPUT = 2  # an output is finished before the next is begun


class Tiling(NamedTuple):
    """How instructions cover a contraction. A column is the operand's values along the contracted axis."""

    lanes: Arrangement
    columns: int  # of all the block's elements
    tile_columns: int
    tiles: int
    outputs: int  # the matrix's rows, in whole instructions
    depth: int  # its columns, likewise


def hint_of(row: Instruction, elements: int, threads: int, pipeline: str, stages: int = 1) -> Hint:
    sizes = {"block_m": elements, "block_n": row.n, "block_k": row.k, "split_k": 1, "threads": threads}
    return Hint.from_dict({"instruction": row.name, "pipeline": pipeline, "stages": stages, **sizes})


def is_for_a_chain(hint: Hint) -> bool:
    """Whether its tile is one instruction, which no matmul's is."""
    return (row := ROWS.get(hint.instruction)) is not None and (hint.block_n, hint.block_k) == (row.n, row.k)


def _is_bulk_sized(array: Array) -> bool:
    return array.contiguous and array.size * DOUBLE % BULK_ALIGNMENT == 0


class Plan:
    """A block takes `block_m` elements through the phases, with a barrier between one and the next."""

    def __init__(self, chain: Chain, hint: Hint, target: Target, thrift: Thrift) -> None:
        self.chain, self.hint, self.target, self.thrift = chain, hint, target, thrift
        self.row, self.elements, self.warps = ROWS[hint.instruction], hint.block_m, hint.threads // WARP
        arrays, operands = dict(enumerate(chain.arrays)), {step.operand for step in chain.steps}
        self.bulk = {i for i, array in arrays.items() if hint.pipeline == BULK and _is_bulk_sized(array)}
        # The rest are read and written where they lie in global memory.
        held = [i for i, array in arrays.items() if array.kind == "temporary" or i in self.bulk or i in operands]
        self.staged = [i for i in held if arrays[i].kind == "input"]
        # With a second stage, a block first asks the L2 for the inputs that it will read where they lie.
        unstaged = [i for i, array in arrays.items() if array.kind == "input" and i not in held]
        self.prefetched = [i for i in unstaged if hint.stages > 1 and arrays[i].size >= LINE]
        self.layouts = {i: self._layout(i) for i in held}

    def _layout(self, array: int) -> Layout:
        # A quad of lanes reads four planes at once, which must not all start in the same banks.
        shape = self.chain.arrays[array].shape
        collides = len(shape) > 2 and prod(shape[-2:]) % 8 == 0
        if array in self.bulk:
            # Padded, it takes a copy for each plane, and can give its place to a result.
            is_operand = any(step.operand == array for step in self.chain.steps)
            collides &= self.thrift >= Thrift.IN_PLACE and is_operand and prod(shape[-2:]) >= _LEAST_COPY
        return Layout(shape, 4 * collides)

    @cached_property
    def phases(self) -> list[list[Group]]:
        """Each step is in the first phase after those that it reads, or later if the plan is thrifty."""
        phase_of: dict[int, int] = {}
        phases: dict[int, dict[object, list[Step]]] = {}
        earliest = 0
        for step in self.chain.steps:
            after = set(step.sources)
            readers = [other for other in self.chain.steps if step.operand in other.sources]
            if self.thrift >= Thrift.IN_PLACE and readers[-1:] == [step]:
                after |= {other.result for other in readers}
            phase = phase_of[step.result] = max([earliest, *(phase_of.get(i, -1) + 1 for i in after)])
            if self.thrift >= Thrift.BY_OUTPUT and self.chain.arrays[step.result].kind == "output":
                earliest = phase + 1
            kind: object = self.chain.arrays[step.result].shape
            if step.operand is not None:
                kind = kind, self.layouts[step.operand], step.axis, step.matrix
            phases.setdefault(phase, {}).setdefault(kind, []).append(step)
        return [[group for steps in phases[i].values() for group in _groups(steps)] for i in range(len(phases))]

    def first_use(self, array: int) -> int:
        return next(i for i in range(len(self.phases)) if self._readers(array, i))

    def _readers(self, array: int, phase: int) -> list[Step]:
        return [step for group in self.phases[phase] for step in group if array in step.sources]

    @cached_property
    def offsets(self) -> dict[int, int]:
        """Where each array starts, in values. It takes the first gap that those still needed leave."""
        offsets: dict[int, int] = {}
        live: set[int] = set()

        def place(array: int) -> None:
            start = 0
            for other in sorted(live, key=offsets.__getitem__):
                if start + self._room(array) <= offsets[other]:
                    break
                start = offsets[other] + self._room(other)
            offsets[array] = start
            live.add(array)

        for array in self.staged:
            place(array)
        for index, phase in enumerate(self.phases):
            later = range(index + 1, len(self.phases))
            spent = {i for i in live if self.chain.arrays[i].kind != "output"}
            spent = {i for i in spent if not any(self._readers(i, other) for other in later)}
            for group in phase:
                for step in (step for step in group if step.result in self.layouts):
                    donors = (i for i in sorted(spent & live) if self._overwrites(step, group, i, index))
                    if (donor := next(donors, None)) is None:
                        place(step.result)
                    else:
                        offsets[step.result] = offsets[donor]
                        live ^= {donor, step.result}
            live -= spent
        return offsets

    def _overwrites(self, step: Step, group: Group, array: int, phase: int) -> bool:
        """Whether only the thread, or the warp, that writes a value of the result reads the array's in that place."""
        readers = self._readers(array, phase)
        if self.layouts[array] != self.layouts[step.result]:
            return False
        if step.operand is None:
            return all(reader in group and array in reader.aligned for reader in readers)
        return readers == [step] and array not in step.reads

    def _room(self, array: int) -> int:
        return round_up(self.elements * self.layouts[array].pitch, LINE)

    @cached_property
    def barrier_offset(self) -> int:
        return DOUBLE * max(offset + self._room(array) for array, offset in self.offsets.items())

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + 16 * bool(self.bulk)

    def tiling(self, step: Step) -> Tiling:
        assert step.operand is not None
        row, result, operand = self.row, self.chain.arrays[step.result], self.chain.arrays[step.operand]
        outputs, depth = result.shape[step.axis], operand.shape[step.axis]
        columns = self.elements * result.size // outputs
        lanes = arrange(self.layouts[step.operand], self.layouts[step.result], step.axis, columns)
        across, down = (row.m, row.n) if lanes.field == "a" else (row.n, row.m)
        tiles = sum(reordered(first, lanes.order) < columns for first in range(0, round_up(columns, LINE), across))
        return Tiling(lanes, columns, across, tiles, round_up(outputs, down), round_up(depth, row.k))

    def global_loads(self, group: Group) -> int:
        """Return the loads from global memory for one point of a pointwise group."""
        arrays = {i for step in group for i in step.reads if i not in self.layouts}
        return len(arrays) + max(step.other_loads for step in group)

    def rounds(self, group: Group) -> tuple[int, int]:
        """Return the trips of a pointwise group's loop, and the points that a thread takes in each."""
        points = ceil_div(self.elements * self.chain.arrays[group[0].result].size, self.hint.threads)
        trips = ceil_div(points, max(1, min(4, _LOADS_IN_FLIGHT // max(1, self.global_loads(group)))))
        return trips, ceil_div(points, trips)

    @cached_property
    def registers(self) -> int:
        """An estimate for a thread, a little above what ptxas needs."""

        def values(group: Group) -> int:
            if group[0].operand is None:
                held = {i for step in group for i in step.reads if i in self.layouts}
                return self.global_loads(group) * self.rounds(group)[1] + len(held) + len(group) // 2
            tiling = self.tiling(group[0])
            field = len(group) * tiling.tile_columns * (tiling.depth + tiling.outputs)
            return (tiling.outputs * tiling.depth + field) // WARP

        needed = 28 + 2 * max(values(group) for phase in self.phases for group in phase)
        needed = max(needed, 64 * (self.row.m > 8))  # ptxas refuses the wide instructions under a lower cap.
        return min(round_up(needed, 8), self.target.most_registers)

    @cached_property
    def blocks_per_sm(self) -> int:
        target = self.target
        warps = target.registers_per_sm // target.schedulers // (WARP * self.registers) * target.schedulers
        return min(
            (target.shared_bytes + target.reserved_shared_bytes) // (self.shared_bytes + target.reserved_shared_bytes),
            min(warps, target.threads_per_sm // WARP) // self.warps,
            _MOST_BLOCKS_PER_SM,
        )


@lru_cache(maxsize=16)
def plan_of(chain: Chain, hint: Hint, target: Target) -> Plan:
    """Return the plan with the fewest phases that lets blocks overlap one another, or else that fits at all."""
    usual, in_place, by_output = (Plan(chain, hint, target, thrift) for thrift in Thrift)
    if usual.blocks_per_sm >= _ENOUGH_BLOCKS:
        return usual
    best = max(usual, in_place, key=lambda plan: plan.blocks_per_sm)
    return by_output if in_place.shared_bytes > target.shared_bytes and not best.blocks_per_sm else best


def _groups(steps: list[Step]) -> list[Group]:
    size = len(steps) if steps[0].operand is None else _MOST_TOGETHER
    return [tuple(steps[first : first + size]) for first in range(0, len(steps), size)]


def bulk_obstacle(chain: Chain, target: Target) -> str | None:
    """Return why no hint can use bulk copies, or None if one may."""
    if "tma" not in target.features:
        return f"{target.name} ({target.arch}) has no bulk copies"
    operands = {step.operand for step in chain.steps}
    inputs = {i: array for i, array in enumerate(chain.arrays) if array.kind == "input"}
    odd = [array for i, array in inputs.items() if not _is_bulk_sized(array) and i in operands]
    if odd := odd or ([] if any(map(_is_bulk_sized, inputs.values())) else list(inputs.values())):
        return f"a bulk copy moves a multiple of {BULK_ALIGNMENT} B, and {odd[0].name} has {odd[0].size * DOUBLE}"
    return None if inputs else "a bulk copy needs an input whose float64 values lie together for each element"


def violations(chain: Chain, hint: Hint, target: Target) -> Iterator[str]:
    """Yield each reason why `hint` cannot run."""
    if (row := ROWS.get(hint.instruction)) is None:
        yield f"a chain of contractions takes one of {', '.join(ROWS)}, not {hint.instruction}"
        return
    if row.feature not in target.features:
        yield f"{target.name} ({target.arch}) has no {row.name}"
    usual = hint_of(row, 1, WARP, PLAIN)
    for name in (field.name for field in fields(hint) if field.name not in _CHOICES):
        if getattr(hint, name) != getattr(usual, name):
            yield f"{name}={getattr(hint, name)} must be {getattr(usual, name)} in a chain of contractions"
    if hint.pipeline not in (BULK, PLAIN):
        yield f"pipeline={hint.pipeline!r} must be {BULK!r} for bulk copies or {PLAIN!r} for plain loads"
    if hint.pipeline == BULK and (reason := bulk_obstacle(chain, target)):
        yield f"{reason}; use pipeline={PLAIN!r}"
    if hint.stages > (most := 1 + (hint.pipeline == PLAIN and "tma" in target.features)):
        yield f"stages={hint.stages} must be at most {most}; a second needs plain loads, and a GPU with bulk copies"
    if hint.block_m > 1 and any(step.own_matrix for step in chain.steps):
        yield f"block_m={hint.block_m} must be 1, since each element has a matrix of its own"
    if hint.threads % WARP or hint.threads > target.most_threads:
        yield f"threads={hint.threads} must be a multiple of {WARP}, at most {target.most_threads}"
    elif (plan := plan_of(chain, hint, target)).shared_bytes > target.shared_bytes:
        remedy = (
            "lower block_m" if hint.block_m > 1 else f"use pipeline={PLAIN!r}" if plan.bulk else "split the function"
        )
        yield f"needs {plan.shared_bytes} B of shared memory, {target.name} has {target.shared_bytes}; {remedy}"
    elif not plan.blocks_per_sm:
        yield f"{hint.threads} threads of {plan.registers} registers do not fit an SM; lower threads"
