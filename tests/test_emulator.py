"""The emulator's core: plain TIR, host code, memory faults and limits."""

import math

import numpy as np
import pytest
import tvm
from emulator_kernels import (
    HOPPER,
    Shared,
    emulate,
    function,
    grid,
    local,
    poisoned,
    ptx,
    small_integers,
    store,
    u32,
    when,
)
from tvm import s_tir, te, tirx
from tvm.tirx.script import builder as T

from carver._tir import numpy_dtype
from carver.emulator import EmulationError, run
from carver.errors import CarverError, InvalidArgument, Unsupported


def scheduled_matmul(dtype):
    """A ragged matmul with a symbolic m. B is staged through static shared memory, whose barriers TVM inserts."""
    m, k = te.var("m", "int64"), te.reduce_axis((0, 40), "k")
    a, b = te.placeholder((m, 40), dtype, "A"), te.placeholder((40, 20), dtype, "B")
    out = te.compute((m, 20), lambda i, j: te.sum(a[i, k].astype("float32") * b[k, j].astype("float32"), k), "Out")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, out]))
    block = schedule.get_sblock("Out")
    loops = [schedule.split(loop, [None, 8]) for loop in schedule.get_loops(block)]
    (tile_m, row), (tile_n, column), (step, inner) = loops
    schedule.reorder(tile_m, tile_n, row, column, step, inner)
    for loop, tag in {tile_m: "blockIdx.y", tile_n: "blockIdx.x", row: "threadIdx.y", column: "threadIdx.x"}.items():
        schedule.bind(loop, tag)
    stage = schedule.cache_read(block, 1, "shared")
    schedule.compute_at(stage, step)
    for loop, tag in zip(schedule.get_loops(stage)[-2:], ["threadIdx.y", "threadIdx.x"], strict=True):
        schedule.bind(loop, tag)
    return schedule.mod["main"]


@pytest.mark.parametrize(("m", "dtype"), [(1, "float16"), (19, "bfloat16"), (8, "int8")])
def test_a_scheduled_matmul_equals_numpys(m, dtype):
    a, b, out = small_integers((m, 40), dtype, 1), small_integers((40, 20), dtype, 2), poisoned((m, 20))
    run(scheduled_matmul(dtype), HOPPER, [a, b, out])
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


def test_strided_arrays_are_read_and_written_in_place():
    a, b = small_integers((40, 3), "float16").T, small_integers((40, 20), "float16")
    out = poisoned((3, 40))
    b.flags.writeable = False
    run(scheduled_matmul("float16"), HOPPER, [a, b, out[:, ::2]])
    np.testing.assert_array_equal(out[:, ::2], a.astype(float) @ b.astype(float))
    assert np.isnan(out[:, 1::2]).all()


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (lambda a, b, out: [a, b], r"takes 3 arrays \(A, B, Out\), got 2"),
        (lambda a, b, out: [a, b.tolist(), out], "B must be a NumPy array"),
        (lambda a, b, out: [a, b.astype("float32"), out], "B must be float16, got float32"),
        (lambda a, b, out: [a, b[:, :19], out], r"B\.shape\[1\]"),
        (lambda a, b, out: [a, b, out[:2]], r"Out\.shape\[0\]"),
        (lambda a, b, out: [a, b, out.ravel()], r"Out\.ndim"),
        (lambda a, b, out: [a, b, np.broadcast_to(out, out.shape)], "writes global buffer Out, but .* read-only"),
        (lambda a, b, out: [a, b, np.broadcast_to(out[0], out.shape)], "writes global buffer Out, but .* read-only"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(change, report):
    arrays = change(np.zeros((3, 40), np.float16), np.zeros((40, 20), np.float16), poisoned((3, 20)))
    with pytest.raises(InvalidArgument, match=report):
        run(scheduled_matmul("float16"), HOPPER, arrays)


def test_a_target_without_a_table_is_refused():
    with pytest.raises(Unsupported, match="no instructions for llvm, only for cuda"):
        run(scheduled_matmul("float16"), tvm.target.Target("llvm"), [])


@pytest.mark.parametrize("m", [0, 3, 50])
def test_the_host_chooses_kernels_by_shape_and_passes_a_workspace_between_them(m):
    extent = tirx.Var("m", "int64")

    def host(source, out):
        with when(extent > 0), T.If(extent < 10):
            with T.Then(), grid(extent.astype("int32"), 1) as (block, _):
                store(out, block, -source[block])
            with T.Else():
                workspace = T.alloc_buffer((extent,), "float32", scope="global")
                with grid(extent.astype("int32"), 1) as (block, _):
                    store(workspace, block, source[block] * 2)
                with grid(1, 64) as (_, thread), when(thread < extent):
                    store(out, thread, workspace[extent - 1 - thread])

    source, out = np.arange(m, dtype=np.float32), poisoned(m)
    run(function(host, dict.fromkeys(["Source", "Out"], ((extent,), "float32"))), HOPPER, [source, out])
    np.testing.assert_array_equal(out, -source if m < 10 else 2 * source[::-1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(
    ("operator", "reference"),
    [(tirx.exp, math.exp), (tirx.erf, math.erf), (tirx.sigmoid, lambda x: 1 / (1 + math.exp(-x)))],
)
def test_vectorized_epilogues(operator, reference, dtype):
    def kernel(source, out):
        with grid(1, 5) as (_, thread), T.vectorized(0, 4) as i:
            value = source[thread, i].astype("float32")
            store(out, [thread, i], tirx.Select(value > 0, operator(value), value * 2).astype(dtype))

    source = small_integers((5, 4), dtype)
    expected = np.float32([reference(x) if x > 0 else 2 * x for x in source.astype(float).ravel()])
    out = emulate(kernel, Source=source, Out=poisoned((5, 4), dtype))
    np.testing.assert_array_equal(out.ravel(), expected.astype(numpy_dtype(dtype)))


def test_local_arrays_are_bytes_that_any_type_can_view():
    def kernel(words, out):
        with grid(1, 40) as (_, thread):
            halves = local("halves", 8, "float16")
            with T.unroll(0, 4) as i:
                store(halves, tirx.Ramp(2 * i, 1, 2), tirx.reinterpret("float16x2", words[thread, i]))
            store(halves, thread % 8, T.float16(9))
            pair = tirx.Shuffle([halves[tirx.Ramp(1, 2, 4)], halves[(thread + 1) % 8]], [4, 3])
            store(out, thread, tirx.reinterpret("uint32", pair + tirx.Broadcast(T.float16(1), 2)))

    halves, threads = np.arange(320, dtype=np.float16).reshape(40, 8), np.arange(40)
    out = emulate(kernel, Words=halves.view(np.uint32), Out=np.zeros(40, np.uint32)).view(np.float16).reshape(40, 2)
    halves[threads, threads % 8] = 9
    np.testing.assert_array_equal(out, np.stack([halves[threads, (threads + 1) % 8], halves[:, 7]], axis=1) + 1)


def test_vector_loads_may_be_strided_or_unaligned():
    def kernel(source, out):
        with grid(1, 8) as (_, thread):
            total = source[tirx.Ramp(thread, 1, 4)] + source[tirx.Ramp(thread, 3, 4)]
            store(out, tirx.Ramp(thread, 8, 4), total)

    source, (step, thread) = np.arange(20, dtype=np.float32) ** 2, np.ogrid[:4, :8]
    out = emulate(kernel, Source=source, Out=poisoned(32)).reshape(4, 8)
    np.testing.assert_array_equal(out, source[thread + step] + source[thread + 3 * step])


def test_each_lane_leaves_a_while_loop_in_its_own_time():
    def kernel(out):
        with grid(1, 9) as (_, thread):
            state, twice = local("state", 2, "int32"), tirx.Var("twice", "int32")
            store(state, 0, thread + 1)
            store(state, 1, 0)
            with T.While(state[0] > 1):
                odd = tirx.Let(twice, state[0] * 2, twice + state[0] + 1)
                store(state, 0, tirx.if_then_else(state[0] % 2 == 0, state[0] // 2, odd))
                store(state, 1, state[1] + 1)
            store(out, thread, state[1])

    # The lengths of the Collatz sequences from 1 to 9.
    assert emulate(kernel, Out=np.zeros(9, np.int32)).tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]


@pytest.mark.parametrize(
    "guarded",
    [
        lambda inside, value: tirx.if_then_else(inside, value, 0),
        lambda inside, value: tirx.Select(inside, value, 0),
        lambda inside, value: tirx.And(inside, value > 0).astype("int32"),
    ],
)
def test_a_load_that_a_lane_does_not_make_cannot_fault(guarded):
    def kernel(source, out):
        with grid(1, 64) as (_, thread):
            store(out, thread, guarded(thread < 5, source[thread]))

    assert emulate(kernel, Source=np.ones(5, np.int32), Out=np.full(64, 7, np.int32)).tolist() == [1] * 5 + [0] * 59


def partly_written(index):
    """Thread t writes the first 61 + t % 4 elements of a local array, and reads the one at `index`."""

    def read(thread, source):
        buffer = local("array", 64, "float32")
        with T.serial(0, 64) as i, when(source[i] < thread % 4 + 61):
            store(buffer, i, source[i])
        return buffer[index(thread, source)]

    return read


def raw_shared(offset):
    def read(thread, source):
        word = local("word", 1, "float32")
        ptx("ld.shared.f32", word[0], Shared(256)(offset(thread)))
        return word[0]

    return read


def vector_store(thread, source):
    store(source, tirx.Ramp(thread, 1, 2), tirx.Broadcast(T.float32(0), 2))
    return source[0]


def number(source, index):
    return source[index].astype("int32")


@pytest.mark.parametrize(
    ("read", "report"),
    [
        (lambda thread, source: source[thread + 40], "thread 24: out-of-bounds read .* 256 of global buffer Source"),
        (lambda thread, source: source[3 - thread], "thread 4: out-of-bounds read .* -4 of global buffer Source"),
        (vector_store, "thread 1: misaligned write of 8 bytes at byte 4 of global buffer Source"),
        (partly_written(lambda thread, source: 61), "thread 0: read of unwritten byte 244 of local"),
        (partly_written(lambda thread, source: (thread + 58) % 64), "thread 4: read of unwritten byte 248 of local"),
        (partly_written(lambda thread, source: number(source, thread) * 3), "thread 22: out-of-bounds .* local"),
        (partly_written(lambda thread, source: number(source, 32) * 2), "thread 0: out-of-bounds .* local"),
        (raw_shared(lambda thread: 12 * thread), "thread 22: out-of-bounds read .* 264 of shared buffer pool"),
        (raw_shared(lambda thread: 2 * thread), "thread 1: misaligned read of 4 bytes at byte 2 of shared buffer pool"),
        (raw_shared(lambda thread: 1 << 24), "thread 0: .* not in this block's .shared"),
        (
            lambda thread, source: T.if_then_else(
                thread < 9, T.tvm_warp_shuffle(u32(0xFFFFFFFF), source[thread], thread + 2, 32, 32), T.float32(0)
            ),
            "thread 7: shuffles from lane 9",
        ),
    ],
)
def test_a_bad_access_is_reported_with_its_block_thread_and_buffer(read, report):
    def kernel(source, out):
        with grid(3, 32) as (block, thread), when(block == 2):
            store(out, thread, read(thread, source))

    with pytest.raises(EmulationError, match=rf"main_kernel, block \(2, 0, 0\), {report}"):
        emulate(kernel, Source=np.arange(64, dtype=np.float32), Out=poisoned(32))


def test_a_workspace_starts_unwritten():
    def host(out):
        workspace = T.alloc_buffer((1024,), "float32", scope="global")
        with grid(1, 1023) as (_, thread):
            store(workspace, thread, T.float32(0))
        with grid(1, 1024) as (_, thread):
            store(out, thread, workspace[thread])

    with pytest.raises(EmulationError, match="thread 1023: read of unwritten byte 4092 of global buffer"):
        emulate(host, Out=poisoned(1024))


@pytest.mark.parametrize(
    ("shape", "report"),
    [((1, 1056), "1 to 1024 threads"), ((6, 32, 4), "do not divide the grid"), ((32, 32, 32), "1 to 8 blocks")],
)
def test_a_launch_that_the_driver_refuses_is_reported(shape, report):
    def kernel(out):
        with grid(*shape) as (block, thread):
            store(out, 0, (block + thread).astype("float32"))

    with pytest.raises(EmulationError, match=report):
        emulate(kernel, Out=poisoned(1))


@pytest.mark.parametrize(("blocks", "trips"), [(2**30, 1), (1, 2**30), (2**15, 2**15)])
def test_too_much_work_is_refused_before_it_is_done(blocks, trips):
    def kernel(out):
        with grid(blocks, 32) as (block, _), T.serial(0, trips):
            store(out, 0, out[0] + 1 + block)

    out = np.zeros(1, np.int32)
    with pytest.raises(Unsupported, match="too large to emulate: it would pass the limit of 100,000,000"):
        emulate(kernel, Out=out)
    assert out[0] == 0


def test_arrays_that_are_too_large_are_refused():
    with pytest.raises(Unsupported, match="the limit is 67,108,864"):
        emulate(lambda out: store(out, 0, T.float32(0)), Out=np.broadcast_to(np.float32(0), 2**30))


def test_emulation_errors_are_carvers():
    assert issubclass(EmulationError, CarverError)
