"""AMD's loads, arithmetic, barriers and Tensor Data Mover in the emulator."""

import ml_dtypes
import numpy as np
import pytest
from emulator_amd_kernels import (
    WAVES,
    barrier,
    do,
    emulate,
    kernel,
    lds,
    load,
    pure,
    random_bytes,
    signal,
    store,
    target,
    vector,
    wait,
    wait_for_lds,
)
from emulator_kernels import u32, when
from tvm import tirx
from tvm.tirx.script import builder as T

from carver.emulator import EmulationError, run


def exchange(gpu, between, dtype="uint32", count=4, skew=0, size=None, seed=0):
    """Two waves reverse the threads' pieces through the end of LDS. Return the result, and what it should be."""
    threads, piece = 2 * WAVES[gpu], np.dtype(dtype).itemsize * count
    size = size or threads * piece
    start, data = size - threads * piece, random_bytes(threads, piece)

    def emit(thread, source, out):
        shared = lds(size)
        store(shared[start + thread * piece], load(source[thread, skew], dtype, count))
        between(gpu)
        store(out[thread, 0], load(shared[start + (threads - 1 - thread) * piece], dtype, count))

    return emulate(emit, gpu, data, np.zeros_like(data), waves=2, seed=seed), data[::-1]


def fenced(gpu):
    wait_for_lds(gpu)
    barrier(gpu)


@pytest.mark.parametrize(
    ("gpu", "dtype", "count", "kib"),
    [
        ("gfx942", "uint8", 2, 64),
        ("gfx950", "uint16", 2, 160),
        ("gfx1201", "uint32", 2, 64),
        ("gfx1250", "uint32", 4, 320),
    ],
)
def test_waves_exchange_vectors_through_all_of_lds_and_no_more(gpu, dtype, count, kib):
    np.testing.assert_array_equal(*exchange(gpu, fenced, dtype, count, size=kib << 10))
    with pytest.raises(EmulationError, match=f"{gpu} has {kib << 10}"):
        exchange(gpu, fenced, dtype, count, size=(kib << 10) + 16)


def test_a_vector_must_be_aligned_as_a_whole():
    with pytest.raises(EmulationError, match="misaligned read of 16 bytes"):
        emulate(lambda t, a: store(a[16 * t], load(a[16 * t + 4])), "gfx942", random_bytes(2048))


@pytest.mark.parametrize(
    ("gpu", "between"),
    [
        ("gfx942", barrier),
        ("gfx942", lambda gpu: (barrier(gpu), wait_for_lds(gpu))),
        ("gfx950", lambda gpu: (do("amdgcn.s.waitcnt", T.int32(0x0F70)), barrier(gpu))),  # vmcnt(0)
        ("gfx950", lambda gpu: T.evaluate(T.tvm_storage_sync("shared"))),
        ("gfx1201", barrier),
        ("gfx1201", lambda gpu: (do("amdgcn.s.wait.dscnt", T.int16(1)), barrier(gpu))),
        ("gfx1250", lambda gpu: (signal(), wait_for_lds(gpu), wait())),
    ],
)
def test_a_barrier_without_a_wait_before_it_leaves_a_race(gpu, between):
    with pytest.raises(EmulationError, match=r"race: read of byte \d+ of shared buffer S, written in"):
        exchange(gpu, between)


def test_tvms_barrier_serves_after_a_wait():
    np.testing.assert_array_equal(
        *exchange("gfx1201", lambda gpu: (wait_for_lds(gpu), T.evaluate(T.tvm_storage_sync("shared"))))
    )


@pytest.mark.parametrize("gpu", ["gfx942", "gfx1201"])
def test_a_read_needs_a_wait_before_another_wave_overwrites_it(gpu):
    threads = 2 * WAVES[gpu]
    data = random_bytes(threads, 16)

    def swap_twice(second):
        def emit(thread, source, out):
            shared, value = lds(16 * threads), load(source[thread, 0])
            for _ in range(2):
                store(shared[16 * thread], value)
                fenced(gpu)
                value = load(shared[16 * (threads - 1 - thread)])
                second(gpu)
            store(out[thread, 0], value)

        return emulate(emit, gpu, data, np.zeros_like(data), waves=2)

    np.testing.assert_array_equal(swap_twice(fenced), data)
    with pytest.raises(EmulationError, match=r"race: write of byte \d+ of shared buffer S, read in"):
        swap_twice(barrier)


def part_of_a_wave(thread):
    with when(thread < 32):
        barrier("gfx942")


@pytest.mark.parametrize(
    ("gpu", "emit", "report"),
    [
        ("gfx942", lambda t: signal(), "gfx942 has no instruction llvm.amdgcn.s.barrier.signal"),
        ("gfx1201", lambda t: wait_for_lds("gfx942"), "gfx1201 has no instruction llvm.amdgcn.s.waitcnt"),
        ("gfx1201", lambda t: do("amdgcn.s.wait.tensorcnt", T.int16(0)), "gfx1201 has no instruction"),
        ("gfx942", lambda t: do("amdgcn.s.sleep", T.int32(1)), "unknown instruction llvm.amdgcn.s.sleep"),
        ("gfx1250", lambda t: do("amdgcn.s.wait.dscnt", T.int32(0)), r"is \(int16\) -> void, not \(int32\)"),
        ("gfx1250", lambda t: wait(), "without having signalled"),
        ("gfx1250", lambda t: (signal(), signal()), "signals the barrier twice"),
        ("gfx942", part_of_a_wave, "only part of the wave"),
    ],
)
def test_misused_instructions_are_reported(gpu, emit, report):
    with pytest.raises(EmulationError, match=report):
        emulate(lambda t, out: (emit(t), T.buffer_store(out, t, [t])), gpu, np.zeros(64, np.int32))


def test_a_wave_of_the_wrong_size_is_reported():
    arrays = [np.zeros(64, np.int32)]
    with pytest.raises(EmulationError, match="gfx942 has 64 lanes, not 32"):
        run(kernel(lambda t, out: T.buffer_store(out, t, [t]), "gfx942", arrays), target("gfx942", 32), arrays)


def elementwise(formula, dtype, *columns):
    """Return `formula` of each row of `columns`, computed by a thread of its own."""

    def emit(thread, *buffers):
        with when(thread < len(columns[0])):
            T.buffer_store(buffers[-1], formula(*(buffer[thread] for buffer in buffers[:-1])), [thread])

    return emulate(emit, "gfx942", *columns, np.zeros(len(columns[0]), dtype)).tolist()


def test_perm_selects_bytes_signs_and_constants():
    expected = {0x03020100: 0x33229100, 0x04050607: 0x445566F7, 0x0B0A0908: 0xFF0000FF, 0xFF0D0C07: 0xFFFF00F7}
    selectors = np.array(list(expected), np.uint32)
    got = elementwise(lambda s: pure("uint32", "amdgcn.perm", u32(0xF7665544), u32(0x33229100), s), "uint32", selectors)
    assert got == list(expected.values())


def test_fma_rounds_once():
    # The first product is 2 ** -24 - 2 ** -70, just short of the tie that a sum in float64 would make of it.
    a, b, c = np.float32([[2**-24 + 2**-47, 1 + 2**-12], [1 - 2**-23, 1 + 2**-12], [1 + 2**-23, -1]])
    assert elementwise(lambda *x: pure("float32", "fma", *x), "float32", a, b, c) == [1 + 2**-23, 2**-11 + 2**-24]


def test_pairs_of_halves_are_computed_in_one_word():
    def formula(*words):
        a, b, c = (tirx.reinterpret("float16x2", word) for word in words)
        return tirx.reinterpret("uint32", pure("float16x2", "fma", a, b, c) * tirx.Broadcast(T.float16(2), 2) - a + a)

    words = np.float16([[2**-10 + 2**-16, 3], [2**10 + 2**4, 5], [-1, 7]]).view(np.uint32)
    assert np.uint32(elementwise(formula, "uint32", *words)).view(np.float16).tolist() == [2**-4 + 2**-11, 44]


def test_readfirstlane_reads_the_first_active_lane():
    def emit(thread, out):
        do("amdgcn.sched.barrier", T.int32(0))
        with when(thread >= 5):
            T.buffer_store(out, pure("int32", "amdgcn.readfirstlane", thread), [thread])

    assert emulate(emit, "gfx942", np.zeros(128, np.int32), waves=2).tolist() == [0] * 5 + [5] * 59 + [64] * 64


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fnuz])
def test_narrow_floats_are_reached_through_integer_views(dtype):
    data = random_bytes(1024).view(dtype)

    def emit(thread, *buffers):
        source, out = (T.decl_buffer((1024,), "uint8", data=buffer.data) for buffer in buffers)
        store(out[16 * thread], load(source[16 * thread]))

    assert emulate(emit, "gfx942", data, np.zeros_like(data)).tobytes() == data.tobytes()


def tensor_load(origin, *, tile, extent=None, stride, log_bytes=0, at=0, flags=0, first_word=1):
    """Write the descriptor word by word. Shapes are rows, then columns."""
    address = T.Bind(T.call_pure_extern("uint64", "carver_global_address", T.address_of(origin)))
    rows, columns = extent or tile
    first = [first_word, at, address, u32(address >> T.uint64(32)) | u32(1 << 31)]
    second = [log_bytes << 16 | flags, (columns & 0xFFFF) << 16, columns >> 16 | (rows & 0xFFFF) << 16]
    second += [rows >> 16 | tile[1] << 16, tile[0], stride, 0, 0]
    groups = [vector([u32(word) for word in words]) for words in (first, second, [0] * 4, [0] * 4)]
    do("amdgcn.tensor.load.to.lds", *groups, T.int32(0))


def wait_for_tensors(pending=0):
    do("amdgcn.s.wait.tensorcnt", T.int16(pending))


def padding(interval_code, amount_code):
    return 1 << 20 | interval_code << 22 | amount_code << 25


@pytest.mark.parametrize(
    ("dtype", "extent", "flags", "pitch"),
    [
        ("uint8", (8, 64), 0, 64),
        ("uint8", (5, 37), padding(3, 3), 80),  # 4 words after every 16
        ("uint16", (70000, 9), padding(3, 7), 96),
        ("uint32", (3, 70000), 0, 64),
        ("uint64", (0, 8), 0, 64),
    ],
)
def test_a_tensor_load_pads_and_clips_its_tile(dtype, extent, flags, pitch):
    size = np.dtype(dtype).itemsize
    data, columns = random_bytes(12, 104).view(dtype), 64 // size

    def emit(thread, source, out):
        shared = lds(32 + 8 * pitch)
        shape = {"tile": (8, columns), "extent": extent, "stride": data.shape[1], "log_bytes": size.bit_length() - 1}
        tensor_load(source[2, 3], **shape, at=32, flags=flags)
        wait_for_tensors()
        store(out[thread // 4, thread % 4 * 16 // size], load(shared[32 + thread // 4 * pitch + thread % 4 * 16]))

    expected = np.zeros((8, columns), dtype)
    expected[: extent[0], : extent[1]] = data[2:10, 3 : 3 + columns][: extent[0], : extent[1]]
    np.testing.assert_array_equal(emulate(emit, "gfx1250", data, np.ones_like(expected)), expected)


def pipeline(pending=1, after_wait=barrier, after_read=fenced, waves=2, seed=0):
    """Wave 0 streams four tiles through two stages, and every wave reads them."""
    data = random_bytes(4, 512)

    def emit(thread, source, out):
        shared = lds(1024)

        def fetch(step):
            with when(thread < 32):
                stage = T.call_pure_extern("uint32", "carver_shared_address", T.address_of(shared[step % 2 * 512]))
                tensor_load(source[step, 0], tile=(8, 64), stride=64, at=stage)

        fetch(0)
        for step in range(4):
            if step < 3:
                fetch(step + 1)
            wait_for_tensors(pending if step < 3 else 0)
            after_wait("gfx1250")
            store(out[step, thread % 32 * 16], load(shared[step % 2 * 512 + thread % 32 * 16]))
            after_read("gfx1250")

    return emulate(emit, "gfx1250", data, np.zeros_like(data), waves=waves, seed=seed), data


@pytest.mark.parametrize("seed", range(2))
def test_tensor_loads_complete_in_order(seed):
    np.testing.assert_array_equal(*pipeline(seed=seed))


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ({"pending": 2}, "race: read .* written in a tensor load"),
        ({"after_wait": wait_for_lds}, "thread 32: (race: read|read of unwritten)"),
        ({"after_read": barrier}, "race: write .* read in an access"),
        ({"after_read": wait_for_lds}, "race: "),
        ({"after_read": barrier, "waves": 1}, "race: write .* read in an access by warp 0"),
    ],
)
def test_a_tensor_load_races_without_its_waits(fault, report):
    with pytest.raises(EmulationError, match=report):
        pipeline(**fault)


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (lambda t: {"at": t * 16}, "thread 1: group 0 .* same in every lane"),
        (lambda t: {"first_word": 0}, "count 1 and type 2, not 0 and 2"),
        (lambda t: {"first_word": 5}, "bit 2 of group 0"),
        (lambda t: {"flags": 1 << 19}, "bit 19 of group 1"),
        (lambda t: {"stride": 80}, "out-of-bounds read .* global buffer P0"),
        (lambda t: {"at": 528}, "out-of-bounds write .* shared buffer S"),
        (lambda t: {"flags": padding(3, 3)}, "read of unwritten byte 64"),
    ],
)
def test_a_wrong_tensor_descriptor_is_reported(change, report):
    def emit(thread, data):
        shared = lds(1024)
        tensor_load(data[0], **{"tile": (8, 64), "stride": 64, **change(thread)})
        wait_for_tensors()
        store(data[16 * thread], load(shared[16 * thread]))

    with pytest.raises(EmulationError, match=report):
        emulate(emit, "gfx1250", random_bytes(512))
