"""Narrow floats in the emulator: sm_120a's mma.sync, sub-byte copies, and arguments of these types."""

from functools import partial

import numpy as np
import pytest
import tvm
from emulator_kernels import (
    BITS,
    BLACKWELL,
    BLACKWELL_DESKTOP,
    TENSOR_LOAD,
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
    tensor_map,
    u32,
    when,
    write_accumulator,
)
from tvm import s_tir, te, tirx
from tvm.tirx.script import builder as T

from carver._tir import numpy_dtype
from carver.emulator import EmulationError, run
from carver.errors import InvalidArgument

PLAIN = "mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.{}.{}.f32"
MX = "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.{}.{}.f32.ue8m0"
MXFP4 = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.{}.{}.f32.ue8m0"
# In the order in which CUTLASS writes the qualifiers.
NVFP4 = "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.{}.{}.f32.ue4m3"


def mma_source(opcode, selectors, by_pointer):
    sums = [f"d[{i}]" if by_pointer else f"d{i}" for i in range(4)]
    words = [f"w{i}" for i in range(8 if selectors else 6)]
    parameters = [
        *(["float* d"] if by_pointer else [f"float& {name}" for name in sums]),
        *[f"unsigned {name}" for name in words],
    ]
    operands = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
    outputs, inputs = [f'"+f"({name})' for name in sums], [f'"r"({name})' for name in words]
    if selectors:
        operands += f", {{%10}}, {{{selectors[0]}, {selectors[1]}}}, %11, {{%12, %13}}"
        inputs += [f'"h"((unsigned short){selector})' for selector in selectors[2:]]
    statement = f'asm volatile("{opcode} "\n"{operands};" : {", ".join(outputs)} : {", ".join(inputs)});'
    return f"__device__ __forceinline__ void multiply({', '.join(parameters)}) {{ {statement} }}"


def warp_mma(image, scales, out, *, source, narrow, shifts):
    """`image` has 16 rows of A and 8 of B, each of 32 bytes. `scales` has each lane's two words, if any."""
    with grid(1, 32) as (_, lane):
        shared, words, sums = Shared(768), local("words", 6), local("sums", 4, "float32")
        for i in range(6):
            ptx("st.shared.b32", shared(128 * i + 4 * lane), image[32 * i + lane])
        starts = [lane % 16 * 32 + lane // 16 * 16, 512 + lane % 8 * 32 + lane // 8 % 2 * 16]
        for name, first, count, start in zip(narrow, (0, 4), (4, 2), starts, strict=True):
            form = {4: "m8n16.x{}.shared.b8x16.b4x16_p64", 6: "m8n16.x{}.shared.b8x16.b6x16_p32"}.get(
                BITS.get(name), "m8n8.x{}.shared.b16"
            )
            ptx(f"ldmatrix.sync.aligned.{form.format(count)}", *elements(words, first, count), shared(start))
            for i in range(first, first + count if name == "e2m1" and shifts else first):
                store(words, i, words[i] << u32(2))
        for i in range(4):
            store(sums, i, T.float32(1))
        results = [T.address_of(sums[0])] if "float*" in source else elements(sums, 0, 4)
        scaling = [scales[lane, 0], scales[lane, 1]] if "block_scale" in source else []
        T.evaluate(T.cuda.func_call("multiply", *results, *elements(words, 0, 6), *scaling, source_code=source))
        write_accumulator(out, sums, 4, 0, 0, lane)


def multiply(opcode, types, selectors=(), *, by_pointer=False, shifts=True):
    is_packed, count = "k64" in opcode, {MXFP4: 2, NVFP4: 4}.get(opcode, 1)
    a, b = (operand((rows, 64 if is_packed else 32), name, rows) for rows, name in zip((16, 8), types, strict=True))
    lay_out = packed if is_packed else padded
    image = np.concatenate([lay_out(a, BITS.get(types[0], 8)), lay_out(b, BITS.get(types[1], 8))])
    scales = operand((32, 2, 4), "ue4m3" if opcode == NVFP4 else "ue8m0")
    source = mma_source(opcode.format(*types), selectors, by_pointer)
    emit = partial(warp_mma, source=source, narrow=("", "") if is_packed else types, shifts=shifts)
    words = {"Image": image.ravel().view(np.uint32), "Scales": scales.view(np.uint32)[..., 0]}
    out = emulate(emit, target=BLACKWELL_DESKTOP, **words, Out=poisoned((16, 8)))
    if selectors:
        byte_a, thread_a, byte_b, thread_b = selectors
        a = scaled(a, scales[[4 * (m % 8) + 2 * thread_a + m // 8 for m in range(16)], 0, byte_a : byte_a + count])
        b = scaled(b, scales[[4 * n + thread_b for n in range(8)], 1, byte_b : byte_b + count])
    return out, a.astype(float) @ b.astype(float).T + 1


@pytest.mark.parametrize("by_pointer", [False, True])
@pytest.mark.parametrize(
    ("opcode", "types", "selectors"),
    [
        (PLAIN, ("e2m1", "e4m3"), ()),
        (MX, ("e4m3", "e2m1"), (3, 1, 2, 3)),
        (MX, ("e2m3", "e5m2"), (0, 0, 1, 2)),
        (MX, ("e2m1", "e3m2"), (1, 0, 0, 0)),
        (MXFP4, ("e2m1", "e2m1"), (2, 1, 0, 1)),
        (NVFP4, ("e2m1", "e2m1"), (0, 1, 0, 2)),
    ],
)
def test_a_warp_multiplies_narrow_types(opcode, types, selectors, by_pointer):
    np.testing.assert_array_equal(*multiply(opcode, types, selectors, by_pointer=by_pointer))


@pytest.mark.parametrize(
    ("opcode", "types", "selectors", "report"),
    [
        (MXFP4, ("e2m1", "e2m1"), (1, 0, 0, 0), r"byte-id is one of \[0, 2\]"),
        (MX, ("e4m3", "e4m3"), (0, 2, 0, 0), "thread-id is below 2"),
        (MXFP4, ("e4m3", "e4m3"), (0, 0, 0, 0), "unknown instruction"),
        (NVFP4.replace("4X", "2X"), ("e2m1", "e2m1"), (0, 0, 0, 0), "unknown instruction"),
        (MX, ("e2m1", "e4m3"), (0, 0, 0, 0), "e2m1 belongs in bits 2 to 5"),
    ],
)
def test_a_wrong_narrow_mma_is_reported(opcode, types, selectors, report):
    with pytest.raises(EmulationError, match=report):
        multiply(opcode, types, selectors, shifts=False)


def load_box(source, out, *, bits, forced, row=256, box=128, corner=128, space="cluster"):
    tensor = tensor_map(source, (4, box), row=row, forced=forced)
    with grid(1, 32) as (_, lane):
        shared = Shared(520)
        with when(lane == 0):
            ptx("mbarrier.init.shared.b64", shared(512), u32(1))
            ptx("mbarrier.arrive.expect_tx.shared.b64", shared(512), u32(4 * box * bits // 8))
            ptx(TENSOR_LOAD.format(2).replace("cluster", space), shared(0), tensor, corner, 0, shared(512))
        sync()
        shared.wait(512, 0)
        with T.serial(0, int(out.shape[0]) // 32) as i:
            store(out, 32 * i + lane, shared.buffer[32 * i + lane])


@pytest.mark.parametrize(
    ("name", "forced", "lay_out"), [("e2m1", 13, packed), ("e2m1", 14, padded), ("e3m2", 15, padded)]
)
def test_a_sub_byte_box_counts_the_bytes_of_global_memory(name, forced, lay_out):
    codes, bits = operand((4, 256), name), BITS[name]
    codes[3] = 0
    expected = lay_out(codes[:, 128:], bits).ravel()
    emit = partial(load_box, bits=bits, forced=forced)
    out = emulate(emit, target=BLACKWELL, Source=packed(codes[:3], bits), Out=np.ones_like(expected))
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"forced": 14, "row": 192}, "padded rows hold a multiple of 128 elements"),
        ({"forced": 14, "box": 64}, "and a box 128, not 256 and 64"),
        ({"forced": 14, "corner": 32}, "rows start every 128 elements"),
        ({"forced": 13, "corner": 16}, "rows start every 16 bytes"),
        ({"forced": 13, "row": 255}, "an even number of 4-bit elements"),
    ],
)
def test_a_sub_byte_map_has_rules(options, report):
    with pytest.raises(EmulationError, match=report):
        emulate(partial(load_box, bits=4, **options), Source=np.zeros((4, 128), np.uint8), Out=np.zeros(32, np.uint8))


def test_sm_120_copies_sub_byte_types_to_its_own_block_only():
    arrays = {"Source": np.zeros((4, 128), np.uint8), "Out": np.ones(32, np.uint8)}
    emulate(partial(load_box, bits=4, forced=14, space="cta"), target=BLACKWELL_DESKTOP, **arrays)
    with pytest.raises(EmulationError, match=r"to \.shared::cta only"):
        emulate(partial(load_box, bits=4, forced=14), target=BLACKWELL_DESKTOP, **arrays)


def test_a_multicast_for_pairs_signals_the_even_block_of_each():
    def emit(source, out):
        tensor = tensor_map(source, (32,))
        with grid(4, 32, cluster=4) as (rank, lane):
            shared, word = Shared(136), local("word", 1)
            with when(lane == 0):
                ptx("mbarrier.init.shared.b64", shared(128), u32(1))
                ptx("mbarrier.arrive.expect_tx.shared.b64", shared(128), u32(256))
            cluster_sync()
            with when(tirx.all(rank == 0, lane == 0)):
                opcode = f"{TENSOR_LOAD.format(1)}.multicast::cluster.cta_group::2"
                ptx(opcode, shared(0), tensor, 0, shared(128), tirx.const(0b1111, "uint16"))
            with when(rank % 2 == 0):
                shared.wait(128, 0)
            cluster_sync()
            ptx("ld.shared.b32", word[0], shared(4 * lane))
            store(out, [rank, lane], word[0])

    source = np.arange(32, dtype=np.uint32)
    out = emulate(emit, target=BLACKWELL, Source=source, Out=np.zeros((4, 32), np.uint32))
    np.testing.assert_array_equal(out, np.tile(source, (4, 1)))


def test_a_prefetch_may_name_anything_at_any_time():
    def emit(source, out):
        tensor = tensor_map(source, (32,))
        with grid(1, 32) as (_, lane):
            ptx("cp.async.bulk.prefetch.tensor.1d.L2.global", tensor, 1 << 20)
            ptx("prefetch.global.L2", T.address_of(source[lane + 4096]))
            store(out, lane, source[lane])

    source = np.arange(32, dtype=np.uint32)
    np.testing.assert_array_equal(emulate(emit, Source=source, Out=np.zeros_like(source)), source)


def elementwise(formula, size, dtype, result="float32", scalars=(), lanes=1):
    source = te.placeholder((size,), dtype, "Source")
    out = te.compute((size,), lambda i: formula(source[i], *scalars).astype(result), "Out")
    schedule = s_tir.Schedule(te.create_prim_func([source, *scalars, out]))
    threads, vector = schedule.split(schedule.get_loops("Out")[0], [None, lanes])
    schedule.bind(threads, "threadIdx.x")
    schedule.vectorize(vector)
    return schedule.mod["main"]


@pytest.mark.parametrize(("result", "lanes"), [("float32", 1), ("float16", 4), ("bfloat16", 2)])
@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_code_of_a_narrow_float_is_cast(dtype, result, lanes):
    source = np.arange(16 if "4_" in dtype else 256, dtype=np.uint8).view(numpy_dtype(dtype))
    out = np.ones(source.size, numpy_dtype(result))
    run(elementwise(lambda x: x, source.size, dtype, result, lanes=lanes), BLACKWELL, [source, out])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out.astype(float), source.astype(float).astype(out.dtype).astype(float))


def test_a_legalised_cast_runs_as_tvm_wrote_it():
    """Without fp8 hardware, TVM moves the bits itself. Its formula is right for normal numbers only."""
    source, out = np.array([1.5, -448, 0], numpy_dtype("float8_e4m3fn")), poisoned(3)
    run(
        elementwise(lambda x: x, 3, "float8_e4m3fn"),
        tvm.target.Target({"kind": "cuda", "arch": "sm_80"}),
        [source, out],
    )
    np.testing.assert_array_equal(out, [1.5, -448, 2**-7])


def test_scalar_parameters_are_numbers():
    scalars = tirx.Var("exponent", "int32"), tirx.Var("base", "float32")
    func = elementwise(
        lambda x, n, base: tirx.exp2(n.astype("float32")) * tirx.pow(base, x), 4, "float32", scalars=scalars
    )
    source, out = np.arange(4, dtype=np.float32), poisoned(4)
    run(func, BLACKWELL, [source, -2, 1.5, out])
    np.testing.assert_array_equal(out, 0.25 * 1.5**source)
    with pytest.raises(InvalidArgument, match="exponent must be a number, got ndarray"):
        run(func, BLACKWELL, [source, source, 1.5, out])
    with pytest.raises(InvalidArgument, match="Mismatched type on argument #1"):
        run(func, BLACKWELL, [source, 0.5, 1.5, out])
