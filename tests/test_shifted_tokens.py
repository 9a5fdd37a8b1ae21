"""Tokens in rows that are not aligned, which lanes shift into place as they read them."""

from dataclasses import replace

import numpy as np
import pytest
from operands import Stored, Symbolic, multiply, plain
from shape_forms import batched
from test_kernels import TMA, hint
from workloads import FORMS

import carver

BASE = hint("mma_m16n8k16_f16", 16, 64, 256, 256, stages=3, warps_k=4, split_k=8, shifted_tokens=True, **TMA)
FOR_AMPERE = replace(BASE, pipeline="cp.async", dependent_launch=False, threads=128, split_k=4)


def int4(m, k, n=72, **tokens):
    return multiply(plain("float16", **tokens), Stored(group=64), m, n, k)


@pytest.mark.parametrize("tail", range(1, 8))
def test_every_shift_of_a_row(check, tail):
    check(int4(13 + tail, 2048 + tail), hint=BASE)


@pytest.mark.parametrize(
    "changes",
    [
        {"block_m": 8, "block_k": 64, "warps_k": 1, "split_k": 1, "stages": 8, "late_scales": True},
        {"block_m": 24, "block_k": 1024, "stages": 2, "threads": 352},
        {"block_m": 64, "block_k": 128, "warps_m": 2, "warps_k": 1, "split_k": 3, "threads": 192},
    ],
)
@pytest.mark.parametrize("k", [1279, 1531])
def test_any_tile(check, changes, k):
    check(int4(70, k), hint=replace(BASE, **changes))


@pytest.mark.parametrize("target", ["h100", "a100", "b200"])
@pytest.mark.parametrize(("k", "margin"), [(1, 0), (7, 0), (1026, 0), (1028, 0), (1087, 0), (1027, 6)])
def test_a_single_token_is_copied_as_it_lies(check, target, k, margin):
    check(case := int4(1, k, margin=margin), target)
    assert "A is copied as it lies" in carver.explain(case.func, target, constants=case.constants)


@pytest.mark.parametrize("changes", [{}, {"shifted_tokens": False, "prepass": True}, {"shifted_tokens": False}])
def test_a_single_token_takes_the_hints_of_several(check, changes):
    check(int4(1, 2051), hint=replace(BASE, **changes))


def test_a_single_token_in_each_matrix_of_a_batch(check):
    check(batched((3,), (3,), 1, 24, 1027))


def test_a_gpu_with_no_tma(check):
    check(int4(5, 1101), "a100", hint=FOR_AMPERE)


def test_dense_weights_are_swizzled_behind_the_tokens(check):
    chosen = replace(BASE, instruction="mma_m16n8k16_bf16", block_m=8)
    check(multiply(plain("bfloat16"), plain("bfloat16"), 11, 72, 1027, out="float32"), hint=chosen)


def test_rows_with_a_margin(check):
    check(int4(9, 1024, margin=3), hint=BASE)


def test_symbolic_tokens(check):
    check(int4(Symbolic(17), 777), hint=BASE, others=[int4(Symbolic(1), 777)])


def test_a_batch_whose_matrices_start_anywhere(check):
    check(batched((3,), (3,), 5, 24, 601), hint=BASE)


def test_experts_whose_rows_start_anywhere(check):
    case = FORMS["dense experts, where"](37, 50, 333)
    hints = carver.hints(case.func, "h100", constants=case.constants, top=9999)
    check(case, hint=next(each for each in hints if each.shifted_tokens))


def test_a_token_that_is_not_finite_spoils_no_other():
    """The pieces that cover a row hold the ends of its neighbours."""
    case = int4(16, 515)
    case.inputs[0][1::2] = np.nan
    out = np.zeros_like(case.expected)
    carver.compile(case.func, "h100", constants=case.constants, hint=BASE).emulate(*case.inputs, out)
    np.testing.assert_array_equal(out[::2], case.expected[::2])


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        (lambda: int4(16, 1024), {}, "no matrix along k with unaligned rows"),
        (lambda: int4(17, 1027, transposed=True), {}, "no matrix along k with unaligned rows"),
        (lambda: int4(16, 1027), {"prepass": True}, "a prepass aligns them"),
        (lambda: int4(16, 1027), {"instruction": "wgmma_m64n16k16_f16"}, "only NVIDIA's mma"),
    ],
)
def test_it_is_refused_where_it_cannot_serve(case, changes, reason):
    with pytest.raises(carver.Unsupported, match=reason):
        carver.compile(case().func, "h100", constants=case().constants, hint=replace(BASE, **changes))


def test_it_is_chosen_for_few_tokens_and_a_prepass_for_many():
    few, many = (int4(m, 4099, 4096) for m in (4, 512))
    assert "shifted into place" in carver.explain(few.func, "h100", constants=few.constants)
    assert carver.hints(many.func, "h100", constants=many.constants)[0].prepass


BYTES = replace(BASE, instruction="mma_m16n8k32_s8_s8", block_k=512)
EIGHT_BIT_FORMS = (
    *("W8A8", "int8 x int4 per channel", "int8 x int4 in groups", "fp8 x int4 in groups", "e5m2 x e4m3 per channel"),
    *("fp8 block-scaled", "MXFP8 x MXFP8"),
)


def int8(m, k, n=72, **tokens):
    return multiply(plain("int8", **tokens), plain("int8"), m, n, k, out="int32")


@pytest.mark.parametrize("tail", [*range(1, 16, 2), 2, 4, 8, 16])
def test_every_shift_of_a_row_of_bytes(check, tail):
    check(int8(13 + tail, 2048 + tail), hint=BYTES)


@pytest.mark.parametrize(
    "changes",
    [
        {"block_m": 8, "block_k": 128, "warps_k": 1, "split_k": 1, "stages": 8},
        {"block_m": 24, "block_k": 1024, "stages": 2, "threads": 352},
        {"block_m": 48, "block_k": 256, "warps_m": 2, "warps_k": 1, "split_k": 3, "threads": 192},
    ],
)
def test_tiles_and_warps_that_start_in_the_middle_of_a_piece(check, changes):
    """Eight rows of an odd length are no multiple of 16 bytes."""
    check(int8(70, 1531), hint=replace(BYTES, **changes))


@pytest.mark.parametrize("target", ["h100", "rtx4090", "rtx5090"])
@pytest.mark.parametrize("form", EIGHT_BIT_FORMS)
def test_forms_with_tokens_of_eight_bits(check, form, target):
    case = FORMS[form](11, 136, 1285)
    hints = carver.hints(case.func, target, constants=case.constants, top=9999)
    check(case, target, hint=next(each for each in hints if each.shifted_tokens))


def test_symbolic_tokens_of_bytes_with_a_margin(check):
    check(int8(Symbolic(17), 1024, margin=5), hint=BYTES, others=[int8(Symbolic(1), 1024, margin=5)])


@pytest.mark.parametrize("target", ["h100", "a100", "b200", "rtx5090"])
@pytest.mark.parametrize(
    ("form", "k"), [("W8A8", 1), ("W8A8", 1028), ("fp8 block-scaled", 1285), ("MXFP8 x MXFP8", 77)]
)
def test_a_single_token_of_bytes(check, form, k, target):
    check(case := FORMS[form](1, 136, k), target)
    if form == "W8A8":
        assert "A is copied as it lies" in carver.explain(case.func, target, constants=case.constants)


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_constant_weights_of_a_single_row_are_repacked_like_any_others(dtype):
    case = multiply(plain(dtype), plain(dtype), 1, 24, 515, out="float32")
    assert "A is repacked once" in carver.explain(case.func, "h100", constants=["A"])
