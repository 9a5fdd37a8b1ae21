"""Single PTX instructions against the PTX ISA's own formulas and NumPy."""

from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np
import pytest
from emulator_kernels import (
    BULK_LOAD,
    TENSOR_LOAD,
    Shared,
    descriptor,
    elements,
    emulate,
    grid,
    local,
    poisoned,
    ptx,
    small_integers,
    store,
    sync,
    tensor_map,
    u32,
    when,
    write_accumulator,
)
from tvm import tirx
from tvm.tirx.script import builder as T

from carver._tir import numpy_dtype
from carver.emulator import EmulationError
from carver.errors import Unsupported


def on_words(opcode, operands, *immediates):
    """Apply an instruction to each column of `operands`."""

    def kernel(words, out):
        with grid(1, operands.shape[1]) as (_, thread):
            result = local("result", 1)
            ptx(opcode, result[0], *[words[i, thread] for i in range(len(operands))], *immediates)
            store(out, thread, result[0])

    return emulate(kernel, Words=operands, Out=np.zeros(operands.shape[1], np.uint32))


def test_lop3_turns_the_manuals_three_masks_into_its_table():
    def kernel(out):
        with grid(1, 1):
            result = local("result", 1)
            for table in range(256):
                ptx("lop3.b32", result[0], u32(0xF0F0F0F0), u32(0xCCCCCCCC), u32(0xAAAAAAAA), table)
                store(out, table, result[0])

    np.testing.assert_array_equal(emulate(kernel, Out=np.zeros(256, np.uint32)), np.arange(256) * 0x01010101)


def test_prmt_picks_bytes_and_spreads_signs():
    cases = {0x3210: 0x83221100, 0x7654: 0xF7665544, 0x0426: 0x00442266, 0xFFFFF9B1: 0xFF00FF11}
    operands = np.array([[0x83221100] * 4, [0xF7665544] * 4, list(cases)], np.uint32)
    assert on_words("prmt.b32", operands).tolist() == list(cases.values())
    assert on_words("prmt.b32", operands[:2], u32(0xF9B1)).tolist() == [0xFF00FF11] * 4


def rounded_once(exact, dtype):
    """Return the nearest value of a 16-bit type, with ties to the even code."""
    guess = int(np.array(float(exact)).astype(dtype).view(np.uint16))
    codes = [code for code in (guess - 1, guess, guess + 1) if code >= 0 and code & 0x7FFF != 0x7FFF]
    return min(codes, key=lambda code: (abs(Fraction(float(np.uint16(code).view(dtype))) - exact), code % 2))


@pytest.mark.parametrize(("kind", "dtype"), [("f16", "float16"), ("bf16", "bfloat16")])
@pytest.mark.parametrize(
    ("opcode", "count", "formula"),
    [
        ("fma.rn", 3, lambda a, b, c: a * b + c),
        ("mul.rn", 2, lambda a, b: a * b),
        ("add.rn", 2, lambda a, b: a + b),
        ("sub.rn", 2, lambda a, b: a - b),
    ],
)
def test_half_arithmetic_rounds_once(opcode, count, formula, kind, dtype):
    dtype = numpy_dtype(dtype)
    values = np.random.default_rng(0).normal(size=(3, 128)).astype(dtype)
    # Products that lie halfway between two values, and addends that only just decide the tie.
    odd, tiny = (2049 // 3, 2.0**-24) if kind == "f16" else (261 // 3, 2.0**-70)
    values[:, :4] = np.array([[3, 3, -3, -3], [odd] * 4, [tiny, -tiny, tiny, -tiny]]).astype(dtype)
    expected = [rounded_once(formula(*[Fraction(float(x)) for x in column]), dtype) for column in values[:count].T]
    assert on_words(f"{opcode}.{kind}x2", values[:count].view(np.uint32)).view(np.uint16).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "dtype", "sums"),
    [
        ("f16", "float16", "float32"),
        ("bf16", "bfloat16", "float32"),
        ("e4m3", "float8_e4m3fn", "float32"),
        ("s8", "int8", "int32"),
    ],
)
def test_mma_follows_the_manuals_fragment_tables(kind, dtype, sums):
    per = 4 // numpy_dtype(dtype).itemsize
    k, total = 8 * per, {"float32": "f32", "int32": "s32"}[sums]
    a, b, c = small_integers((16, k), dtype, 1), small_integers((k, 8), dtype, 2), small_integers((16, 8), sums, 3)

    def fragments(matrix, count, position):
        return np.array([[matrix[position(*divmod(lane, 4), i)] for i in range(count)] for lane in range(32)])

    def in_a(group, thread, i):
        return group if i < per or 2 * per <= i < 3 * per else group + 8, thread * per + i % per + (
            i >= 2 * per
        ) * k // 2

    def in_b(group, thread, i):
        return thread * per + i % per + (i >= per) * k // 2, group

    def in_c(group, thread, i):
        return group + 8 * (i >= 2), thread * 2 + (i & 1)

    def kernel(*buffers):
        with grid(1, 32) as (_, lane):
            result = local("result", 4, str(buffers[3].dtype))
            operands = [buffer[lane, i] for buffer in buffers[:3] for i in range(int(buffer.shape[1]))]
            ptx(f"mma.sync.aligned.m16n8k{k}.row.col.{total}.{kind}.{kind}.{total}", *elements(result, 0, 4), *operands)
            for i in range(4):
                store(buffers[3], [lane, i], result[i])

    words = {"A": fragments(a, 4 * per, in_a).view(np.uint32), "B": fragments(b, 2 * per, in_b).view(np.uint32)}
    # TVM wants integer accumulators in unsigned registers.
    addend = fragments(c, 4, in_c).view(sums.replace("int", "uint"))
    out = emulate(kernel, **words, C=addend, D=np.full_like(addend, 999)).view(sums)
    np.testing.assert_array_equal(out, fragments(a.astype(float) @ b.astype(float) + c, 4, in_c))


def fill(shared, words, thread, threads):
    with T.serial(0, int(words.shape[0]) // threads) as i:
        ptx("st.shared.b32", shared(4 * (i * threads + thread)), words[i * threads + thread])


@pytest.mark.parametrize(("count", "trans"), list(product([1, 2, 4], ["", ".trans"])))
def test_ldmatrix_gives_each_lane_two_neighbours_and_stmatrix_undoes_it(count, trans):
    matrices = np.arange(64 * count, dtype=np.uint16).reshape(count, 8, 8)

    def kernel(words, back, out):
        with grid(1, 32) as (_, lane):
            shared, registers = Shared(256 * count), local("registers", count)
            fill(shared, words, lane, 32)
            # The lanes that supply no row point past the end, and must be ignored.
            pointer, shape = lane * 16 + lane // (8 * count) * 4096, f"sync.aligned.m8n8.x{count}{trans}.shared.b16"
            ptx(f"ldmatrix.{shape}", *elements(registers, 0, count), shared(pointer))
            ptx(f"stmatrix.{shape}", shared(128 * count + pointer), *elements(registers, 0, count))
            for i in range(count):
                store(out, [i, lane], registers[i])
                ptx("ld.shared.b32", registers[i], shared(128 * (count + i) + 4 * lane))
                store(back, 32 * i + lane, registers[i])

    words = matrices.ravel().view(np.uint32)
    back = np.zeros_like(words)
    out = emulate(kernel, Words=words, Back=back, Out=np.zeros((count, 32), np.uint32)).view(np.uint16)
    for i, lane, j in product(range(count), range(32), range(2)):
        row, column = lane // 4, lane % 4 * 2 + j
        assert out[i, 2 * lane + j] == (matrices[i, column, row] if trans else matrices[i, row, column])
    np.testing.assert_array_equal(back, words)


def swizzled(byte, span):
    """The manual's Swizzle<B, 4, 3>, bit by bit."""
    for bit in range((span // 16).bit_length() - 1):
        byte ^= (byte >> (7 + bit) & 1) << (4 + bit)
    return byte


def canonical_image(matrix, span, k_major, leading, stride):
    """Lay out rows by k in 8 KiB by the table in "Canonical Layouts", whose entries are (extent, stride) trees."""
    t, w = 16 // matrix.itemsize, span // 16
    lbo, sbo = leading // matrix.itemsize, stride // matrix.itemsize
    if k_major:
        modes = [(8, w * t), (64, sbo)], [(t, 1), (2, lbo if w == 1 else t)]
    else:
        modes = [(t, 1), (w, t), (64, sbo if w == 1 else lbo)], [(8, w * t), (2, lbo if w == 1 else sbo)]
    image = np.zeros(8192 // matrix.itemsize, matrix.dtype)
    for coordinates in np.ndindex(matrix.shape):
        offset = 0
        for coordinate, mode in zip(coordinates, modes, strict=True):
            for extent, step in mode:
                coordinate, digit = divmod(coordinate, extent)
                offset += digit * step
        image[swizzled(offset * matrix.itemsize, span) // matrix.itemsize] = matrix[coordinates]
    return image.view(np.uint32)


@pytest.mark.parametrize(("m", "k"), [(8, 4), (16, 4), (16, 8), (16, 16)])
def test_mma_in_float64_follows_the_manuals_fragment_tables(m, k):
    a, b, c = (small_integers(shape, "float64", seed) for seed, shape in enumerate([(m, k), (k, 8), (m, 8)]))

    def kernel(a, b, c, out):
        with grid(1, 32) as (_, lane):
            group, thread, result = lane // 4, lane % 4, local("result", m // 4, "float64")
            if m == 8:
                left = [a[group, thread]]
            else:
                left = [a[group + 8 * (i % 2), 2 * (i - i % 2) + thread] for i in range(k // 2)]
            right = [b[thread + 4 * i, group] for i in range(k // 4)]
            places = [[group + 8 * (i >= 2), 2 * thread + i % 2] for i in range(m // 4)]
            operands = [*elements(result, 0, m // 4), *left, *right, *(c[i, j] for i, j in places)]
            ptx(f"mma.sync.aligned.m{m}n8k{k}.row.col.f64.f64.f64.f64", *operands)
            for i, place in enumerate(places):
                store(out, place, result[i])

    np.testing.assert_array_equal(emulate(kernel, A=a, B=b, C=c, Out=np.full((m, 8), np.nan)), a @ b + c)


def wgmma_from_shared(span, k_major, kind="f16", dtype="float16", fenced=True):
    k = 32 // numpy_dtype(dtype).itemsize
    a, b = small_integers((64, k), dtype, 1), small_integers((48, k), dtype, 2)
    leading, stride = (4096, 8 * span) if k_major else (8 * span, 4096) if span > 16 else (4096, 128)
    sums, total = ("uint32", "s32") if kind == "s8" else ("float32", "f32")
    options = {"f16": [-1, 1, int(not k_major), int(not k_major)], "e5m2": [1, -1], "s8": []}[kind]

    def kernel(words, out):
        with grid(1, 128) as (_, thread):
            shared, accumulator = Shared(16384), local("accumulator", 24, sums)
            fill(shared, words, thread, 128)
            if fenced:
                ptx("fence.proxy.async.shared::cta")
            sync()
            ptx("wgmma.fence.sync.aligned")
            matrices = [descriptor(shared(start), span=span, leading=leading, stride=stride) for start in (0, 8192)]
            for accumulates in (False, True):
                operands = [*elements(accumulator, 0, 24), *matrices, accumulates, *options]
                ptx(f"wgmma.mma_async.sync.aligned.m64n48k{k}.{total}.{kind}.{kind}", *operands)
            ptx("wgmma.commit_group.sync.aligned")
            ptx("wgmma.wait_group.sync.aligned", 0)
            write_accumulator(out, accumulator, 24, thread // 32 * 16, 0, thread % 32)

    words = np.concatenate([canonical_image(matrix, span, k_major, leading, stride) for matrix in (a, b)])
    out = emulate(kernel, Words=words, Out=np.full((64, 48), 999, sums)).view(sums.removeprefix("u"))
    np.testing.assert_array_equal(out, (-2 if options else 2) * a.astype(float) @ b.astype(float).T)


@pytest.mark.parametrize(("span", "k_major"), list(product([16, 32, 64, 128], [True, False])))
def test_wgmma_reads_every_canonical_layout(span, k_major):
    wgmma_from_shared(span, k_major)


@pytest.mark.parametrize(("kind", "dtype"), [("e5m2", "float8_e5m2"), ("s8", "int8")])
def test_wgmma_takes_eight_bit_types(kind, dtype):
    wgmma_from_shared(64, True, kind, dtype)


def test_wgmma_does_not_see_ordinary_stores_without_a_proxy_fence():
    with pytest.raises(EmulationError, match=r"asynchronous read of .* no proxy fence"):
        wgmma_from_shared(128, True, fenced=False)


def load_box(tensor, box, corner, span=16, destination=0, **options):
    """Return the bytes of shared memory after one TMA load."""
    size = int(np.prod(box)) * tensor.itemsize

    def kernel(source, out):
        source_map = tensor_map(source, box, span, **options)
        with grid(1, 1):
            shared, word = Shared(size + 136), local("word", 1)
            barrier = shared(size + 128)
            ptx("mbarrier.init.shared.b64", barrier, u32(1))
            ptx(TENSOR_LOAD.format(len(corner)), shared(destination), source_map, *corner[::-1], barrier)
            ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, u32(size))
            store(word, 0, u32(0))
            with T.While(word[0] < u32(1)):
                ptx("mbarrier.try_wait.parity.shared.b64", word[0], barrier, u32(0))
            with T.serial(0, size // 4) as i:
                ptx("ld.shared.b32", word[0], shared(4 * i))
                store(out, i, word[0])

    return emulate(kernel, Source=tensor, Out=np.zeros(size // 4, np.uint32)).view(tensor.dtype)


@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_tma_swizzles_a_box_and_fills_what_lies_outside_with_zeros(span):
    tensor = np.arange(1, 1 + 3 * 9 * 48, dtype=np.uint16).reshape(3, 9, 48)
    box = np.pad(tensor, ((0, 1), (2, 4), (0, 64)))[2:4, :12, 40 : 40 + span // 2].ravel()
    image = load_box(tensor, (2, 12, span // 2), (2, -2, 40), span)
    np.testing.assert_array_equal(image[[swizzled(2 * i, span) // 2 for i in range(box.size)]], box)


def test_tma_stops_at_a_row_that_ends_within_a_chunk():
    tensor = np.arange(1, 12, dtype=np.uint16)
    assert load_box(tensor, (16,), (0,)).tolist() == [*range(1, 12), *[0] * 5]


@pytest.mark.parametrize(
    ("options", "error", "report"),
    [
        ({"strides": [72]}, EmulationError, r"driver refuses .* Source: strides are multiples of 16"),
        ({"box": (264, 8)}, EmulationError, "extents are 1 to 256"),
        ({"box": (8, 4)}, EmulationError, "rows are multiples of 16 bytes, not 8"),
        ({"box": (8, 32), "span": 32}, EmulationError, "rows of 64 bytes are longer than the swizzle's 32"),
        ({"span": 64}, Unsupported, "fill the swizzle's 64"),
        ({"corner": (0, 4)}, EmulationError, r"misaligned box at \(4, 0\)"),
        ({"corner": (0, 0, 0)}, EmulationError, "a 3-D copy uses a 2-D tensor map"),
        ({"destination": 64}, EmulationError, "misaligned box at byte 64 of shared buffer pool"),
        ({"strides": [256]}, EmulationError, r"out-of-bounds read .* global buffer Source"),
    ],
)
def test_a_bad_tensor_map_or_box_is_reported(options, error, report):
    with pytest.raises(error, match=report):
        load_box(np.zeros((8, 64), np.uint16), **{"box": (8, 8), "corner": (0, 0), **options})


def round_trip(waits):
    def kernel(source, linear, tiled):
        tiled_map = tensor_map(tiled, (4, 8))
        with grid(1, 1):
            shared = Shared(136)
            ptx("mbarrier.init.shared.b64", shared(128), u32(1))
            ptx("mbarrier.arrive.expect_tx.shared.b64", shared(128), u32(128))
            ptx(BULK_LOAD, shared(0), T.address_of(source[4]), u32(128), shared(128))
            shared.wait(128, 0)
            ptx("cp.async.bulk.global.shared::cta.bulk_group", T.address_of(linear[0]), shared(0), u32(128))
            ptx("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group", tiled_map, 4, 0, shared(0))
            ptx("cp.async.bulk.commit_group")
            if waits:
                ptx("cp.async.bulk.wait_group.read", 0)

    linear = poisoned(32)
    return linear, emulate(kernel, Source=np.arange(-4, 32, dtype=np.float32), Linear=linear, Tiled=poisoned((3, 8)))


def test_bulk_stores_copy_back_what_fits():
    linear, tiled = round_trip(waits=True)
    np.testing.assert_array_equal(linear, np.arange(32))
    np.testing.assert_array_equal(tiled, np.hstack([poisoned((3, 4)), np.arange(32).reshape(4, 8)[:3, :4]]))


def test_a_block_must_outlast_its_bulk_stores():
    with pytest.raises(EmulationError, match="exited without waiting for a bulk store"):
        round_trip(waits=False)


def test_cp_async_reads_a_prefix_and_zeroes_the_rest():
    def kernel(source, out):
        with grid(1, 17) as (_, thread):
            shared, words = Shared(17 * 16), local("words", 4)
            ptx("cp.async.cg.shared.global", shared(16 * thread), T.address_of(source[0]), 16, u32(thread))
            ptx("cp.async.wait_all")
            ptx("ld.shared.v4.b32", *elements(words, 0, 4), shared(16 * thread))
            store(out, [thread, tirx.Ramp(0, 1, 4)], words[tirx.Ramp(0, 1, 4)])

    source = np.arange(1, 17, dtype=np.uint8)
    out = emulate(kernel, Source=source, Out=np.ones((17, 4), np.uint32)).view(np.uint8)
    np.testing.assert_array_equal(out, np.tril(np.tile(source, (17, 1)), -1))


def test_an_mbarrier_tracks_the_copies_before_its_arrive_and_no_later_one():
    def kernel(source, out, *, read):
        with grid(1, 1):
            shared, word = Shared(48), local("word", 1)
            ptx("mbarrier.init.shared.b64", shared(32), u32(1))
            ptx("cp.async.cg.shared.global", shared(0), T.address_of(source[0]), 16)
            ptx("cp.async.mbarrier.arrive.shared.b64", shared(32))
            ptx("cp.async.cg.shared.global", shared(16), T.address_of(source[4]), 16)
            ptx("mbarrier.arrive.shared.b64", shared(32), u32(1))
            shared.wait(32, 0)
            ptx("ld.shared.b32", word[0], shared(read))
            ptx("cp.async.wait_all")
            store(out, 0, word[0])

    arrays = {"Source": np.arange(7, 15, dtype=np.uint32), "Out": np.zeros(1, np.uint32)}
    assert emulate(partial(kernel, read=4), **arrays) == 8
    with pytest.raises(EmulationError, match=r"race: read of byte 16 .* written in a cp.async"):
        emulate(partial(kernel, read=16), **arrays)


def test_elect_picks_one_lane_of_each_warp():
    def kernel(out):
        with grid(1, 64) as (_, thread):
            result = local("result", 2)
            ptx("elect_sync", result[0], result[1], u32(0xFFFFFFFF))
            store(out, thread, result[1])

    assert emulate(kernel, Out=np.full(64, 7, np.uint32)).reshape(2, 32).sum(axis=1).tolist() == [1, 1]


def test_a_warp_wide_instruction_needs_the_whole_warp():
    def kernel(out):
        with grid(1, 32) as (_, lane), when(lane < 8):
            result = local("result", 1)
            ptx("ldmatrix.sync.aligned.m8n8.x1.shared.b16", result[0], Shared(128)(16 * lane))
            store(out, lane, result[0])

    with pytest.raises(EmulationError, match=r"ldmatrix.* needs all 32 threads of the warp, and has 8"):
        emulate(kernel, Out=np.zeros(32, np.uint32))


@pytest.mark.parametrize(
    ("opcode", "count", "report"), [("brev.b32", 1, r"tirx\.ptx\.brev"), ("prmt.b32.f4e", 3, r"prmt\.b32\.f4e.*mode")]
)
def test_an_unknown_instruction_or_form_is_an_error(opcode, count, report):
    with pytest.raises(EmulationError, match=f"unknown instruction {report}"):
        on_words(opcode, np.zeros((count, 32), np.uint32))
