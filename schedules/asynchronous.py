"""The asynchronous template: one thread keeps a ring of TMA copies in flight, and other warps multiply.

What TMA cannot copy is left to stagers: warps that take turns to fill a slot.
"""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx
from tvm.tirx.script import builder as T

from carver._config import Config
from carver._rounding import ceil_div
from carver._staging import is_sorted
from carver._tir import Expr, Var
from carver.analysis.layout import Matrix
from carver.analysis.match import Match
from carver.intrinsics import emit
from carver.intrinsics.catalogue import WARP
from carver.intrinsics.emit import Index, ptx, u32
from carver.intrinsics.machine import machine
from carver.schedules import bulk_stores, epilogue, grid, staging, tma
from carver.schedules.barriers import Barriers
from carver.schedules.multiply import Product
from carver.schedules.repack import Repack
from carver.schedules.streams import SharedMemory, Stream, Streams

_UNROLLED_STEPS = 4
_MOST_TOKENS_BESIDE_A_FULL_RING = 16
_MOST_TOKENS_TO_PREFETCH, _PREFETCHED_ROW_BYTES, _PREFETCHED_BYTES = 64, 512, 64 * 1024


class _Ring:
    """Two mbarriers for each slot: `full` counts the bytes that land, `empty` the warps that are done with them.

    Each role walks the ring with its own slot and phase. Counting costs fewer instructions than dividing the step.
    """

    def __init__(self, config: Config, shared: SharedMemory) -> None:
        self.shared, self.stages, self._twins = shared, config.hint.stages, 2 * config.hint.multicast
        self._loads_are_over = config.instruction.asynchronous  # It has waited for what used the shared tile.
        self.full = Barriers(shared, config.barrier_offset, self.stages, 1 + bool(config.stagers))
        self.empty = Barriers(shared, self.full.end, self.stages, config.consumers // WARP * (self._twins or 1))
        self._position = emit.allocate("position", 2, "int32")
        self.slot, self.phase = self._position[0], self._position[1]
        with T.unroll(2) as i:
            T.buffer_store(self._position, 0, [i])

    def release(self, slot: Index, lane: Expr) -> None:
        """Tell each block that writes the slot that this warp is done with it."""
        if self._twins and not self._loads_are_over:  # The twin's own fence does not reach this block's loads.
            ptx("fence.proxy.async.shared::cta")
        self.empty.arrive(slot, lane, first_blocks=self._twins)

    def drain(self) -> None:
        """Wait for the last release of each slot. A twin's arrival at a block that has exited is a fault."""
        with T.serial(self.stages, unroll=False):
            self.empty.wait(self.slot, self.phase ^ 1)
            self.advance()

    def advance(self, slots: Index = 1) -> None:
        """Move on by at most a whole ring."""
        T.buffer_store(self._position, self.slot + slots, [0])
        with emit.when(self.slot >= self.stages):
            T.buffer_store(self._position, 0 if isinstance(slots, int) and slots == 1 else self.slot - self.stages, [0])
            T.buffer_store(self._position, self.phase ^ 1, [1])


def emit_kernel(match: Match, config: Config, repack: Repack | None, workspace: Matrix | None) -> None:
    streams = {each: Streams(match, each, repack, workspace) for each in config.by_width()}
    outputs = bulk_stores.streams_of(match, config) if config.hint.persistent else {}
    descriptors = tma.encode_tensor_maps(
        [*(stream for own in streams.values() for stream in own.all), *outputs.values()]
    )
    with grid.launch(match, config.hint, config) as place:
        shared = SharedMemory(config.shared_bytes)
        stores = {output: (stream, descriptors[stream]) for output, stream in outputs.items()}
        for each in grid.by_rows(place, list(streams)):
            own = {stream: descriptors[stream] for stream in streams[each].all if stream.matrix}
            _run_roles(match, each, streams[each], own, stores, shared, place)


def _run_roles(
    match: Match,
    config: Config,
    streams: Streams,
    descriptors: dict[Stream, Var],
    stores: bulk_stores.Stores,
    shared: SharedMemory,
    place: grid.Place,
) -> None:
    hint, ring = config.hint, _Ring(config, shared)
    with emit.when(place.thread == config.consumers):
        for descriptor in descriptors.values():
            ptx("prefetch.tensormap", T.address_of(descriptor))
        ring.full.initialise()
        ring.empty.initialise()
        ptx("fence.proxy.async.shared::cta")
        if hint.multicast:
            ptx("fence.mbarrier_init.release.cluster")
    ptx("bar.sync", u32(0), u32(hint.threads))
    if hint.multicast:
        epilogue.synchronise_cluster(releasing=False)
    warp = grid.uniform_warp(place.thread)
    # ptxas honours setmaxnreg only if the roles are the two branches of one condition.
    with T.If(warp >= config.consumers // WARP):
        with T.Then():
            if config.hands_over:
                ptx("setmaxnreg.dec.sync.aligned.u32", config.producer_registers)
            stager = warp - config.consumers // WARP - 1
            with emit.when(stager < 0), emit.one_lane():
                _produce(config, ring, place, streams, descriptors)
            if config.stagers:
                with emit.when(tirx.all(stager >= 0, stager < config.stagers)):
                    _stage(config, ring, place, streams, stager)
        with T.Else():
            if config.hands_over:
                ptx("setmaxnreg.inc.sync.aligned.u32", config.register_limit(1))
            team = grid.team_of(config, place, warp)
            if trimmed := [stream for stream in descriptors if stream.trimmed]:
                for stream in trimmed:
                    tma.clear_missing_rows(stream, shared, hint.stages, place.thread, config.consumers)
                ptx("fence.proxy.async.shared::cta")  # wgmma reads them through that proxy.
                machine().barrier(config.consumers)
            with grid.each_tile(place) as tile:
                product = Product(match, config, streams, shared, tile, team)
                if hint.dependent_launch:
                    ptx("griddepcontrol.wait")
                if product.sorted:
                    product.sorted.sort()
                if config.head_start:
                    _stage_first_steps(config, ring, tile, streams, warp)
                for _ in product.weights.cases():
                    _consume(product, ring, tile, team)
                if hint.persistent:
                    bulk_stores.write_back(match, config, stores, shared, tile, team, product.sums)
                else:
                    epilogue.write_back(match, config, shared, tile, team, product.sums)
            if stores:
                bulk_stores.finish(team)


def _produce(config: Config, ring: _Ring, first: grid.Place, streams: Streams, descriptors: dict[Stream, Var]) -> None:
    def copy(place: grid.Place, step: Index, slot: Index, *, constant: bool) -> None:
        is_due = {x: tirx.any(step == 0, (place.first_step + step) % x.span == 0) for x in descriptors if x.span > 1}
        if constant:
            sizes = (tirx.Select(is_due[x], x.copied_bytes, 0) if x in is_due else x.copied_bytes for x in descriptors)
            ring.full.expect(slot, sum(sizes))
        for stream, descriptor in descriptors.items():
            if stream.constant == constant:
                with emit.when(is_due.get(stream, True)):
                    own = stream.slot_at(place, step, slot, ring.stages)
                    tma.copy(stream, descriptor, ring.shared, place, step, own, ring.full.at(slot))

    # Repacked weights enter the ring while the previous kernel still runs. Some of any others get as far as the L2.
    early = _early_slots(config)
    with T.serial(tirx.min(first.steps, early), unroll=False) as step:
        copy(first, step, step, constant=True)
        if config.hint.dependent_launch and (weights := streams.weights[0]) in descriptors and not weights.constant:
            with emit.when(step < _prefetched_steps(config, weights)):
                tma.prefetch(weights, descriptors[weights], first, step)
    if config.hint.dependent_launch:
        ptx("griddepcontrol.wait")
        # The kernel after the next is let in only once the next runs, so a prepass that has room must start early.
        leaves_room = config.hint.prepass and config.blocks_per_sm > 1
        with emit.when(tirx.any(first.blocks > config.target.sms, leaves_room)):
            ptx("griddepcontrol.launch_dependents")
    with grid.each_tile(first) as place, T.serial(place.steps, unroll=False) as step:
        with emit.when(tirx.any(step >= early, place.turn > 0)):
            ring.empty.wait(ring.slot, ring.phase ^ 1)  # for the trip before this one
            # An arrival overtakes its warp's loads from the slot, which may queue behind others for longer than a copy.
            ptx("fence.proxy.async.shared::cta")
            copy(place, step, ring.slot, constant=True)
        copy(place, step, ring.slot, constant=False)
        ring.advance()
    # The next kernel's blocks would crowd onto SMs that this one leaves idle, so then they are let in only now.
    if config.hint.dependent_launch:
        ptx("griddepcontrol.launch_dependents")
    if config.hint.multicast:
        ring.drain()


def _early_slots(config: Config) -> int:
    """Return how many slots get their weights before any tokens are asked for.

    The previous kernel's last loads and the first tokens queue behind them: a whole ring cost an H100 up to 7% more
    than half of one. Only a prepass that copies beside the ring, and reads little, leaves time for all of it.
    Tokens that other warps shift or sort would queue behind the second half.
    """
    hint = config.hint
    if not hint.dependent_launch:
        return 1
    has_time = hint.prepass and config.blocks_per_sm > 1 and not is_sorted(config.problem, config.instruction)
    has_time = has_time and hint.block_m <= _MOST_TOKENS_BESIDE_A_FULL_RING
    return hint.stages if has_time or hint.shifted_tokens or config.sorted_rows else ceil_div(hint.stages, 2)


def _prefetched_steps(config: Config, weights: Stream) -> int:
    """The first copies queue behind these. On an H100 a ring of them cost up to 25%, and at 128 tokens any lost."""
    if (config.problem.m or config.hint.block_m) > _MOST_TOKENS_TO_PREFETCH:
        return 0
    return max(1, min(_PREFETCHED_ROW_BYTES // weights.tile.row_bytes, _PREFETCHED_BYTES // weights.tile.size))


def _stage(config: Config, ring: _Ring, first: grid.Place, streams: Streams, stager: Expr) -> None:
    if config.hint.dependent_launch:
        ptx("griddepcontrol.wait")
    count, lane = config.stagers, first.thread % WARP
    coming = emit.hidden("coming", config.head_start + stager)
    ring.advance(config.head_start)
    ring.advance(stager)
    with grid.each_tile(first) as tile:
        place = replace(tile, thread=lane)
        # A slot would otherwise wait for its scales' loads, which are slower than TMA's, after it came free.
        early = staging.few_loads(list(streams.scales.values()), place, WARP)
        carried = [staging.ThroughRegisters(stream, ring.shared, place, WARP) for stream in early]
        with T.serial(emit.let("turns", (place.steps - coming + count - 1) // count), unroll=False):
            step, slot = emit.let("step", tirx.max(coming, 0)), emit.let("slot", ring.slot)
            for each in carried:
                each.fetch(step)
            ring.empty.wait(slot, ring.phase ^ 1)
            for each in carried:
                each.put(slot)
            _fill(ring, place, streams, step, slot, WARP, early)
            ring.full.arrive(slot, lane)
            ring.advance(count)
            emit.assign(coming, coming + count)
        emit.assign(coming, coming - place.steps)  # The ring runs on from tile to tile.
    if streams.tokens.ragged:
        ptx("cp.async.wait_all")


def _stage_first_steps(config: Config, ring: _Ring, place: grid.Place, streams: Streams, warp: Expr) -> None:
    """The warps that multiply have nothing to do yet, and there are more of them than stagers."""
    steps = tirx.min(config.head_start, place.steps)
    if streams.tokens.ragged:  # Nothing waits for these copies, so the first step's go first.
        with T.serial(steps, unroll=False) as step:
            _fill(ring, place, streams, step, step, config.consumers)
    else:
        warps = config.consumers // WARP // config.head_start
        with emit.when((step := warp // warps) < steps):
            _fill(ring, replace(place, thread=place.thread % (warps * WARP)), streams, step, step, warps * WARP)
    machine().barrier(config.consumers)
    with T.unroll(ceil_div(config.head_start * WARP, config.consumers)) as turn:
        with emit.when((step := turn * (config.consumers // WARP) + warp) < steps):
            ring.full.arrive(step, place.thread % WARP)


def _fill(
    ring: _Ring, place: grid.Place, streams: Streams, step: Index, slot: Index, threads: int, but: Sequence[Stream] = ()
) -> None:
    if left := [stream for stream in streams.all if stream.matrix is None and stream not in but]:
        for stream in left:
            staging.copy_by_threads(stream, ring.shared, place, step, slot, threads)
        if streams.tokens.ragged:  # The slot's barrier waits for the copies, and the warp goes on to the next step.
            return ptx("cp.async.mbarrier.arrive.shared.b64", ring.full.at(slot))
        ptx("cp.async.wait_all")
    if streams.tokens.matrix is None:
        ptx("fence.proxy.async.shared::cta")  # wgmma reads them through that proxy.


def _consume(product: Product, ring: _Ring, place: grid.Place, team: grid.Team) -> None:
    if not (product.overlaps or product.config.in_halves):
        # With nothing to load, a step is short. Unrolled, its descriptors are computed beside the last one's promotion.
        with T.serial(place.steps, unroll=product.config.hint.shared_weights and _UNROLLED_STEPS) as step:
            ring.full.wait(ring.slot, ring.phase)
            product.stage(step, ring.slot)
            ring.release(ring.slot, team.lane)
            ring.advance()
        return

    def begin(step: Index) -> None:
        ring.full.wait(ring.slot, ring.phase)
        product.begin(step, ring.slot)

    def begin_next() -> None:
        with emit.when(step + 1 < place.steps):
            begin(step + 1)

    # Nothing is in flight across the loop's edge: ptxas would move reads of the sums above a wait that follows it.
    begin(0)
    with T.serial(place.steps, unroll=False) as step:
        slot = emit.let("slot", ring.slot)
        ring.advance()
        product.continue_step(step, slot, begin_next)
        ring.release(slot, team.lane)
