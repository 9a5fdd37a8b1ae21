"""Formats and ways of writing them that tests/workloads.py lacks, each as its own users would state it."""

from unittest import mock

import numpy as np
import pytest
from conftest import BuiltWhenRead
from forms import Case, field, integers, numpy_type, pack, placeholders, powers_of_two
from tvm import te, tirx

import carver
from carver import _building

M, N, K = 3, 24, 256
A = integers((M, K), "float16", 0)
CODES = integers((N, K), "int64", 1, 0, 16)
SCALES = powers_of_two((N, K // 32), "float16", 2)
NIBBLES = pack(CODES, "uint8")
WEIGHTS = (CODES - 8) * SCALES.repeat(32, 1).astype(float)
ZERO = tirx.const(0, "float16")


def i32(value):
    return value.astype("int32")


def f16(value):
    return value.astype("float16")


def f32(value):
    return value.astype("float32")


def nibble(words, j, r):
    return field(i32(words[j, r // 2]), r % 2)


def int4(words, scales, j, r):
    return f16(nibble(words, j, r) - 8) * scales[j, r // 32]


def product(term, expected, epilogue=None, **arrays):
    """The sum over r of `term(*tensors, i, j, r)`. The arrays whose names start with A are not constants."""
    tensors, r = placeholders(**arrays), te.reduce_axis((0, K))
    sums = te.compute((M, N), lambda i, j: te.sum(term(*tensors, i, j, r), r))
    out = te.compute((M, N), lambda i, j: epilogue(sums[i, j])) if epilogue else sums
    constants = tuple(name for name in arrays if not name.startswith("A"))
    return Case(te.create_prim_func([*tensors, out]), [*arrays.values()], expected.astype(str(out.dtype)), constants)


def linear(weight, values, **arrays):
    def term(a, *rest):
        *tensors, i, j, r = rest
        return f32(a[i, r]) * f32(weight(*tensors, j, r))

    return product(term, A.astype(float) @ values.T, A=A, **arrays)


def emulated(case, target="a100", *, repack=True, hint=None):
    """Check a kernel's result. Its machine code is made only if the test reads it."""
    build = _building.build
    with mock.patch.object(_building, "build", lambda *arguments: BuiltWhenRead(build, *arguments)):
        kernel = carver.compile(case.func, target, constants=case.constants if repack else (), hint=hint)
        kernel.emulate(*case.inputs, out := case.poisoned())
    case.check(out)
    return kernel


@pytest.mark.parametrize(("rows", "columns", "repack"), [(19, K, True), (19, K, False), (N, K - 64, True)])
def test_padded_weights_are_not_read_past_their_arrays(rows, columns, repack):
    case = linear(
        lambda q, s, j, r: tirx.if_then_else(tirx.all(j < rows, r < columns), int4(q, s, j, r), ZERO),
        np.pad(WEIGHTS[:rows, :columns], [(0, N - rows), (0, K - columns)]),
        Q=NIBBLES[:rows, : columns // 2].copy(),
        S=SCALES[:rows, : columns // 32].copy(),
    )
    assert carver.analyze(case.func).b.format.bits == 4
    emulated(case, repack=repack)


def test_a_group_index_of_minus_one_prunes_its_column():
    groups = integers(K, "int32", 3, -1, K // 32)
    case = linear(
        lambda q, s, g, j, r: f16(nibble(q, j, r) - 8) * tirx.if_then_else(g[r] >= 0, s[j, g[r]], ZERO),
        (CODES - 8) * SCALES[:, groups] * (groups >= 0),
        Q=NIBBLES,
        S=SCALES,
        G=groups,
    )
    emulated(case)


def test_a_block_scaled_instruction_keeps_the_mask_on_its_scales():
    e2m1, e4m3 = "float4_e2m1fn", "float8_e4m3fn"
    codes, scales = integers((M + N, K), "uint8", 3, 0, 16), powers_of_two((M + N, K // 16), e4m3, 4)
    values = codes.view(numpy_type(e2m1)).astype(float) * scales.astype(float).repeat(16, 1)

    def element(words, j, r):
        code = nibble(words, j, r)
        size = tirx.Select(code & 7 < 2, code & 1, (2 + (code & 1)) << (code >> 1 & 3) >> 1)
        return tirx.Select(code < 8, f32(size) * 0.5, f32(size) * -0.5)

    def term(a, a_scales, q, s, i, j, r):
        masked = tirx.if_then_else(j < 16, s[j, r // 16], tirx.const(0, e4m3))
        return (element(a, i, r) * f32(a_scales[i, r // 16])) * (element(q, j, r) * f32(masked))

    words, expected = pack(codes, "uint8"), values[:M] @ values[M:].T * (np.arange(N) < 16)
    case = product(term, expected, A=words[:M], AS=scales[:M], Q=words[M:], S=scales[M:])
    hints = carver.hints(case.func, "rtx5090", top=64)
    emulated(case, "rtx5090", repack=False, hint=next(hint for hint in hints if "ue4m3" in hint.instruction))


BYTES = np.random.default_rng(5).integers(0, 256, (N, K), np.uint8)
TOKEN_BYTES = integers((M, K), "int8", 6, -128, 127)


def test_a_zero_point_that_is_cast_to_int8_may_be_negative():
    case = product(
        lambda a, q, z, i, j, r: i32(a[i, r]) * ((i32(q[j, r]) & 127) - i32(z[j, 0].astype("int8"))),
        TOKEN_BYTES.astype(int) @ ((BYTES & 127).astype(int) - BYTES[:, :1].view(np.int8)).T,
        A=TOKEN_BYTES,
        Q=BYTES,
        Z=BYTES[:, :1].copy(),
    )
    emulated(case)


@pytest.mark.parametrize(("storage", "signed"), [("uint32", "int32"), ("int8", "int8")])
def test_a_sign_extended_field_is_clamped_in_another_block(storage, signed):
    """Within one block, TE's own simplifier drops the clamp."""
    words, bits = pack(CODES, storage), np.dtype(storage).itemsize * 8
    (q,), (a,), r = placeholders(Q=words), placeholders(A=A), te.reduce_axis((0, K))

    def extended(j, r):
        highest = q[j, r // (bits // 4)] << (bits - 4 - r % (bits // 4) * 4).astype(storage)
        return highest.astype(signed) >> tirx.const(bits - 4, signed)

    values = te.compute((N, K), extended)
    sums = te.compute((M, N), lambda i, j: te.sum(f32(a[i, r]) * f32(tirx.max(i32(values[j, r]), -7)), r))
    expected = A.astype(float) @ np.maximum((CODES ^ 8) - 8, -7).T
    emulated(Case(te.create_prim_func([a, q, sums]), [A, words], expected.astype("float32"), ("Q",)))


def test_products_that_are_truncated_are_no_matmul():
    case = product(lambda a, b, i, j, r: i32(a[i, r] * b[j, r]), np.zeros((M, N)), A=A, B=WEIGHTS.astype("float16"))
    assert carver.analyze(case.func) is None


def test_bytes_that_are_multiplied_in_16_bits():
    def term(a, q, i, j, r):
        return i32(a[i, r].astype("int16") * q[j, r].astype("int16"))

    signed = BYTES.view(np.int8)
    case = product(term, TOKEN_BYTES.astype(int) @ signed.T, A=TOKEN_BYTES, Q=signed)
    assert "s8" in emulated(case).hint.instruction


def test_a_shift_count_may_be_negative_in_the_branch_that_is_not_taken():
    def weight(q, s, j, r):
        word, place = q[j, r // 8], r % 8 * 4
        low, high = word >> place.astype("uint32"), word >> 16 >> (place - 16).astype("uint32")
        return f16((i32(tirx.if_then_else(place < 16, low, high)) & 15) - 8) * s[j, r // 32]

    emulated(linear(weight, WEIGHTS, Q=pack(CODES), S=SCALES))


def test_a_mask_may_be_shifted_too_far_in_the_branch_that_is_not_taken():
    def weight(q, j, r):
        first, second = q[j, r // 64 * 2] & 1 << r % 64, q[j, r // 64 * 2 + 1] & 1 << r % 64 - 32
        return f16(tirx.if_then_else(r % 64 < 32, first, second) != 0)

    emulated(linear(weight, CODES & 1, Q=pack(CODES & 1, "int32", 1)))


def bit_stream(codes, bits, storage="uint8"):
    digits = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    return np.packbits(digits.astype(np.uint8), -1, bitorder="little").view(storage)


def gguf(scales, *fields):
    """Blocks of a float16 and then bytes."""
    return np.concatenate([scales[..., None].view(np.uint8), *(x.astype(np.uint8) for x in fields)], -1)


def block_scale(blocks, j, r):
    return f32(
        tirx.reinterpret("float16", (i32(blocks[j, r // 32, 0]) | i32(blocks[j, r // 32, 1]) << 8).astype("uint16"))
    )


def q5_0(rounded):
    """The low four bits of codes i and i + 16 share a byte, and the fifth bits lie before those."""
    codes = (BYTES & 31).reshape(N, -1, 32)
    blocks = gguf(SCALES, bit_stream(codes >> 4, 1), codes[..., :16] & 15 | (codes[..., 16:] & 15) << 4)

    def weight(b, j, r):
        low, high = (
            field(i32(b[j, r // 32, 6 + r % 16]), r % 32 // 16),
            field(i32(b[j, r // 32, 2 + r % 32 // 8]), r % 8, 1),
        )
        value = block_scale(b, j, r) * f32((low | high << 4) - 16)
        return f16(value) if rounded else value

    return linear(weight, ((codes - 16.0) * SCALES[..., None]).reshape(N, K), B=blocks)


def iq4_nl():
    table, codes = integers(16, "int8", 7, -128, 127), CODES.reshape(N, -1, 32)
    return linear(
        lambda b, t, j, r: f16(block_scale(b, j, r) * f32(t[field(i32(b[j, r // 32, 2 + r % 16]), r % 32 // 16)])),
        (table[codes] * SCALES[..., None]).reshape(N, K),
        B=gguf(SCALES, codes[..., :16] | codes[..., 16:] << 4),
        T=table,
    )


def three_bits_with_activation_order():
    groups = np.random.default_rng(8).permutation(K).astype(np.int32) // 32

    def weight(q, s, g, j, r):
        word, place = r * 3 // 32, r * 3 % 32
        low = q[j, word] >> place.astype("uint32")
        both = tirx.if_then_else(place > 29, low | q[j, word + 1] << (32 - place).astype("uint32"), low)
        return f16((i32(both) & 7) - 4) * s[j, g[r]]

    values = ((CODES & 7) - 4) * SCALES[:, groups]
    return linear(weight, values, Q=bit_stream(CODES & 7, 3, "uint32"), S=SCALES, G=groups)


def padded_bit_planes():
    def weight(q, j, r):
        value = sum(f16(field(q[b, j, r // 32], r % 32, 1)) * 2**b for b in range(4))
        return tirx.if_then_else(j < 19, value, ZERO)

    planes = np.stack([pack(CODES[:19] >> b & 1, "int32", 1) for b in range(4)])
    return linear(weight, CODES * (np.arange(N) < 19)[:, None], Q=planes)


@pytest.mark.parametrize(
    ("make", "bits", "target"),
    [
        (lambda: q5_0(rounded=True), 5, "h100"),
        (lambda: q5_0(rounded=False), 5, "a100"),
        (iq4_nl, 4, "mi300x"),
        (three_bits_with_activation_order, 3, "a100"),
        (padded_bit_planes, 4, "a100"),
    ],
)
def test_a_code_that_is_no_field_of_one_word_is_decoded_in_registers(make, bits, target):
    case = make()
    assert carver.analyze(case.func).b.format.bits == bits
    assert "B is repacked once into fragment order" in carver.explain(case.func, target, constants=case.constants)
    emulated(case, target)


@pytest.mark.parametrize(
    "term",
    [lambda a, q, s: f32(a) * (f32(q) / s), lambda a, q, s: f32(a) * f32(q) / s, lambda a, q, s: f32(a * f16(q)) / s],
)
def test_a_scale_may_divide(term):
    codes, scales = (CODES - 8).astype(np.int8), SCALES.astype(np.float32)
    expected = A.astype(float) @ (codes / scales.repeat(32, 1)).T
    case = product(lambda a, q, s, i, j, r: term(a[i, r], q[j, r], s[j, r // 32]), expected, A=A, Q=codes, S=scales)
    assert "mma" in emulated(case).hint.instruction


def test_ldexp_and_softplus_build_for_amd():
    exponents = integers((N, K // 32), "int32", 9, -9, -5)
    sums = A.astype(float) @ np.ldexp(CODES - 8.0, exponents.repeat(32, 1)).T

    def term(a, q, e, i, j, r):
        return f32(a[i, r]) * f32(tirx.ldexp(f16(nibble(q, j, r) - 8), e[j, r // 32]))

    case = product(term, sums, lambda x: tirx.log1p(tirx.exp(x * 8 - 4)), A=A, Q=NIBBLES, E=exponents)
    carver.compile(case.func, "mi300x").emulate(*case.inputs, out := case.poisoned())
    np.testing.assert_allclose(out, np.log1p(np.exp(sums * 8 - 4)), rtol=1e-6)


def dense(epilogue, expected):
    b = WEIGHTS.astype("float16")
    return product(
        lambda a, b, i, j, r: f32(a[i, r]) * f32(b[j, r]), expected(A.astype(float) @ WEIGHTS.T), epilogue, A=A, B=b
    )


def test_a_library_function_builds_in_16_bits():
    case = dense(lambda x: tirx.copysign(tirx.const(1, "float16"), f16(x - 0.01)), lambda x: np.sign(x - 0.01))
    assert emulated(case).binary


def test_a_function_that_amd_lacks_is_named():
    with pytest.raises(carver.Unsupported, match="has no atan"):
        carver.compile(dense(tirx.atan, np.arctan).func, "mi300x")


@pytest.mark.parametrize("target", ["a100", "mi300x"])
def test_explain_tells_of_constants_and_blames_no_other_decoder(target):
    assert "name its buffers in `constants`" in (text := carver.explain(q5_0(rounded=True).func, target))
    assert "only one operand" not in text


def test_explain_does_not_call_aligned_codes_unaligned():
    assert "does not lie" not in carver.explain(linear(int4, WEIGHTS, Q=NIBBLES, S=SCALES).func, "mi300x")


def test_explain_says_why_a_zero_point_in_the_sum_has_no_integer_instruction():
    def term(a, q, i, j, r):
        return i32(a[i, r]) * (i32(q[j, r]) - 3)

    case = product(term, np.zeros((M, N)), A=TOKEN_BYTES, Q=BYTES)
    assert "fit int8 or uint8" in carver.explain(case.func, "h100")
