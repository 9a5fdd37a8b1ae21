"""Small AMD kernels for the emulator's tests, written apart from the templates."""

import numpy as np
import tvm
from emulator_kernels import function, grid
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from carver.emulator import run

WAVES = {"gfx942": 64, "gfx950": 64, "gfx1201": 32, "gfx1250": 32}
# vmcnt and expcnt at their largest, and lgkmcnt 0.
WAIT_FOR_LDS = 0xC07F


def target(gpu, wave=None):
    return tvm.target.Target({"kind": "rocm", "mcpu": gpu, "thread_warp_size": wave or WAVES[gpu]})


def kernel(emit, gpu, arrays, waves=1):
    """Return the function in which one block runs `emit(thread, *buffers)`."""

    def body(*buffers):
        with grid(1, waves * WAVES[gpu]) as (_, thread):
            emit(thread, *buffers)

    return function(body, {f"P{i}": (array.shape, array.dtype.name) for i, array in enumerate(arrays)})


def emulate(emit, gpu, *arrays, waves=1, **options):
    """Run a kernel on `arrays`, and return the last of them."""
    run(kernel(emit, gpu, arrays, waves), target(gpu), arrays, **options)
    return arrays[-1]


def pure(dtype, name, *operands):
    return T.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


def do(name, *operands):
    T.evaluate(T.call_llvm_intrin("void", f"llvm.{name}", *operands))


def vector(values):
    return tirx.Shuffle(values, list(range(len(values)))) if len(values) > 1 else values[0]


def lds(size):
    shared = IRBuilder.name("S", T.alloc_buffer((size,), "uint8", scope="shared", align=16))
    # TVM cuts a buffer down, at both ends, to the elements that the function names.
    T.Bind(T.address_of(shared[0]))
    T.Bind(T.address_of(shared[size - 1]))
    return shared


def load(element, dtype="uint32", count=4):
    mask, zeros = tirx.Broadcast(tirx.const(True), count), tirx.Broadcast(tirx.const(0, dtype), count)
    return T.Bind(T.call_llvm_intrin(f"{dtype}x{count}", "llvm.masked.load", T.address_of(element), mask, zeros))


def store(element, value):
    count = tvm.DataType(str(value.ty.dtype)).lanes
    do("masked.store", value, T.address_of(element), tirx.Broadcast(tirx.const(True), count))


def wait_for_lds(gpu):
    if WAVES[gpu] == 64:
        do("amdgcn.s.waitcnt", T.int32(WAIT_FOR_LDS))
    else:
        do("amdgcn.s.wait.dscnt", T.int16(0))


def signal():
    do("amdgcn.s.barrier.signal", T.int32(-1))


def wait():
    do("amdgcn.s.barrier.wait", T.int16(-1))


def barrier(gpu):
    if WAVES[gpu] == 64:
        do("amdgcn.s.barrier")
    else:
        signal()
        wait()


def random_bytes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)
