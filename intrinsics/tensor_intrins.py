"""`TensorIntrin`s generated from the catalogue's rows and registered on first use.

A fragment is a `local` buffer of the instruction's logical shape. What a thread needs of it lies at the start of the
tile's first row. The rest of a thread's array is never touched, so the CUDA compiler drops it.

- 16- and 64-bit operands, and sums in registers: the thread's own elements, in the order of the row's lane map.
- Other operands and scales are float32, their value. Their first elements hold the bits of the thread's registers.
- In tensor memory: the first element holds the bits of the address. The sums' second says whether to add to them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import tvm
from tvm import s_tir, tirx
from tvm.tirx.script import builder as T

from carver._tir import Buffer, Expr, dtype_of
from carver.intrinsics import amd, emit, tcgen05
from carver.intrinsics.catalogue import LINE, SLAB, WARP, WARPGROUP, Instruction
from carver.intrinsics.emit import ptx, u32

UNSIGNED_SUMS = "unsigned_sums"
_Tiles = dict[str, Buffer]


def tiles(row: Instruction, m: int, n: int, k: int, *, matched: bool = True, shared_a: bool = False) -> _Tiles:
    """Return the operands of an m x n x k product, C last. `matched` ones can stand for part of a larger buffer."""

    def tile(name: str, shape: tuple[int, int], dtype: str, shared: bool = False) -> Buffer:
        if shared:
            strides = (row.line_k, 1)
            return emit.buffer(name, shape, dtype, scope="shared.dyn", strides=strides, offset_factor=int(matched))
        return _strided(name, shape, dtype, "local") if matched else emit.buffer(name, shape, dtype, scope="local")

    result = {}
    for name, rows in (("a", m), ("b", n)):
        shared = is_shared(row, name) or shared_a
        result[name] = tile(name, (rows, k), row.dtype(name) if shared or row.bits in (16, 64) else "float32", shared)
        if row.scaling:
            result[f"{name}_scales"] = tile(f"{name}_scales", (rows, k // row.scaling.block), "float32")
    return result | {"c": tile("c", (m, n), row.sum_dtype)}


def is_shared(row: Instruction, operand: str) -> bool:
    return row.accumulator == "tensor" or (operand == "b" and row.b_source == "shared")


def accumulate(row: Instruction, **tiles: Buffer) -> None:
    """Emit the loop nest that an instruction stands for."""
    c = tiles["c"]
    with T.grid(*c.shape, tiles["a"].shape[1]) as loops, T.sblock("multiply"):
        i, j, k = T.axis.remap("SSR", list(loops))
        loads, factors = [], []
        for name, index in (("a", i), ("b", j)):
            loads.append(tiles[name][index, k])
            factors.append(loads[-1].astype(dtype_of(c)))
            if row.scaling:
                loads.append(tiles[f"{name}_scales"][index, k // row.scaling.block])
                factors[-1] *= loads[-1]
        T.reads(c[i, j], *loads)
        T.writes(c[i, j])
        T.buffer_store(c, c[i, j] + factors[0] * factors[1], [i, j])


def multiply(row: Instruction, *, shared_a: bool = False) -> str:
    """Register C += A * B under the row's own name. tcgen05's only issues: one thread calls it, and commits later.

    With `shared_a`, wgmma reads A from shared memory as it does B.
    """
    return _register_product(row, row.name + "_ss" * shared_a, _EMITTERS[row.family], shared_a=shared_a)


def multiply_and_wait(row: Instruction) -> str:
    """Register the tcgen05 product that a whole warpgroup calls, and that is complete when it returns."""

    def implement(row: Instruction, **tiles: Buffer) -> None:
        with T.launch_thread("threadIdx.x", WARPGROUP) as thread, _shared_word(thread) as barrier:
            with emit.when(thread == 0):
                ptx("mbarrier.init.shared.b64", emit.shared_address(barrier), u32(1))
            _synchronise()
            with emit.when(thread == 0):
                _emit_tcgen05(row, **tiles)
                tcgen05.commit(row.blocks, emit.shared_address(barrier))
            T.evaluate(T.cuda.mbarrier_wait(T.address_of(barrier), 0))
            _synchronise()
            with emit.when(thread == 0):
                ptx("mbarrier.inval.shared.b64", emit.shared_address(barrier))
            for name in "ab":
                _keep_until_here(thread, tiles[name][0, 0])

    return _register_product(row, f"{row.name}_wait", implement)


def fill(row: Instruction) -> str:
    """Register C = 0. In tensor memory that allocates C, and has the first product overwrite it."""
    zero = tirx.const(0, row.sum_dtype)

    def in_registers(c: Buffer) -> None:
        with T.unroll(row.slots("c")) as slot:
            T.buffer_store(c, zero, [0, slot])

    def in_tensor_memory(c: Buffer) -> None:
        with T.launch_thread("threadIdx.x", WARPGROUP) as thread, _shared_word(thread) as word:
            address = emit.shared_address(word)
            with emit.when(thread < WARP):
                tcgen05.allocate(row.blocks, address, tcgen05.columns_for(row.n))
            _synchronise()
            ptx("ld.shared.b32", c[0, 0], address)
            T.buffer_store(c, zero, [0, 1])
            _synchronise()

    def buffers() -> _Tiles:
        return {"c": tiles(row, row.m, row.n, row.k)["c"]}

    implement = in_tensor_memory if row.accumulator == "tensor" else in_registers
    return _register(f"{row.name}_fill", buffers, lambda c: _elementwise(c, lambda i, j: zero), implement)


def load(row: Instruction, operand: str, scope: str) -> str:
    """Register the copy of one tile into a fragment, or of 64 along k into shared memory where it is read there."""
    shape = (row.shape(operand)[0], SLAB if is_shared(row, operand) else row.k)

    def buffers() -> _Tiles:
        result = tiles(row, row.m, row.n, shape[1])[operand]
        return {"source": _strided("source", shape, row.dtype(operand), scope), "result": result}

    def to_registers(source: Buffer, result: Buffer) -> None:
        with T.launch_thread("threadIdx.x", row.threads) as thread, T.unroll(row.slots(operand)) as slot:
            T.buffer_store(result, source[row.element(operand, thread, slot)], [0, slot])

    def to_shared(source: Buffer, result: Buffer) -> None:
        with T.launch_thread("threadIdx.x", WARPGROUP) as thread:
            T.evaluate(T.tvm_storage_sync("shared"))
            with T.serial(shape[0] * SLAB // WARPGROUP) as turn:
                i, k = (turn * WARPGROUP + thread) // SLAB, thread % SLAB
                T.buffer_store(result, source[i, k], [i, emit.swizzle(i, 2 * k, LINE) // 2])
            ptx("fence.proxy.async.shared::cta")
            T.evaluate(T.tvm_storage_sync("shared"))

    implement = to_shared if is_shared(row, operand) else to_registers
    return _register(f"{row.name}_load_{operand}_{scope}", buffers, _copy, implement)


def store(row: Instruction, scope: str) -> str:
    """Register the copy of C out of its fragment. That frees tensor memory."""

    def buffers() -> _Tiles:
        source = tiles(row, row.m, row.n, row.k)["c"]
        return {"source": source, "result": _strided("result", row.shape("c"), row.sum_dtype, scope)}

    def from_registers(source: Buffer, result: Buffer) -> None:
        with T.launch_thread("threadIdx.x", row.threads) as thread, T.unroll(row.slots("c")) as slot:
            T.buffer_store(result, source[0, slot], list(row.element("c", thread, slot)))

    def from_tensor_memory(source: Buffer, result: Buffer) -> None:
        with T.launch_thread("threadIdx.x", WARPGROUP) as thread:
            value = emit.allocate("value", 1, row.sum_dtype)
            with T.serial(row.n) as column:
                tcgen05.load([value[0]], _bits(source, 0), thread // WARP, column)
                T.buffer_store(result, value[0], [thread, column])
            _synchronise()
            with emit.when(thread < WARP):
                tcgen05.free(row.blocks, _bits(source, 0), tcgen05.columns_for(row.n))

    implement = from_tensor_memory if row.accumulator == "tensor" else from_registers
    return _register(f"{row.name}_store_{scope}", buffers, _copy, implement)


def _bits(fragment: Buffer, index: int) -> Expr:
    return tirx.reinterpret("uint32", fragment[0, index])


def _registers(row: Instruction, fragment: Buffer, operand: str) -> list[Expr]:
    if row.bits == 64:
        return [fragment[0, slot] for slot in range(row.slots(operand))]
    if row.bits != 16:
        return [_bits(fragment, i) for i in range(row.registers(operand) * (1 + row.half_filled))]
    return [tirx.reinterpret("uint32", fragment[0, tirx.Ramp(2 * i, 1, 2)]) for i in range(row.registers(operand))]


@contextmanager
def _sums(row: Instruction, c: Buffer) -> Iterator[list[Expr]]:
    """Yield the registers of C. TVM's PTX wants integer ones to be unsigned, so those are copied there and back."""
    slots = range(row.slots("c"))
    if row.sum_dtype != "int32":
        yield [c[0, slot] for slot in slots]
        return
    with T.serial(1):  # An allocation in the root block would be dropped.
        words = emit.span(emit.allocate(UNSIGNED_SUMS, len(slots)), 0, len(slots))
        for slot in slots:
            emit.assign(words[slot], _bits(c, slot))
        yield words
        for slot in slots:
            T.buffer_store(c, tirx.reinterpret("int32", words[slot]), [0, slot])


def _emit_mma(row: Instruction, a: Buffer, b: Buffer, c: Buffer, **scales: Buffer) -> None:
    operands = [*_registers(row, a, "a"), *_registers(row, b, "b")]
    # Each scale register is followed by its byte id and its thread id. PTX ISA 9.7.14.5.14.
    form = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0}"
    with _sums(row, c) as sums:
        if scales:
            emit.unlisted_ptx(row.opcode, form, sums, [*operands, *(_bits(scale, 0) for scale in scales.values())])
        else:
            ptx(row.opcode, *sums, *operands, *sums)


def _emit_wgmma(row: Instruction, a: Buffer, b: Buffer, c: Buffer) -> None:
    # PTX ISA 9.7.15.5.1.2.2: bits 32-45 hold the distance between groups of eight rows, in units of 16 bytes. Bits
    # 62-63 are 1 for the 128-byte swizzle.
    shared = [tile for tile in (a, b) if tile.scope() != "local"]
    layout = 1 << 62 | (8 * LINE // 16) << 32
    descriptors = [emit.matrix_descriptor(emit.shared_address(tile[0, 0]), layout) for tile in shared]
    # After the descriptors: add to C; for floats, scale A and B by 1; for 16 bits, transpose neither.
    options = [1, 1] * (row.sum_dtype == "float32") + [0] * (row.bits == 16) * len(shared)
    fragment = _registers(row, a, "a") if a.scope() == "local" else []
    with _sums(row, c) as sums:
        ptx("wgmma.fence.sync.aligned")
        ptx(row.opcode, *sums, *fragment, *descriptors, tirx.const(True), *options)
        ptx("wgmma.commit_group.sync.aligned")
        ptx("wgmma.wait_group.sync.aligned", 0)


def _emit_tcgen05(row: Instruction, a: Buffer, b: Buffer, c: Buffer, **scales: Buffer) -> None:
    addresses = emit.shared_address(a[0, 0]), emit.shared_address(b[0, 0])
    tcgen05.multiply(row, _bits(c, 0), *addresses, [_bits(s, 0) for s in scales.values()], adds=_bits(c, 1) > u32(0))
    T.buffer_store(c, tirx.reinterpret(dtype_of(c), u32(1)), [0, 1])


def _emit_amd(row: Instruction, a: Buffer, b: Buffer, c: Buffer, **scales: Buffer) -> None:
    sums = [c[0, slot] for slot in range(row.slots("c"))]
    amd.multiply(row, _registers(row, a, "a"), _registers(row, b, "b"), sums, [_bits(s, 0) for s in scales.values()])


_EMITTERS: dict[str, Callable[..., None]] = {
    "mma": _emit_mma,
    "wgmma": _emit_wgmma,
    "tcgen05": _emit_tcgen05,
    "mfma": _emit_amd,
    "wmma": _emit_amd,
}


@contextmanager
def _shared_word(thread: Expr) -> Iterator[Expr]:
    # TVM packs shared buffers end to end, and this size keeps the swizzled ones after it aligned.
    word = emit.allocate("word", 128, "uint64", "shared.dyn")
    with emit.when(thread == 0):
        T.buffer_store(word, tirx.const(0, "uint64"), [127])
    yield word[0]
    _keep_until_here(thread, word[127])


def _keep_until_here(thread: Expr, element: Expr) -> None:
    """Read a shared buffer. TVM gives its memory to others after the last read, and taking an address is not one."""
    with emit.when(thread == 0):
        ptx("prmt.b32", emit.allocate("ignored", 1)[0], element.astype("float32").astype("uint32"), u32(0), u32(0))


def _synchronise() -> None:
    tcgen05.fence_before_sync()
    T.evaluate(T.tvm_storage_sync("shared"))
    tcgen05.fence_after_sync()


def _strided(name: str, shape: Sequence[int], dtype: str, scope: str) -> Buffer:
    strides = (tirx.Var(f"{name}_pitch", "int32"), 1)
    return emit.buffer(name, shape, dtype, scope=scope, strides=strides, offset_factor=1, data_alignment=1)


def _elementwise(result: Buffer, value: Callable[[Expr, Expr], Expr]) -> None:
    with T.grid(*result.shape) as loops, T.sblock("element"):
        i, j = T.axis.remap("SS", list(loops))
        element = value(i, j)
        T.reads(*([element] if isinstance(element, tvm.ir.TensorLoad) else []))
        T.writes(result[i, j])
        T.buffer_store(result, element, [i, j])


def _copy(source: Buffer, result: Buffer) -> None:
    _elementwise(result, lambda i, j: source[i, j])


def _register_product(row: Instruction, name: str, implement: Callable[..., None], *, shared_a: bool = False) -> str:
    return _register(
        name,
        lambda: tiles(row, row.m, row.n, row.k, shared_a=shared_a),
        lambda **tiles: accumulate(row, **tiles),
        lambda **tiles: implement(row, **tiles),
        update=True,
    )


def _register(
    name: str,
    buffers: Callable[[], _Tiles],
    describe: Callable[..., None],
    implement: Callable[..., None],
    *,
    update: bool = False,
) -> str:
    """Register an intrinsic that writes its last buffer and reads the others, and with `update` the last too."""

    def build(body: Callable[..., None]) -> tirx.PrimFunc:
        parameters = buffers()
        *inputs, result = parameters.values()

        def root() -> None:
            with T.sblock("root"):
                T.reads(*map(_whole, [result, *inputs] if update else inputs))
                T.writes(_whole(result))
                body(**parameters)

        return emit.function([*inputs, result], root)

    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        s_tir.TensorIntrin.register(name, build(describe), build(implement))
    return name


def _whole(tile: Buffer) -> tvm.ir.TensorRegion:
    return tile[0 : tile.shape[0], 0 : tile.shape[1]]
