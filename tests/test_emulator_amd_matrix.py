"""MFMA and WMMA in the emulator. Operands are laid out by formulas that are first checked against AMD's facts."""

import re
from itertools import product

import numpy as np
import pytest
from amd_published import PUBLISHED
from emulator_amd_kernels import WAVES, emulate, pure, vector
from emulator_kernels import packed, scaled, when
from tvm import tirx
from tvm.tirx.script import builder as T

from carver._tir import numpy_dtype
from carver.emulator import EmulationError, amd_matrix

ZERO, NO, YES = T.int32(0), T.bool(False), T.bool(True)
FORMATS = ["float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]


def shape_of(name):
    size, k = re.search(r"x(\d+)x(\d+)", name).groups()
    return int(size), int(k)


def wave_of(name):
    return 64 if name.startswith("mfma") else 32


def deal(matrix, wave, run):
    """Return each lane's elements, where the lanes of a row take turns at runs of it."""
    size, groups = len(matrix), wave // len(matrix)
    i, k = np.indices(matrix.shape)
    held = np.zeros((wave, matrix.size // wave), matrix.dtype)
    held[i + size * (k // run % groups), k // (run * groups) * run + k % run] = matrix
    return held


def registers(name, operand, matrix):
    """Lay out a matrix as one of the operands that `amd_published` names."""
    (size, k), wave = shape_of(name), wave_of(name)
    if operand == "c":
        return deal(matrix.T, wave, 1 if "f64" in name else 256 // wave)
    run = k * size // wave
    if wave == 32 and name.endswith("f16"):
        run //= 2
    elif operand.endswith("scale"):
        run = 1
    elif not operand.endswith("narrow"):
        run = min(run, 16)
    return deal(matrix if operand.startswith("a") else matrix.T, wave, run)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_formulas_here_give_the_published_layout(name):
    size, k = shape_of(name)
    for (operand, lane, slot), element in PUBLISHED[name].elements.items():
        shape = {"a": (size, k), "b": (k, size), "c": (size, size)}[operand[0]]
        rows, columns = np.indices(shape)
        if operand.endswith("scale"):
            first = np.s_[:, ::32] if operand[0] == "a" else np.s_[::32]
            rows, columns = rows[first], columns[first]
        assert tuple(registers(name, operand, index)[lane, slot] for index in (rows, columns)) == element


def execute(gpu, instruction, *operands):
    """Give each lane a row of every operand. The third is C, whose shape and type the result has."""

    def emit(lane, *buffers):
        *values, addend = (vector([b[lane, i] for i in range(int(b.shape[1]))]) for b in buffers)
        result = T.Bind(instruction(str(addend.ty.dtype), *values))
        for i in range(operands[2].shape[1]):
            T.buffer_store(buffers[-1], tirx.Shuffle([result], [i]), [lane, i])

    return emulate(emit, gpu, *operands, np.zeros_like(operands[2]))


def gpus_of(name):
    k = shape_of(name)[1]
    if name.startswith("wmma"):
        return ["gfx1201" if k == 16 else "gfx1250"]
    return ["gfx942", "gfx950"] if "cdna3" in PUBLISHED[name].source else ["gfx950"]


def is_wrapped(name):
    return name.endswith(".bf16") and gpus_of(name) != ["gfx1201"]


def element_types(name, gpu):
    suffix = "uz" if gpu == "gfx942" else ""
    eight = {"fp8": f"float8_e4m3fn{suffix}", "bf8": f"float8_e5m2{suffix and 'fnuz'}"}
    if name.endswith(("fp8", "bf8")):
        return [eight[part] for part in name.split(".")[-2:]]
    kinds = {"iu8": ["int8", "uint8"], "i8": ["int8"] * 2, "bf16": ["bfloat16"] * 2, "f16": ["float16"] * 2}
    return next((types for part, types in kinds.items() if part in name), ["float64"] * 2)


def as_operand(name, held):
    """View a lane's elements as the type that LLVM wants."""
    if is_wrapped(name):
        return held.view(np.uint32)
    if held.itemsize == 1:
        return held.view(np.int64 if held.shape[1] == 8 and name.startswith("mfma") else np.int32)
    return held.view(np.int16) if "bf16" in name else held


def call(name, gpu, modifier=ZERO):
    def instruction(dtype, a, b, c):
        if is_wrapped(name):
            return T.call_pure_extern(dtype, "carver_" + name.replace(".", "_"), a, b, c)
        if name.startswith("mfma"):
            operands = [a, b, c, ZERO, ZERO, modifier]
        elif name.endswith("iu8"):
            operands = [YES, a, NO, b, c, *[NO] * (1 if gpu == "gfx1201" else 3)]
        elif gpu == "gfx1201":
            operands = [a, b, c]
        else:
            operands = [*([NO, a, NO, b] if name.endswith("f16") else [a, b]), T.int16(0), c, NO, NO]
        return pure(dtype, f"amdgcn.{name}", *operands)

    return instruction


def matrix(shape, dtype, seed):
    """Return random values that are few enough bits wide for their sums to be exact."""
    choices = {"int8": [-128, -1, 0, 3, 127], "uint8": [0, 1, 7, 200], "int32": range(-99, 99)}
    values = np.random.default_rng(seed).choice(choices.get(dtype, [-6, -1.5, -1, 0, 0.5, 2, 3, 4]), shape)
    return values.astype(numpy_dtype(dtype))


def dense_case(name, gpu):
    """Return an instruction's operands, and the result that it should give."""
    (size, k), (a_type, b_type) = shape_of(name), element_types(name, gpu)
    a, b = matrix((size, k), a_type, 1), matrix((k, size), b_type, 2)
    c = matrix((size, size), {"f32": "float32", "f64": "float64", "i32": "int32"}[name.split(".")[1]], 3)
    factors = [as_operand(name, registers(name, operand, values)) for operand, values in (("a", a), ("b", b))]
    return [*factors, registers(name, "c", c)], registers(name, "c", a.astype(float) @ b.astype(float) + c)


DENSE = [(name, gpu) for name in PUBLISHED if "scale" not in name for gpu in gpus_of(name)]


@pytest.mark.parametrize(("name", "gpu"), DENSE)
def test_an_instruction_multiplies_its_operands(name, gpu):
    operands, expected = dense_case(name, gpu)
    np.testing.assert_array_equal(execute(gpu, call(name, gpu), *operands), expected)


@pytest.mark.parametrize(
    ("name", "key", "run"),
    [
        ("wmma.f32.16x16x16.f16", "gfx1201 16-bit", 8),
        ("wmma.f32.16x16x32.bf16", "gfx1250 16-bit", 16),
        ("wmma.f32.16x16x128.fp8.bf8", "gfx1250 8-bit", 32),
    ],
)
def test_the_order_of_k_cancels_between_a_and_b(name, key, run, monkeypatch):
    monkeypatch.setitem(amd_matrix.K_RUNS, key, run)
    (gpu,) = gpus_of(name)
    operands, expected = dense_case(name, gpu)
    np.testing.assert_array_equal(execute(gpu, call(name, gpu), *operands), expected)


def scaled_case(name, formats, *, constants=None, words=8, one_run=False):
    """Return what the emulator and NumPy make of a scaled product. A's scales are in byte 2, and B's in byte 1."""
    size, k = shape_of(name)
    factors, scales, exact = [], [], []
    for seed, (code, byte) in enumerate(zip(formats, (2, 1), strict=True)):
        bits, values = int(FORMATS[code][5]), matrix((size, k), FORMATS[code], seed)
        held = packed(registers(name, "a_narrow" if bits < 8 or one_run else "a", values), bits)
        # The registers that a narrow format leaves over may hold anything.
        factors.append(np.pad(held, ((0, 0), (0, 32)), constant_values=255).view(np.int32)[:, :words].copy())
        powers = np.random.default_rng(seed).integers(-1, 2, (size, k // 32))
        scales.append(np.full((64, 4), 255, np.uint8))
        scales[-1][:, byte] = registers(name, "a_scale", powers + 127)[:, 0]
        exact.append(values.astype(float) if constants else scaled(values, 2.0**powers))

    def instruction(dtype, a, b, c, *words):
        a_scale, b_scale = map(T.int32, constants) if constants else words
        selectors = [*map(T.int32, formats), T.int32(2), a_scale, T.int32(1), b_scale]
        return pure(dtype, f"amdgcn.{name}", a, b, c, *selectors)

    c = matrix((size, size), "float32", 3)
    got = execute("gfx950", instruction, *factors, registers(name, "c", c), *(x.view(np.int32) for x in scales))
    return got, registers(name, "c", exact[0] @ exact[1].T + c)


SCALED = [name for name in PUBLISHED if "scale" in name]


@pytest.mark.parametrize(("name", "formats"), list(product(SCALED, [(0, 1), (1, 2), (2, 3), (3, 4), (4, 0)])))
def test_a_scaled_instruction_mixes_formats_and_scales_blocks(name, formats):
    np.testing.assert_array_equal(*scaled_case(name, formats))


def test_an_operand_may_be_as_narrow_as_its_format():
    np.testing.assert_array_equal(*scaled_case(SCALED[0], (4, 4), words=4))
    with pytest.raises(EmulationError, match="at least int32x6 for e2m3, not int32x4"):
        scaled_case(SCALED[0], (4, 2), words=4)


# The second pair is 2 ** -127 and 2 ** 127.
@pytest.mark.parametrize("constants", [(0, 0), (0, 254 << 8)])
def test_a_scale_of_zero_means_none_only_if_both_are_constant_zeros(constants):
    np.testing.assert_array_equal(*scaled_case(SCALED[0], (0, 0), constants=constants))


def test_scales_show_the_order_of_k(monkeypatch):
    assert not np.array_equal(*scaled_case(SCALED[0], (0, 0), one_run=True))
    monkeypatch.setitem(amd_matrix.K_RUNS, "f8f6f4 8-bit", 32)
    np.testing.assert_array_equal(*scaled_case(SCALED[0], (0, 0), one_run=True))


@pytest.mark.parametrize(
    ("name", "gpu", "modifier", "report"),
    [
        ("mfma.f32.16x16x32.f16", "gfx942", 0, "gfx942 has no instruction llvm.amdgcn.mfma.f32.16x16x32.f16"),
        ("mfma.f32.16x16x32.bf16", "gfx942", 0, "gfx942 has no instruction carver_mfma_f32_16x16x32_bf16"),
        ("wmma.f32.16x16x16.f16", "gfx1250", 0, "gfx1250 has no instruction"),
        ("mfma.f32.16x16x16f16", "gfx950", 3, r"has 3 as operand 5, and the emulator knows only \[0\]"),
    ],
)
def test_a_missing_instruction_or_a_modifier_is_refused(name, gpu, modifier, report):
    with pytest.raises(EmulationError, match=report):
        execute(gpu, call(name, gpu, T.int32(modifier)), *dense_case(name, gpu)[0])


def test_a_matrix_instruction_needs_the_whole_wave():
    def emit(lane, out):
        with when(lane < 48):
            ones = tirx.Broadcast(T.float16(1), 4)
            total = call("mfma.f32.16x16x16f16", "gfx942")("float32x4", ones, ones, tirx.Broadcast(T.float32(0), 4))
            T.buffer_store(out, tirx.Shuffle([total], [0]), [lane])

    with pytest.raises(EmulationError, match="needs all 64 threads of the warp, and has 48"):
        emulate(emit, "gfx942", np.zeros(WAVES["gfx942"], np.float32))
