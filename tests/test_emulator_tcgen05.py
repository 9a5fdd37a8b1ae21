"""Tensor memory and tcgen05 in the emulator: exact against NumPy, and loud about each planted fault."""

from functools import partial

import numpy as np
import pytest
from emulator_kernels import (
    BITS,
    BLACKWELL,
    Shared,
    cluster_sync,
    elements,
    emulate,
    grid,
    local,
    operand,
    packed,
    padded,
    poisoned,
    ptx,
    scaled,
    store,
    sync,
    u32,
    when,
)
from emulator_tcgen05_kernels import (
    AFTER,
    allocate,
    commit,
    dense_mma,
    free,
    instruction_descriptor,
    matrix,
    own_lanes,
    scale_chunks,
    scaled_ring,
)

from carver.emulator import EmulationError

blackwell = partial(emulate, target=BLACKWELL)
K_MAJOR = {"span": 32, "stride": 256}


def ring(
    kind="mxf8f6f4", types=("e4m3", "e4m3"), scale="ue8m0", vector="scale_vec::1X", *, n=32, pair=1, seed=0, **options
):
    m, k, block = 256 * pair, 384 if kind == "mxf8f6f4" else 512, 16 if vector in ("scale_vec::4X", "block16") else 32
    a, b = operand((m, k), types[0], 1), operand((n, k), types[1], 2)
    a_scales, b_scales = operand((m, k // block), scale, 3), operand((n, k // block), scale, 4)
    out = blackwell(
        partial(scaled_ring, kind=kind, types=types, scale=scale, vector=vector, pair=pair, **options),
        seed=seed,
        A=packed(a, BITS.get(types[0], 8)),
        B=packed(b, BITS.get(types[1], 8)),
        SA=scale_chunks(a_scales).view(np.uint32),
        SB=scale_chunks(b_scales).view(np.uint32),
        Out=poisoned((m, n)),
    )
    return out, scaled(a, a_scales) @ scaled(b, b_scales).T


@pytest.mark.parametrize("pair", [1, 2])
@pytest.mark.parametrize(
    ("kind", "types", "scale", "vector", "n"),
    [
        ("mxf8f6f4", ("e4m3", "e5m2"), "ue8m0", "scale_vec::1X", 256),
        ("mxf8f6f4", ("e4m3", "e2m1"), "ue8m0", "block32", 48),
        ("mxf8f6f4", ("e2m3", "e3m2"), "ue8m0", "scale_vec::1X", 16),
        ("mxf4", ("e2m1", "e2m1"), "ue8m0", "scale_vec::2X", 144),
        ("mxf4nvf4", ("e2m1", "e2m1"), "ue8m0", "block32", 32),
        ("mxf4nvf4", ("e2m1", "e2m1"), "ue8m0", "block16", 32),
        ("mxf4nvf4", ("e2m1", "e2m1"), "ue4m3", "scale_vec::4X", 176),
    ],
)
def test_a_block_scaled_ring_is_exact(kind, types, scale, vector, n, pair):
    np.testing.assert_array_equal(*ring(kind, types, scale, vector, n=n, pair=pair, seed=n))


@pytest.mark.parametrize(("pair", "seed"), [(1, 0), (1, 1), (2, 2), (2, 3)])
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("no full wait", r"thread 160: (race: read of|read of unwritten) byte \d+ of shared buffer pool"),
        ("no empty wait", r"thread 128: (race: write of byte \d+ of shared buffer pool|1 arrivals at)"),
        ("no wait for the MMA", r"thread \d+: (read of unwritten|race: read of) lane \d+, column 256 of tensor memory"),
        ("no fence after the wait", r"written in a tcgen05.mma by warp 5 .* no tcgen05.fence::after_thread_sync"),
        ("no wait for the epilogue", r"race: (write|read) of lane \d+, column 256 of tensor memory"),
        ("no wait for the load", r"thread 160: race: write of .* tensor memory, read in a tcgen05.ld .* no wait"),
        ("no fence before the arrival", r"thread 160: race: write of .* no tcgen05.fence::before_thread_sync"),
        ("freed early", r"thread 0: race: frees .* read in a tcgen05.ld|which was freed in a tcgen05.dealloc"),
        ("never freed", r"exited without freeing 256 columns of tensor memory"),
        ("unwritten scales", r"thread 160: read of scales at unwritten lane 0, column 468 of tensor memory"),
        ("accumulates at first", r"accumulation into unwritten lane 0, column 256 of tensor memory"),
        ("assumes column 0", r"column 208 of tensor memory, which is not allocated"),
        ("another warp's lanes", r"warp \d reaches lanes \d+ to \d+ of tensor memory in halves, not 0 to 31"),
    ],
)
def test_a_fault_in_the_ring_is_reported(fault, report, pair, seed):
    with pytest.raises(EmulationError, match=report):
        ring(fault=fault, pair=pair, seed=seed)


def test_only_a_copy_for_a_pair_may_signal_the_peer():
    with pytest.raises(EmulationError, match="mbarrier must be in the block that receives the bytes"):
        ring(fault="no cta_group on the copy", pair=2)


def test_a_wrong_scale_index_gives_wrong_sums():
    out, expected = ring(fault="wrong scale index")
    assert (out != expected).mean() > 0.5


def place(image, start, values, name, span, k_major):
    """Write an operand as 9.7.16.3.3 lays it out, an element at a time, and return its descriptor's fields."""
    data = padded(values, BITS[name]) if name in BITS else values.view(np.uint8)
    size = values.itemsize
    row, byte = np.indices(data.shape)
    if k_major:
        leading, stride = 128, max(8 * span, 256)
        address = row // 8 * stride + row % 8 * span + (byte // 16 * leading + byte % 16 if span == 16 else byte)
    else:
        along, k = row * size + byte % size, byte // size
        address = along // span * 32 * span + along % span + k * span
        leading, stride = (8 * span, 32 * span) if span == 16 else (32 * span, 8 * span)
    image[start + (address ^ address // 128 % (span // 16) * 16)] = data
    return {"span": span, "leading": leading, "stride": stride}


def dense(
    kind, types, n, *, span=32, k_major=(True, True), a_in_shared=True, flip=0, out_type=None, b_fields=(), **options
):
    k, image = 16 if kind == "f16" else 32, np.zeros(65536, np.uint8)
    a, b = operand((128, k), types[0], 1), operand((n, k), types[1], 2)
    a_layout, b_layout = (
        place(image, 0, a, types[0], span, k_major[0]),
        place(image, 32768, b, types[1], span, k_major[1]),
    )
    bits = instruction_descriptor(kind, *types, 128, n) | (not k_major[0]) << 15 | (not k_major[1]) << 16
    layouts = {"a_layout": a_layout if a_in_shared else None, "b_layout": {**b_layout, **dict(b_fields)}}
    out = blackwell(
        partial(dense_mma, kind=kind, bits=bits ^ flip, **layouts, **options),
        Image=image,
        A=(a.view(np.uint8) << (2 if types[0] == "e2m1" else 0)).view(np.uint32),
        Out=np.full((128, n), 12345, out_type or ("int32" if kind == "i8" else "float32")),
    )
    return out, a.astype(float) @ b.astype(float).T


@pytest.mark.parametrize("span", [16, 32, 64, 128])
@pytest.mark.parametrize("k_major", [(True, False), (False, True)])
@pytest.mark.parametrize(("kind", "types"), [("f16", ("bf16", "bf16")), ("f8f6f4", ("e5m2", "e4m3"))])
def test_every_canonical_layout_is_read(kind, types, k_major, span):
    np.testing.assert_array_equal(*dense(kind, types, 144, span=span, k_major=k_major))


@pytest.mark.parametrize("a_in_shared", [True, False])
@pytest.mark.parametrize(
    ("kind", "types"),
    [("f16", ("f16", "f16")), ("i8", ("u8", "s8")), ("f8f6f4", ("e2m1", "e2m3")), ("f8f6f4", ("e3m2", "e2m1"))],
)
def test_dense_kinds_accumulate(kind, types, a_in_shared):
    out, product = dense(kind, types, 24, a_in_shared=a_in_shared, times=2)
    np.testing.assert_array_equal(out, 2 * product)


def test_an_operand_is_negated():
    out, product = dense("f16", ("f16", "f16"), 8, flip=1 << 14)
    np.testing.assert_array_equal(out, -product)


def test_a_half_precision_result_is_in_the_low_half_of_its_word():
    out, product = dense("f16", ("f16", "f16"), 8, flip=1 << 4, out_type="uint32", times=2)
    np.testing.assert_array_equal(out, (2 * product).astype(np.float16).view(np.uint16))


def test_a_disabled_lane_keeps_its_value():
    out, product = dense("f16", ("f16", "f16"), 8, disabled=0b100)
    product[34] = 0
    np.testing.assert_array_equal(out, product)


@pytest.mark.parametrize(
    ("kind", "types", "n", "options", "report"),
    [
        ("f16", ("f16", "bf16"), 8, {}, "f16 cannot be multiplied by bf16"),
        ("f16", ("f16", "f16"), 8, {"flip": 1 << 6 | 1 << 2}, r"bits \[2, 6\] must be zero"),
        ("f16", ("f16", "f16"), 8, {"flip": 2 << 4}, "no such type of D"),
        ("f16", ("f16", "f16"), 8, {"flip": 3 << 27}, "M is one of .* not 256"),
        ("f16", ("f16", "f16"), 8, {"flip": 3 << 26}, "no semantics for M = 64"),
        ("f16", ("f16", "f16"), 8, {"flip": 1 << 22}, "up to 256 here, not 264"),
        ("f16", ("f16", "f16"), 8, {"flip": 1 << 15, "a_in_shared": False}, "K-major in tensor memory"),
        ("f16", ("f16", "f16"), 8, {"b_fields": {"version": 0}}, "bits 46 to 48 must be 0b001"),
        ("i8", ("s8", "s8"), 40, {}, "N is a multiple of 16"),
        ("f8f6f4", ("e4m3", "e4m3"), 8, {"flip": 1 << 16}, "N is a multiple of 16"),
        ("f8f6f4", ("e2m1", "e4m3"), 8, {"flip": 1 << 15}, "A is e2m1, which must be K-major"),
        ("f8f6f4", ("e4m3", "e4m3"), 8, {"flip": 2 << 10}, "no such type of B"),
    ],
)
def test_an_illegal_descriptor_is_refused(kind, types, n, options, report):
    with pytest.raises(EmulationError, match=report):
        dense(kind, types, n, **options)


def test_a_scale_type_must_suit_its_vector():
    with pytest.raises(EmulationError, match="does not take ue4m3 scales in vectors of 2"):
        ring("mxf4nvf4", ("e2m1", "e2m1"), "ue4m3", "scale_vec::2X")


@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(("shape", "width"), [("16x128b.x4", 1), ("16x256b.x2", 2)])
def test_the_sixteen_lane_shapes_hold_what_cute_says(shape, width, stores):
    def emit(source, out):
        with grid(1, 128) as (_, thread):
            base, registers = allocate(Shared(16), 0, thread, 32) + own_lanes(thread), local("registers", 16)
            whole = [("32x32b.x16", base, 0, 16)]
            halves = [(shape, base + u32(16 * half << 16), 8 * half, 8) for half in range(2)]
            for form, address, first, count in halves if stores else whole:
                ptx(f"tcgen05.st.sync.aligned.{form}.b32", address, *[source[thread, first + i] for i in range(count)])
            ptx("tcgen05.wait::st.sync.aligned")
            for form, address, first, count in whole if stores else halves:
                ptx(f"tcgen05.ld.sync.aligned.{form}.b32", *elements(registers, first, count), address)
            ptx("tcgen05.wait::ld.sync.aligned")
            for i in range(16):
                store(out, [thread, i], registers[i])
            sync()
            free(base, thread, 32)

    cells = np.arange(128 * 16, dtype=np.uint32).reshape(128, 16)
    # The axes are warp, half, 8 lanes down, group, repeat, thread in the group, neighbour.
    held = cells.reshape(4, 2, 2, 8, -1, 4, width).transpose(0, 3, 5, 1, 4, 2, 6).reshape(128, 16)
    source, expected = (held, cells) if stores else (cells, held)
    np.testing.assert_array_equal(blackwell(emit, Source=source, Out=np.zeros_like(cells)), expected)


@pytest.mark.parametrize(
    ("steps", "report"),
    [
        ([48], "power of two from 32 to 512 columns, not 48"),
        ([32, 64], "must not grow"),
        ([256, 256, 256], "no room"),
        (["relinquish", 32], "after tcgen05.relinquish_alloc_permit"),
        ([64, "free"], "frees 32 columns at 0x0 of tensor memory, which is no allocation"),
        ([32, "pair"], "cannot mix"),
        (["pair"], "needs a cluster of whole pairs"),
    ],
)
def test_the_allocator_has_rules(steps, report):
    def emit(out):
        with grid(1, 32) as (_, thread):
            shared = Shared(16)
            for step in steps:
                if step == "free":
                    free(u32(0), thread, 32)
                elif isinstance(step, str):
                    ptx(f"tcgen05.relinquish_alloc_permit.cta_group::{1 + (step == 'pair')}.sync.aligned")
                else:
                    ptx("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32", shared(0), u32(step))

    with pytest.raises(EmulationError, match=report):
        blackwell(emit, Out=poisoned(1))


def test_a_pair_that_frees_on_two_sides_of_a_barrier_deadlocks():
    def emit(out):
        with grid(2, 32, cluster=2) as (rank, thread):
            base = allocate(Shared(16), 0, thread, 32, pair=2)
            for side in range(2):
                with when(rank == side):
                    free(base, thread, 32, pair=2)
                cluster_sync()

    with pytest.raises(EmulationError, match=r"deadlock:\n.* waits for its peer's tcgen05.dealloc"):
        blackwell(emit, Out=poisoned(1))


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("no wait", r"thread 0: race: frees lane 0, column 480 of tensor memory, written in a tcgen05.mma"),
        ("another thread commits", r"race: frees .* written in a tcgen05.mma"),
        ("the whole warp issues", r"one thread issues tcgen05.mma.* not 32"),
        ("another shape follows", r"race: write of .* written in a tcgen05.mma"),
        ("no proxy fence", r"asynchronous read of byte 0 of shared buffer pool.* no proxy fence"),
        ("source overwritten", r"race: write of byte 0 of shared buffer pool, read in a tcgen05.mma"),
    ],
)
def test_an_mma_is_over_only_once_its_own_thread_has_committed_it(fault, report):
    def emit(out):
        with grid(1, 32) as (_, thread):
            shared = Shared(4096 + 32)
            for i in range(8):
                ptx("st.shared.v4.b32", shared(512 * i + 16 * thread), *[u32(0)] * 4)
            if fault != "no proxy fence":
                ptx("fence.proxy.async.shared::cta")
            ptx("mbarrier.init.shared.b64", shared(4096), u32(1), pred=thread < 1)
            base, zeros = allocate(shared, 4112, thread, 32), matrix(shared(0), **K_MAJOR)
            ptx(AFTER)
            with when(thread < (32 if fault == "the whole warp issues" else 1)):
                for n in (8, 16 if fault == "another shape follows" else 8):
                    bits = u32(instruction_descriptor("f16", "f16", "f16", 128, n))
                    ptx("tcgen05.mma.cta_group::1.kind::f16", base, zeros, zeros, bits, *[u32(0)] * 4, False)
            with when(thread == int(fault == "another thread commits")):
                commit(shared(4096))
            if fault == "source overwritten":
                ptx("st.shared.b32", shared(0), u32(0))
            if fault != "no wait":
                shared.wait(4096, 0)
            free(base, thread, 32)

    with pytest.raises(EmulationError, match=report):
        blackwell(emit, Out=poisoned(1))
