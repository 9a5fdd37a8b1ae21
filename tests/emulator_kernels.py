"""Small kernels for the emulator's tests, written apart from the templates so that faults can be planted in them."""

from contextlib import ExitStack, contextmanager

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from carver._tir import numpy_dtype
from carver.emulator import run

HOPPER = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
BLACKWELL = tvm.target.Target({"kind": "cuda", "arch": "sm_100a"})
BLACKWELL_DESKTOP = tvm.target.Target({"kind": "cuda", "arch": "sm_120a"})
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
TENSOR_LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


def function(emit, shapes, **attributes):
    """Return the function that `emit` writes. `shapes` maps each parameter's name to its shape and type."""
    parameters = [tirx.decl_buffer(shape, dtype, name, layout=None) for name, (shape, dtype) in shapes.items()]
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        emit(*parameters)
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", builder.get().body))
    return tirx.PrimFunc(parameters, root).with_attr({"s_tir": True, **attributes})


def emulate(emit, *, seed=0, attributes=None, target=HOPPER, **arrays):
    """Run what `emit` writes on `arrays`, and return the last of them."""
    shapes = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    run(function(emit, shapes, **(attributes or {})), target, list(arrays.values()), seed=seed)
    return list(arrays.values())[-1]


def small_integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(numpy_dtype(dtype))


NARROW_TYPES = {
    "bf16": "bfloat16",
    "e2m1": "float4_e2m1fn",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "s8": "int8",
    "u8": "uint8",
    "ue4m3": "float8_e4m3fn",
    "ue8m0": "float8_e8m0fnu",
}
BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


def operand(shape, name, seed=0):
    """Return random values of a PTX type, few enough bits wide that their sums are exact."""
    choices = {"ue8m0": [0.5, 1, 2, 4], "ue4m3": [0.5, 1, 1.5, 3], "u8": [0, 1, 7, 200], "s8": [-100, -1, 0, 3]}
    picked = np.random.default_rng(seed).choice(choices.get(name, [-6, -1.5, -1, 0, 0.5, 2, 3, 4]), shape)
    return picked.astype(numpy_dtype(NARROW_TYPES[name]))


def packed(array, bits):
    """Return each row's codes as one stream of bits, lowest first."""
    stream = np.unpackbits(array.view(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return np.packbits(stream.reshape(*array.shape[:-1], -1), axis=-1, bitorder="little")


def padded(array, bits):
    """Give each 16 codes of a row 16 bytes, and fill the rest with ones."""
    groups = packed(array.reshape(len(array), -1, 16), bits)
    return np.pad(groups, ((0, 0), (0, 0), (0, 16 - 2 * bits)), constant_values=255).reshape(array.shape)


def scaled(array, scales):
    return array.astype(float) * scales.astype(float).repeat(array.shape[1] // scales.shape[1], axis=1)


def poisoned(shape, dtype="float32"):
    return np.full(shape, np.nan, numpy_dtype(dtype))


@contextmanager
def grid(blocks, threads, cluster=1):
    """Yield the block's and the thread's index."""
    with ExitStack() as scopes:
        block = scopes.enter_context(T.launch_thread("blockIdx.x", blocks))
        if cluster > 1:
            scopes.enter_context(T.launch_thread("clusterCtaIdx.x", cluster))
        yield block, scopes.enter_context(T.launch_thread("threadIdx.x", threads))


@contextmanager
def when(condition):
    with T.If(condition), T.Then():
        yield


def ptx(opcode, *operands, **options):
    T.evaluate(T.ptx[opcode](*operands, **options))


def u32(value):
    return tirx.const(value, "uint32") if isinstance(value, int) else value.astype("uint32")


def local(name, size, dtype="uint32"):
    return IRBuilder.name(name, T.alloc_buffer((size,), dtype, scope="local"))


def elements(buffer, first, count):
    return [buffer[first + i] for i in range(count)]


def store(buffer, indices, value):
    T.buffer_store(buffer, value, indices if isinstance(indices, list) else [indices])


def sync():
    ptx("bar.sync", u32(0))


def cluster_sync():
    ptx("barrier.cluster.arrive.release")
    ptx("barrier.cluster.wait.acquire")


class Shared:
    """The dynamic shared allocation. Calling it turns a byte offset into a shared address."""

    def __init__(self, size):
        self.buffer = IRBuilder.name("pool", T.alloc_buffer((size,), "uint8", scope="shared.dyn", align=1024))
        # TVM shrinks a buffer to the elements that the function names.
        T.Bind(T.address_of(self.buffer[size - 1]))
        self.base = T.Bind(T.cuda.cvta_generic_to_shared(T.address_of(self.buffer[0])))

    def __call__(self, offset):
        return self.base + u32(offset)

    def wait(self, offset, parity):
        T.evaluate(T.cuda.mbarrier_wait(T.address_of(self.buffer[offset]), parity))


def tensor_map(buffer, box, span=16, strides=None, row=None, forced=-1):
    """Encode a map of a whole row-major buffer. `box` is in the buffer's order of dimensions.

    For a sub-byte type, `forced` is its CUtensorMapDataType and `row` the number of elements in a row.
    """
    handle = tirx.Var("map", tvm.ir.PointerType(tirx.TensorMapType()))
    T.Bind(T.tvm_stack_alloca("tensormap", 1), var=handle)
    extents, rank = [int(extent) for extent in buffer.shape][::-1], len(box)
    strides = strides or (np.cumprod(extents[:-1]) * numpy_dtype(str(buffer.dtype)).itemsize).tolist()
    extents[0] = row or extents[0]
    operands = [handle, buffer.data, *extents, *strides, *box[::-1], *[1] * rank]
    mode = {16: 0, 32: 1, 64: 2, 128: 3}[span]
    options = {"descriptor_dtype": str(buffer.dtype), "rank": rank, "swizzle": mode, "force_cu_dtype": forced}
    T.evaluate(tirx.tensormap_encode_tiled(*operands, **options))
    return T.address_of(handle)


def descriptor(address, *, span, stride, leading=16):
    fields = leading // 16 << 16 | stride // 16 << 32 | {16: 0, 128: 1, 64: 2, 32: 3}[span] << 62
    return ((address & u32(0x3FFFF)) >> u32(4)).astype("uint64") + tirx.const(fields, "uint64")


def write_accumulator(out, accumulator, count, row, column, lane):
    with T.unroll(0, count) as i:
        m, n = row + lane // 4 + i % 4 // 2 * 8, column + i // 4 * 8 + lane % 4 * 2 + i % 2
        with when(tirx.all(m < out.shape[0], n < out.shape[1])):
            store(out, [m, n], accumulator[i])


def ring_gemm(a, b, out, *, fault=None, block_n=32, span=128, stages=2):
    """out = a @ b.T. One lane feeds a ring with TMA, and a warpgroup takes A from registers and B from the ring."""
    block_k, kind = span // 2, PTX_TYPES[str(a.dtype)]
    steps, stage_bytes = -(-int(a.shape[1]) // block_k), (64 + block_n) * span
    tiles_n = -(-int(b.shape[0]) // block_n)
    full, empty = stages * stage_bytes, stages * stage_bytes + 8 * stages
    a_map = tensor_map(a, (64, block_k), span)
    b_map = tensor_map(b, (block_n, block_k), span)
    with grid(-(-int(a.shape[0]) // 64) * tiles_n, 160) as (block, thread):
        shared, lane = Shared(empty + 8 * stages), thread % 32
        row, column = block // tiles_n * 64, block % tiles_n * block_n
        with when(thread == 0):
            for stage in range(stages):
                ptx("mbarrier.init.shared.b64", shared(full + 8 * stage), u32(1))
                ptx("mbarrier.init.shared.b64", shared(empty + 8 * stage), u32(4))
        if fault != "no barrier after init":
            sync()
        with when(thread == 128), T.serial(0, steps) as step:
            tile, barrier = step % stages * stage_bytes, shared(full + step % stages * 8)
            if fault != "no empty wait":
                shared.wait(empty + step % stages * 8, (step // stages + 1) % 2)
            ptx("fence.proxy.async.shared::cta")
            size = {"too few bytes": 64 * span, "too many bytes": stage_bytes + 16}.get(fault, stage_bytes)
            ptx("mbarrier.arrive.expect_tx.shared.b64", barrier, u32(size))
            ptx(TENSOR_LOAD.format(2), shared(tile), a_map, step * block_k, row, barrier)
            ptx(TENSOR_LOAD.format(2), shared(tile + 64 * span), b_map, step * block_k, column, barrier)
        with when(thread < 128):
            accumulator, fragment = local("accumulator", block_n // 2, "float32"), local("fragment", block_k // 4)
            if fault != "accumulator not zeroed":
                with T.unroll(0, block_n // 2) as i:
                    store(accumulator, i, T.float32(0))
            with T.serial(0, steps) as step:
                tile, parity = step % stages * stage_bytes, step // stages % 2
                if fault != "no full wait":
                    parity = {"inverted phase": 1 - parity, "stuck phase": 0}.get(fault, parity)
                    shared.wait(full + step % stages * 8, parity)
                for atom in range(block_k // 16):
                    m = thread // 32 * 16 + lane % 16
                    chunk = (2 * atom + lane // 16) ^ (m * span // 128 % (span // 16))
                    pointer = shared(tile + m * span + chunk * 16)
                    ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *elements(fragment, 4 * atom, 4), pointer)
                if fault != "no wgmma fence":
                    ptx("wgmma.fence.sync.aligned")
                for atom in range(block_k // 16):
                    mode = span // 2 if fault == "wrong swizzle" else span
                    matrix = descriptor(shared(tile + 64 * span + 32 * atom), span=mode, stride=8 * span)
                    operands = [*elements(accumulator, 0, block_n // 2), *elements(fragment, 4 * atom, 4), matrix]
                    ptx(f"wgmma.mma_async.sync.aligned.m64n{block_n}k16.f32.{kind}.{kind}", *operands, True, 1, 1, 0)
                ptx("wgmma.commit_group.sync.aligned")
                if fault == "accumulator read early":
                    store(out, [0, 0], accumulator[0])
                if fault == "fragment overwritten":
                    store(fragment, 1, u32(0))
                if fault != "stage released early":
                    ptx("wgmma.wait_group.sync.aligned", 0)
                ptx("mbarrier.arrive.shared.b64", shared(empty + step % stages * 8), pred=lane < 1)
                ptx("wgmma.wait_group.sync.aligned", 0)
            write_accumulator(out, accumulator, block_n // 2, row + thread // 32 * 16, column, lane)


def staged_gemm(a, b, out, *, fault=None):
    """out = a @ b, for a multiple of 16 in k and n = 16. Two warps copy with cp.async and multiply with mma.sync."""
    rows, steps, kind = int(a.shape[0]), int(a.shape[1]) // 16, PTX_TYPES[str(a.dtype)]
    with grid(-(-rows // 32), 64) as (block, thread):
        shared, lane = Shared(2 * 1536), thread % 32
        accumulator, left, right = local("accumulator", 8, "float32"), local("left", 4), local("right", 4)

        def fetch(step):
            tile, row = step % 2 * 1536, block * 32 + thread // 2
            size = u32(16) if fault == "no zero fill" else tirx.Select(row < rows, u32(16), u32(0))
            source = T.address_of(a[row, step * 16 + thread % 2 * 8])
            ptx("cp.async.cg.shared.global", shared(tile + thread * 16), source, 16, size)
            source = T.address_of(b[step * 16 + thread // 4, thread % 4 * 4])
            ptx("cp.async.ca.shared.global", shared(tile + 1024 + thread * 8), source, 8)

        with T.unroll(0, 8) as i:
            store(accumulator, i, T.float32(0))
        fetch(0)
        ptx("cp.async.commit_group")
        with T.serial(0, steps) as step:
            with when(step + 1 < steps):
                fetch(step + 1)
            ptx("cp.async.commit_group")
            ptx("cp.async.wait_group", 2 if fault == "waits for too few groups" else 1)
            if fault != "no barrier before reading":
                sync()
            corner = step % 2 * 1536 + lane % 16 * 32 + lane // 16 * 16
            ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *elements(left, 0, 4), shared(corner + thread // 32 * 512))
            ptx("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", *elements(right, 0, 4), shared(corner + 1024))
            for half in range(2):
                sums = elements(accumulator, 4 * half, 4)
                operands = [*sums, *elements(left, 0, 4), *elements(right, 2 * half, 2), *sums]
                ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32", *operands)
            if fault != "no barrier before overwriting":
                sync()
        write_accumulator(out, accumulator, 8, block * 32 + thread // 32 * 16, 0, lane)
