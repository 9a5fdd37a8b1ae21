"""Barriers, clusters, divergence and overlapping launches in the emulator."""

import numpy as np
import pytest
from emulator_kernels import (
    BULK_LOAD,
    Shared,
    cluster_sync,
    emulate,
    grid,
    local,
    poisoned,
    ptx,
    store,
    sync,
    u32,
    when,
)
from tvm.tirx.script import builder as T

from carver.emulator import EmulationError

pytestmark = pytest.mark.parametrize("seed", range(3))


def load(address, space="shared"):
    word = local("word", 1, "float32")
    ptx(f"ld.{space}.f32", word[0], address)
    return word[0]


def in_block(address, rank):
    mapped = local("mapped", 1)
    ptx("mapa.shared::cluster.u32", mapped[0], address, u32(rank))
    return mapped[0]


def exchange(barrier, seed):
    """Warps 0 and 1 swap values across `barrier(thread)`, while warp 2 exits."""

    def kernel(out):
        with grid(1, 96) as (_, thread), when(thread < 64):
            shared = Shared(256)
            ptx("st.shared.f32", shared(4 * thread), thread.astype("float32"))
            barrier(thread)
            store(out, thread, load(shared(4 * (63 - thread))))

    return emulate(kernel, Out=poisoned(64), seed=seed)


@pytest.mark.parametrize("barrier", [lambda thread: sync(), lambda thread: ptx("bar.sync", u32(3), u32(64))])
def test_a_barrier_orders_the_warps_that_meet_at_it(barrier, seed):
    np.testing.assert_array_equal(exchange(barrier, seed), np.arange(64)[::-1])


@pytest.mark.parametrize(
    ("barrier", "report"),
    [
        (lambda thread: None, r"thread (0|32): read of unwritten byte \d+ of shared buffer pool"),
        (lambda thread: ptx("bar.warp.sync", u32(0xFFFFFFFF)), "read of unwritten"),
        (lambda thread: ptx("bar.arrive", u32(1), u32(64)), "read of unwritten"),
        (lambda thread: ptx("bar.sync", u32(1), u32(96)), r"deadlock:\n.* block barrier 1, which 2 of 3 warps"),
        (lambda thread: ptx("bar.sync", u32(thread // 32)), r"deadlock:\n.* barrier 0.*\n.* barrier 1"),
        (lambda thread: ptx("bar.sync", u32(1), u32(48)), "whole warps, not 48"),
        (lambda thread: ptx("bar.sync", u32(16)), "barriers 0 to 15"),
        (lambda thread: ptx("bar.sync", u32(1), u32(64 + thread // 32 * 32)), "warps disagree"),
        (lambda thread: ptx("barrier.cluster.wait.acquire"), "without having arrived"),
    ],
)
def test_a_wrong_barrier_is_reported(barrier, report, seed):
    with pytest.raises(EmulationError, match=report):
        exchange(barrier, seed)


def test_a_race_is_reported_even_if_the_accesses_come_in_a_harmless_order(seed):
    def kernel(out):
        with grid(1, 64) as (_, thread):
            shared = Shared(4)
            with when(thread == 0):
                ptx("st.shared.f32", shared(0), T.float32(1))
            sync()
            store(out, thread, load(shared(0)))
            with when(thread == 40):
                ptx("st.shared.f32", shared(0), T.float32(1))

    with pytest.raises(EmulationError, match=r"race: (read|write) of byte 0 of shared buffer pool"):
        emulate(kernel, Out=poisoned(64), seed=seed)


def test_warps_may_write_neighbouring_bytes(seed):
    def kernel(out):
        with grid(1, 64) as (_, thread):
            shared = Shared(128)
            ptx("st.shared.b16", shared(thread % 32 * 4 + thread // 32 * 2), thread.astype("uint16"))
            sync()
            store(out, thread, load(shared(thread % 32 * 4)))

    out = emulate(kernel, Out=poisoned(64), seed=seed)
    np.testing.assert_array_equal(out[:32].view(np.uint16), np.arange(64).reshape(2, 32).T.ravel())


def test_the_seed_decides_the_order_of_warps(seed):
    def kernel(out):
        with grid(1, 1024) as (_, thread), when(thread % 32 == 0):
            store(out, 32, out[32] + 1)
            store(out, thread // 32, out[32])

    first, again, other = (emulate(kernel, Out=np.zeros(33, np.int32), seed=s).tolist() for s in (seed, seed, seed + 1))
    assert first == again != other
    assert sorted(first[:32]) == list(range(1, 33))


def test_lanes_of_one_warp_can_wait_for_each_other(seed):
    def kernel(out):
        with grid(1, 32) as (_, lane):
            shared = Shared(16)
            with when(lane == 0):
                ptx("mbarrier.init.shared.b64", shared(0), u32(31))
                ptx("mbarrier.init.shared.b64", shared(8), u32(1))
            with when(lane == 0):
                shared.wait(0, 0)
                ptx("mbarrier.arrive.shared.b64", shared(8))
            store(out, lane, lane.astype("float32"))
            with when(lane > 0):
                ptx("mbarrier.arrive.shared.b64", shared(0))
                shared.wait(8, 0)
            ptx("bar.warp.sync", u32(0xFFFFFFFF))
            store(out, 32 + lane, out[31 - lane])

    np.testing.assert_array_equal(emulate(kernel, Out=poisoned(64), seed=seed), [*range(32), *range(31, -1, -1)])


def test_lanes_meet_again_after_a_loop_that_waits(seed):
    def kernel(out):
        with grid(1, 32) as (_, lane):
            shared, trips = Shared(8), local("trips", 1, "int32")
            with when(lane == 0):
                ptx("mbarrier.init.shared.b64", shared(0), u32(1))
            store(trips, 0, 0)
            with T.serial(0, lane % 5) as trip:
                with when(lane % 2 == trip % 2):
                    shared.wait(0, 1)
                store(trips, 0, trips[0] + 1)
            store(out, lane, T.tvm_warp_shuffle(u32(0xFFFFFFFF), trips[0], 31 - lane, 32, 32))

    np.testing.assert_array_equal(emulate(kernel, Out=np.zeros(32, np.int32), seed=seed), np.arange(32)[::-1] % 5)


def test_a_stuck_lane_is_a_deadlock_and_not_a_divergent_instruction(seed):
    def kernel(out):
        with grid(1, 128) as (_, thread):
            shared = Shared(8)
            with when(thread == 0):
                ptx("mbarrier.init.shared.b64", shared(0), u32(1))
                shared.wait(0, 0)
            ptx("wgmma.fence.sync.aligned")

    with pytest.raises(EmulationError, match=r"deadlock:\n.* thread 0 waits for phase 0 of the mbarrier at byte 0"):
        emulate(kernel, Out=poisoned(1), seed=seed)


def test_an_overwritten_mbarrier_is_reported(seed):
    def kernel(out):
        with grid(1, 1):
            shared = Shared(8)
            ptx("mbarrier.init.shared.b64", shared(0), u32(1))
            ptx("st.shared.b32", shared(4), u32(0))
            shared.wait(0, 1)

    with pytest.raises(EmulationError, match="the mbarrier at byte 0 of shared buffer pool was overwritten"):
        emulate(kernel, Out=poisoned(1), seed=seed)


def reduce_across_cluster(seed, before=cluster_sync, after=cluster_sync):
    """Each block of four sums a quarter of the cluster's values. Of a third warp, at most one lane stays."""

    def kernel(values, out):
        with grid(8, 96, cluster=4) as (block, thread):
            shared = Shared(256)
            with when(thread == 64 + block % 2 * 32):
                before()
                after()
            with when(thread < 64):
                ptx("st.shared.f32", shared(4 * thread), values[block, thread])
                before()
                part = load(in_block(shared(4 * (block % 4 * 16 + thread // 4)), thread % 4), "shared::cluster")
                total = T.Bind(part + T.tvm_warp_shuffle_xor(u32(0xFFFFFFFF), part, 1, 32, 32))
                total = T.Bind(total + T.tvm_warp_shuffle_down(u32(0xFFFFFFFF), total, 2, 32, 32))
                with when(thread % 4 == 0):
                    store(out, [block // 4, block % 4 * 16 + thread // 4], total)
                after()

    values = np.random.default_rng(0).integers(0, 99, (8, 64)).astype(np.float32)
    out = emulate(kernel, Values=values, Out=poisoned((2, 64)), seed=seed)
    np.testing.assert_array_equal(out, values.reshape(2, 4, 64).sum(axis=1))


def test_blocks_read_each_others_shared_memory(seed):
    reduce_across_cluster(seed)


def relaxed_cluster_sync(fence=None):
    if fence:
        source = f'__device__ void fence() {{ asm volatile("{fence};" ::: "memory"); }}'
        T.evaluate(T.cuda.func_call("fence", source_code=source))
    ptx("barrier.cluster.arrive.relaxed")
    ptx("barrier.cluster.wait.acquire")


def test_a_relaxed_arrival_needs_a_fence_to_show_writes_but_not_to_end_reads(seed):
    fence = "fence.release.sync_restrict::shared::cta.cluster"
    reduce_across_cluster(seed, before=lambda: relaxed_cluster_sync(fence), after=relaxed_cluster_sync)
    with pytest.raises(EmulationError, match=r"race: read of .* no fence before the relaxed barrier"):
        reduce_across_cluster(seed, before=relaxed_cluster_sync)
    with pytest.raises(EmulationError, match=r"unknown instruction membar\.gl"):
        reduce_across_cluster(seed, before=lambda: relaxed_cluster_sync("membar.gl"))


def test_a_block_barrier_does_not_order_a_cluster(seed):
    with pytest.raises(EmulationError, match=r"(unwritten|race: read of) byte \d+ of shared buffer pool of block"):
        reduce_across_cluster(seed, before=sync)


def test_a_block_must_outlast_its_readers(seed):
    with pytest.raises(EmulationError, match="has exited"):
        reduce_across_cluster(seed, after=lambda: None)


def multicast(seed, *, released):
    """Block 0 sends two rows, one after the other, through the same bytes of both blocks."""

    def kernel(rows, out):
        with grid(2, 32, cluster=2) as (block, lane):
            shared, full, empty = Shared(144), 128, 136
            with when(lane == 0):
                ptx("mbarrier.init.shared.b64", shared(full), u32(1))
                ptx("mbarrier.init.shared.b64", shared(empty), u32(2))
            cluster_sync()
            for row in range(2):
                with when(lane == 0):
                    ptx("mbarrier.arrive.expect_tx.shared.b64", shared(full), u32(128))
                    with when(block == 0):
                        if released:
                            shared.wait(empty, 1 - row)
                        ptx("fence.proxy.async.shared::cta")
                        operands = [shared(0), T.address_of(rows[row, 0]), u32(128), shared(full), T.uint16(0b11)]
                        ptx(f"{BULK_LOAD}.multicast::cluster.L2::cache_hint", *operands, T.uint64(0))
                shared.wait(full, row)
                store(out, [block, row, lane], load(shared(4 * lane)))
                ptx("mbarrier.arrive.shared::cluster.b64", in_block(shared(empty), 0), pred=lane < 1)
            cluster_sync()

    rows = np.arange(64, dtype=np.float32).reshape(2, 32)
    np.testing.assert_array_equal(emulate(kernel, Rows=rows, Out=poisoned((2, 2, 32)), seed=seed), [rows, rows])


def test_a_multicast_reaches_every_block_in_its_mask(seed):
    multicast(seed, released=True)


def test_a_multicast_must_wait_for_the_other_blocks_readers(seed):
    with pytest.raises(EmulationError, match=r"race: write of byte 0 of shared buffer pool of block \(1, 0, 0\)"):
        multicast(seed, released=False)


@pytest.mark.parametrize(
    ("position", "report"), [(0, None), (1, "reads global buffer Middle"), (2, "writes .* Middle")]
)
def test_an_overlapping_launch_waits_before_it_touches_what_may_be_in_use(position, report, seed):
    def kernel(source, middle, out):
        for number, (read, written) in enumerate([(source, middle), (middle, out)]):
            with grid(1, 32) as (_, lane):
                value = local("value", 1, "float32")
                if number == 1 and position == 0:
                    ptx("griddepcontrol.wait")
                store(value, 0, read[lane])
                if position < 2:
                    ptx("griddepcontrol.wait")
                store(written, lane, value[0] + 1)

    attributes = {"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]}
    arrays = {"Source": np.zeros(32, np.float32), "Middle": poisoned(32), "Out": poisoned(32)}
    if report is None:
        np.testing.assert_array_equal(emulate(kernel, attributes=attributes, seed=seed, **arrays), 2)
    else:
        with pytest.raises(EmulationError, match=f"{report} without having waited"):
            emulate(kernel, attributes=attributes, seed=seed, **arrays)
