"""Small tcgen05 kernels for the emulator's tests, with descriptors written out from the PTX ISA's tables."""

import numpy as np
from emulator_kernels import (
    BITS,
    BULK_LOAD,
    TENSOR_LOAD,
    Shared,
    cluster_sync,
    descriptor,
    elements,
    grid,
    local,
    ptx,
    store,
    sync,
    tensor_map,
    u32,
    when,
)
from tvm import tirx
from tvm.tirx.script import builder as T

TYPE_CODES = {"f16": 0, "bf16": 1, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
BEFORE, AFTER = "tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync"


def instruction_descriptor(kind, a, b, m, n, scale="ue8m0"):
    types = 1 << 7 | 1 << 10 if kind.startswith("mxf4") else TYPE_CODES[a] << 7 | TYPE_CODES[b] << 10
    rest = (scale == "ue8m0") << 23 if kind.startswith("mx") else (2 if kind == "i8" else 1) << 4
    return types | rest | n // 8 << 17 | m // 16 << 24


def matrix(address, *, version=1, **layout):
    return descriptor(address, **layout) + tirx.const(version << 46, "uint64")


def scale_chunks(scales):
    """Return [128 rows, 4 blocks, 512 bytes], each chunk in the order in which tcgen05.cp wants it."""
    codes = np.pad(scales.view(np.uint8), ((0, -len(scales) % 128), (0, -scales.shape[1] % 4)))
    chunks = codes.reshape(-1, 4, 32, codes.shape[1] // 4, 4).transpose(0, 3, 2, 1, 4)
    return np.ascontiguousarray(chunks).reshape(*chunks.shape[:2], 512)


def allocate(shared, slot, thread, columns, pair=1):
    """Return the address of new tensor memory, after a barrier."""
    if pair == 2:
        cluster_sync()
    with when(thread < 32):
        ptx(f"tcgen05.alloc.cta_group::{pair}.sync.aligned.shared::cta.b32", shared(slot), u32(columns))
        ptx(f"tcgen05.relinquish_alloc_permit.cta_group::{pair}.sync.aligned")
    sync()
    base = local("base", 1)
    ptx("ld.shared.b32", base[0], shared(slot))
    return T.Bind(base[0])


def free(base, thread, columns, pair=1):
    with when(thread < 32):
        ptx(f"tcgen05.dealloc.cta_group::{pair}.sync.aligned.b32", base, u32(columns))


def commit(barrier, pair=1):
    opcode = f"tcgen05.commit.cta_group::{pair}.mbarrier::arrive::one.shared::cluster"
    if pair == 1:
        ptx(f"{opcode}.b64", barrier)
    else:
        ptx(f"{opcode}.multicast::cluster.b64", barrier, tirx.const(3, "uint16"))


def own_lanes(thread):
    return u32(thread // 32 % 4 * 32 * 65536)


def read_out(out, row, address, thread):
    registers = local("sums", 8, str(out.dtype))
    with T.serial(0, int(out.shape[1]) // 8) as eight:
        ptx(
            "tcgen05.ld.sync.aligned.32x32b.x8.b32",
            *elements(registers, 0, 8),
            address + own_lanes(thread) + u32(8 * eight),
        )
        with T.unroll(0, 8) as i:
            store(out, [row + thread, 8 * eight + i], registers[i])


def dense_mma(image, a_words, out, *, kind, bits, a_layout, b_layout, times=1, disabled=0):
    """One MMA, on a copy of `image` with A at byte 0 and B at 32768. With no `a_layout`, A is `a_words`."""
    size = int(image.shape[0])
    with grid(1, 128) as (_, thread):
        shared = Shared(size + 32)
        with when(thread == 0):
            ptx("mbarrier.init.shared.b64", shared(size), u32(1))
            ptx("mbarrier.arrive.expect_tx.shared.b64", shared(size), u32(size))
            ptx(BULK_LOAD, shared(0), T.address_of(image[0]), u32(size), shared(size))
            ptx("mbarrier.init.shared.b64", shared(size + 8), u32(1))
        base = allocate(shared, size + 16, thread, 512)
        words = [a_words[thread, i] for i in range(8)]
        ptx("tcgen05.st.sync.aligned.32x32b.x8.b32", base + own_lanes(thread) + u32(256), *words)
        ptx("tcgen05.st.sync.aligned.32x32b.x8.b32", base + own_lanes(thread), *[u32(0)] * 8)
        ptx("tcgen05.wait::st.sync.aligned")
        ptx(BEFORE)
        sync()
        with when(thread == 0):
            shared.wait(size, 0)
            ptx(AFTER)
            a = matrix(shared(0), **a_layout) if a_layout else base + u32(256)
            operands = [base, a, matrix(shared(32768), **b_layout), u32(bits), u32(0), u32(disabled), u32(0), u32(0)]
            for time in range(times):
                ptx(f"tcgen05.mma.cta_group::1.kind::{kind}", *operands, time > 0)
            commit(shared(size + 8))
        shared.wait(size + 8, 0)
        ptx(AFTER)
        read_out(out, 0, base, thread)
        ptx("tcgen05.wait::ld.sync.aligned")
        sync()
        free(base, thread, 512)


def scaled_ring(a, b, a_scales, b_scales, out, *, kind, types, scale, vector, pair=1, fault=None, stages=2):
    """out = a @ b.T with block scales. One block or pair walks down m, with warps that store, load and multiply."""
    is_packed, n = kind != "mxf8f6f4", int(b.shape[0])
    count = {"block16": 4, "block32": 1 + is_packed}.get(vector) or int(vector[-2])
    bits = [BITS.get(name, 8) for name in types]
    k, block_k = int(a.shape[1]) * 8 // bits[0], 256 if is_packed else 128
    tiles, steps, halves = int(a.shape[0]) // (128 * pair), k // block_k, int(b_scales.shape[0])
    b_at, scales_at = 16384, 16384 + 32768
    stage_bytes = scales_at + 3 * 2048
    full, empty, done, drained, slot = (stages * stage_bytes + 64 * i for i in range(5))
    a_map, b_map = (
        tensor_map(buffer, (rows, block_k), 128, row=k, forced=13 if is_packed else {4: 14, 6: 15, 8: -1}[width])
        for buffer, rows, width in ((a, 128, bits[0]), (b, n // pair, bits[1]))
    )
    a_scale_map, b_scale_map = (tensor_map(buffer, (1, count, 128)) for buffer in (a_scales, b_scales))
    size = pair * ((128 * bits[0] + n // pair * bits[1]) * block_k // 8 + (1 + halves) * count * 512)
    columns = 512 if n > 128 else 256

    def unless(name, opcode, *operands, **options):
        if fault != name:
            ptx(opcode, *operands, **options)

    with grid(pair, 192, cluster=pair) as (rank, thread):
        shared, leader = Shared(slot + 16), local("leader", 1)
        with when(thread == 0):
            for barrier in [full + 8 * s for s in range(stages)] + [empty + 8 * s for s in range(stages)] + [done]:
                ptx("mbarrier.init.shared.b64", shared(barrier), u32(1))
            ptx("mbarrier.init.shared.b64", shared(drained), u32(128 * pair))
        base = allocate(shared, slot, thread, columns, pair)
        base = u32(0) if fault == "assumes column 0" else base
        ptx("mapa.shared::cluster.u32", leader[0], shared(0), u32(0))
        with when(thread == 128), T.serial(0, tiles * steps) as trip:
            stage, step, row = trip % stages, trip % steps, (trip // steps * pair + rank) * 128
            if fault != "no empty wait":
                shared.wait(empty + 8 * stage, (trip // stages + 1) % 2)
            barrier, at = leader[0] + u32(full + 8 * stage), stage * stage_bytes
            ptx("mbarrier.arrive.expect_tx.shared.b64", shared(full + 8 * stage), u32(size), pred=rank < 1)
            load = TENSOR_LOAD + ("" if fault == "no cta_group on the copy" else f".cta_group::{pair}")
            ptx(load.format(2), shared(at), a_map, step * block_k, row, barrier)
            ptx(load.format(2), shared(at + b_at), b_map, step * block_k, rank * (n // pair), barrier)
            ptx(load.format(3), shared(at + scales_at), a_scale_map, 0, step * count, row // 128, barrier)
            for half in range(halves):
                ptx(
                    load.format(3),
                    shared(at + scales_at + 2048 * (1 + half)),
                    b_scale_map,
                    0,
                    step * count,
                    half,
                    barrier,
                )
        with when(tirx.all(thread == 160, rank == 0)), T.serial(0, tiles) as tile:
            if fault != "no wait for the epilogue":
                T.evaluate(T.cuda.mbarrier_wait_acquire_cluster(T.address_of(shared.buffer[drained]), (tile + 1) % 2))
            with T.serial(0, steps) as step:
                trip = tile * steps + step
                at, scales = trip % stages * stage_bytes, base + u32(columns - 48)
                if fault != "no full wait":
                    shared.wait(full + trip % stages * 8, trip // stages % 2)
                ptx(AFTER)
                for chunk in range(count):
                    for part in range(1 if fault == "unwritten scales" else 1 + halves):
                        source = matrix(shared(at + scales_at + 2048 * part + 512 * chunk), span=16, stride=128)
                        ptx(f"tcgen05.cp.cta_group::{pair}.32x128b.warpx4", scales + u32(12 * chunk + 4 * part), source)
                for atom in range(4):
                    chunk, byte = divmod(0 if fault == "wrong scale index" else atom * count, 4)
                    shape = instruction_descriptor(kind, *types, 128 * pair, n, scale) | byte << 4 | byte << 29
                    ptx(
                        f"tcgen05.mma.cta_group::{pair}.kind::{kind}.block_scale.{vector}",
                        base,
                        *[matrix(shared(at + start + 32 * atom), span=128, stride=1024) for start in (0, b_at)],
                        u32(shape),
                        scales + u32(12 * chunk),
                        scales + u32(12 * chunk + 4),
                        fault == "accumulates at first" or step + atom > 0,
                    )
                commit(shared(empty + trip % stages * 8), pair)
            commit(shared(done), pair)
        with when(thread < 128), T.serial(0, tiles) as tile:
            if fault != "no wait for the MMA":
                shared.wait(done, tile % 2)
            unless("no fence after the wait", AFTER)
            read_out(out, (tile * pair + rank) * 128, base, thread % 32 if fault == "another warp's lanes" else thread)
            unless("no wait for the load", "tcgen05.wait::ld.sync.aligned")
            unless("no fence before the arrival", BEFORE)
            ptx("mbarrier.arrive.shared::cluster.b64", leader[0] + u32(drained))
        if fault == "freed early":
            free(base, thread, columns, pair)
        cluster_sync()
        if fault not in ("freed early", "never freed"):
            free(base, thread, columns, pair)
