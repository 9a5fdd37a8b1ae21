"""Formats, and ways of writing them, that workloads.py lacks."""

import numpy as np
import pytest
from forms import Case, field, integers, numpy_type, pack, placeholders, powers_of_two
from gguf_forms import iq4_nl, q4_0, q5_0
from other_forms import (
    BYTES,
    CODES,
    NIBBLES,
    SCALES,
    WEIGHTS,
    ZERO,
    A,
    K,
    M,
    N,
    f16,
    f32,
    i32,
    int4,
    linear,
    nibble,
    padded_bit_planes,
    product,
    three_bits_with_activation_order,
)
from tvm import te, tirx
from workloads import FORMS

import carver
from carver import _tir
from carver.schedules import narrow_floats


@pytest.fixture
def exact(check):
    """Like `check`, but for an A100 unless told otherwise, and with machine code only if something needs it."""
    return lambda case, target="a100", **options: check(case, target, lazily=True, **options)


@pytest.mark.parametrize(("rows", "columns", "repack"), [(19, K, True), (19, K, False), (N, K - 64, True)])
def test_padded_weights_are_not_read_past_their_arrays(exact, rows, columns, repack):
    case = linear(
        lambda q, s, j, r: tirx.if_then_else(tirx.all(j < rows, r < columns), int4(q, s, j, r), ZERO),
        np.pad(WEIGHTS[:rows, :columns], [(0, N - rows), (0, K - columns)]),
        Q=NIBBLES[:rows, : columns // 2].copy(),
        S=SCALES[:rows, : columns // 32].copy(),
    )
    assert carver.analyze(case.func).b.format.bits == 4
    exact(case, repack=repack)


def test_a_group_index_of_minus_one_prunes_its_column(exact):
    groups = integers(K, "int32", 3, -1, K // 32)
    case = linear(
        lambda q, s, g, j, r: f16(nibble(q, j, r) - 8) * tirx.if_then_else(g[r] >= 0, s[j, g[r]], ZERO),
        (CODES - 8) * SCALES[:, groups] * (groups >= 0),
        Q=NIBBLES,
        S=SCALES,
        G=groups,
    )
    exact(case)


def test_a_block_scaled_instruction_keeps_the_mask_on_its_scales(exact):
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
    exact(case, "rtx5090", repack=False, hint=next(hint for hint in hints if "ue4m3" in hint.instruction))


TOKEN_BYTES = integers((M, K), "int8", 6, -128, 127)


def test_a_zero_point_that_is_cast_to_int8_may_be_negative(exact):
    case = product(
        lambda a, q, z, i, j, r: i32(a[i, r]) * ((i32(q[j, r]) & 127) - i32(z[j, 0].astype("int8"))),
        TOKEN_BYTES.astype(int) @ ((BYTES & 127).astype(int) - BYTES[:, :1].view(np.int8)).T,
        A=TOKEN_BYTES,
        Q=BYTES,
        Z=BYTES[:, :1].copy(),
    )
    exact(case)


@pytest.mark.parametrize(("storage", "signed"), [("uint32", "int32"), ("int8", "int8")])
def test_a_sign_extended_field_is_clamped_in_another_block(exact, storage, signed):
    """Within one block, TE's own simplifier drops the clamp."""
    words, bits = pack(CODES, storage), np.dtype(storage).itemsize * 8
    (q,), (a,), r = placeholders(Q=words), placeholders(A=A), te.reduce_axis((0, K))

    def extended(j, r):
        highest = q[j, r // (bits // 4)] << (bits - 4 - r % (bits // 4) * 4).astype(storage)
        return highest.astype(signed) >> tirx.const(bits - 4, signed)

    values = te.compute((N, K), extended)
    sums = te.compute((M, N), lambda i, j: te.sum(f32(a[i, r]) * f32(tirx.max(i32(values[j, r]), -7)), r))
    expected = A.astype(float) @ np.maximum((CODES ^ 8) - 8, -7).T
    exact(Case(te.create_prim_func([a, q, sums]), [A, words], expected.astype("float32"), ("Q",)))


def test_products_that_are_truncated_are_no_matmul():
    case = product(lambda a, b, i, j, r: i32(a[i, r] * b[j, r]), np.zeros((M, N)), A=A, B=WEIGHTS.astype("float16"))
    assert carver.analyze(case.func) is None


def test_bytes_that_are_multiplied_in_16_bits(exact):
    def term(a, q, i, j, r):
        return i32(a[i, r].astype("int16") * q[j, r].astype("int16"))

    signed = BYTES.view(np.int8)
    case = product(term, TOKEN_BYTES.astype(int) @ signed.T, A=TOKEN_BYTES, Q=signed)
    assert "s8" in exact(case).hint.instruction


def test_a_shift_count_may_be_negative_in_the_branch_that_is_not_taken(exact):
    def weight(q, s, j, r):
        word, place = q[j, r // 8], r % 8 * 4
        low, high = word >> place.astype("uint32"), word >> 16 >> (place - 16).astype("uint32")
        return f16((i32(tirx.if_then_else(place < 16, low, high)) & 15) - 8) * s[j, r // 32]

    exact(linear(weight, WEIGHTS, Q=pack(CODES), S=SCALES))


def test_a_mask_may_be_shifted_too_far_in_the_branch_that_is_not_taken(exact):
    def weight(q, j, r):
        first, second = q[j, r // 64 * 2] & 1 << r % 64, q[j, r // 64 * 2 + 1] & 1 << r % 64 - 32
        return f16(tirx.if_then_else(r % 64 < 32, first, second) != 0)

    exact(linear(weight, CODES & 1, Q=pack(CODES & 1, "int32", 1)))


@pytest.mark.parametrize(
    ("make", "bits", "target"),
    [
        (lambda: q4_0(M, N, K), 4, "h100"),
        (lambda: q5_0(M, N, K), 5, "h100"),
        (lambda: q5_0(M, N, K, rounded=False), 5, "a100"),
        (lambda: iq4_nl(M, N, K), 4, "mi300x"),
        (three_bits_with_activation_order, 3, "a100"),
        (padded_bit_planes, 4, "a100"),
    ],
)
def test_a_code_that_is_no_field_of_one_word_is_decoded_in_registers(exact, make, bits, target):
    case = make()
    assert carver.analyze(case.func).b.format.bits == bits
    assert "B is repacked once into fragment order" in carver.explain(case.func, target, constants=case.constants)
    exact(case, target)


@pytest.mark.parametrize(("storage", "per_word"), [("uint32", 8), ("uint16", 4)])
@pytest.mark.parametrize("repack", [True, False])
def test_one_odd_word_is_not_taken_for_its_nibbles(exact, storage, per_word, repack):
    words = pack(CODES, storage)
    words[:, ::3] = 12345

    def weight(q, j, r):
        return f16(tirx.Select(q[j, r // per_word] == 12345, 0, i32(field(q[j, r // per_word], r % per_word))))

    is_kept = (words != 12345).repeat(per_word, 1)
    exact(linear(weight, CODES * is_kept, Q=words), repack=repack)


@pytest.mark.parametrize(
    "term",
    [lambda a, q, s: f32(a) * (f32(q) / s), lambda a, q, s: f32(a) * f32(q) / s, lambda a, q, s: f32(a * f16(q)) / s],
)
def test_a_scale_may_divide(exact, term):
    codes, scales = (CODES - 8).astype(np.int8), SCALES.astype(np.float32)
    expected = A.astype(float) @ (codes / scales.repeat(32, 1)).T
    case = product(lambda a, q, s, i, j, r: term(a[i, r], q[j, r], s[j, r // 32]), expected, A=A, Q=codes, S=scales)
    assert "mma" in exact(case).hint.instruction


@pytest.mark.parametrize("weight", [lambda u, s: u / s, lambda u, s: (1 / u) * s], ids=["tail", "table"])
@pytest.mark.parametrize(
    ("target", "m", "repack"), [("h100", 70, True), ("a100", 1, False), ("b200", 70, True), ("mi300x", 16, True)]
)
def test_what_is_infinite_at_zero_leaves_no_nan_past_the_end_of_k(exact, weight, target, m, repack):
    k, tokens = 160, integers((m, 160), "float16", 0)
    codes, scales = 2 ** (CODES[:, :k] & 3), SCALES[:, : k // 32].copy()
    (a, q, s), r = placeholders(A=tokens, Q=pack(codes, "uint8"), S=scales), te.reduce_axis((0, k))
    out = te.compute((m, N), lambda i, j: te.sum(f32(a[i, r]) * f32(weight(f16(nibble(q, j, r)), s[j, r // 32])), r))
    expected = f32(tokens.astype(float) @ weight(codes, scales.repeat(32, 1)).T)
    case = Case(te.create_prim_func([a, q, s, out]), [tokens, pack(codes, "uint8"), scales], expected, ("Q", "S"))
    exact(case, target, repack=repack)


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


def test_a_library_function_builds_in_16_bits(exact):
    case = dense(lambda x: tirx.copysign(tirx.const(1, "float16"), f16(x - 0.01)), lambda x: np.sign(x - 0.01))
    assert exact(case).binary


def test_a_function_that_amd_lacks_is_named():
    with pytest.raises(carver.Unsupported, match="has no atan"):
        carver.compile(dense(tirx.atan, np.arctan).func, "mi300x")


@pytest.mark.parametrize("target", ["a100", "mi300x"])
def test_explain_tells_of_constants_and_blames_no_other_decoder(target):
    assert "name its buffers in `constants`" in (text := carver.explain(q5_0(M, N, K).func, target))
    assert "only one operand" not in text


def test_explain_does_not_call_aligned_codes_unaligned():
    assert "does not lie" not in carver.explain(linear(int4, WEIGHTS, Q=NIBBLES, S=SCALES).func, "mi300x")


def test_explain_says_why_a_zero_point_in_the_sum_has_no_integer_instruction():
    def term(a, q, i, j, r):
        return i32(a[i, r]) * (i32(q[j, r]) - 3)

    case = product(term, np.zeros((M, N)), A=TOKEN_BYTES, Q=BYTES)
    assert "fit int8 or uint8" in carver.explain(case.func, "h100")


@pytest.mark.parametrize(
    ("dtype", "target"),
    [("float8_e4m3fn", "a100"), ("float8_e5m2fnuz", "h100"), ("float6_e2m3fn", "h100"), ("float8_e8m0fnu", "mi300x")],
)
def test_the_tokens_may_be_rounded_to_a_float_that_the_gpu_lacks(exact, dtype, target):
    tokens = np.abs(A) * np.float16(1.37) + np.float16(0.3)
    expected = tokens.astype(np.float32).astype(numpy_type(dtype)).astype(float) @ WEIGHTS.T
    case = product(lambda a, b, i, j, r: f32(a[i, r].astype(dtype)) * f32(b[j, r]), expected, A=tokens, B=f16(WEIGHTS))
    assert exact(case, target).binary


def test_every_rounding_to_e8m0_is_that_of_ml_dtypes():
    floats = ((np.arange(2**12, dtype=np.uint32)[:, None] << 20) + np.uint32([0, 1, 2**20 - 1])).view(np.float32)
    rounded = narrow_floats._rounded(tirx.Var("x", "float32"), "float8_e8m0fnu")
    codes = _tir.evaluate(rounded.body, lambda _: floats.view(np.int32))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(codes, floats.astype(numpy_type("float8_e8m0fnu")).view(np.uint8))


def test_amds_fp8_reaches_hopper_as_bytes(exact):
    codes, dtype = (CODES - 8.0).astype(numpy_type("float8_e4m3fnuz")), "float8_e4m3fnuz"
    with pytest.raises(carver.Unsupported, match="B is float8_e4m3fnuz, which CUDA lacks; declare it as uint8"):
        carver.compile(linear(lambda b, j, r: b[j, r], CODES - 8, B=codes).func, "h100")
    case = linear(lambda b, j, r: tirx.reinterpret(dtype, b[j, r]), CODES - 8, B=codes.view(np.uint8))
    assert all(exact(case, "h100", repack=repack).binary for repack in (True, False))


def test_an_output_of_less_than_a_byte_is_refused():
    with pytest.raises(carver.Unsupported, match="is float4_e2m1fn; store each code in a byte"):
        carver.compile(dense(lambda x: x.astype("float4_e2m1fn"), np.sign).func, "h100")


def test_int4_that_is_cast_to_fp8_runs_where_there_is_no_fp8(exact):
    assert exact(FORMS["fp8 x int4 per channel"](M, N, K), "a100").binary
