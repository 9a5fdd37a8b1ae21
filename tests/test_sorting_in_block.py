"""Tokens that each block sorts by a group index for itself."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import check_report
from operands import Symbolic, multiply, plain
from test_group_index import EVEN, UNEVEN
from test_kernels import TMA, hint
from workloads import GPTQ, NF4, weight_only

import carver

BASE = hint("mma_m16n8k16_f16", 8, 64, 256, 288, stages=3, warps_k=2, split_k=4, **TMA)
LAYER = weight_only(replace(GPTQ, group_index=True))


@pytest.mark.parametrize("m", [1, 2, 3, 4, 5, 8, 11, 43])
def test_any_count_of_tokens(check, m):
    check(weight_only(EVEN)(m, 72, 512), hint=BASE)


@pytest.mark.parametrize(
    ("k", "changes"),
    [
        (1160, {"block_k": 64, "warps_k": 1, "split_k": 1, "threads": 160, "late_scales": True}),  # two turns
        (896, {"block_k": 128, "split_k": 6}),  # The blocks have two or three steps.
        (72, {"split_k": 2, "dependent_launch": False}),
    ],
)
def test_any_part_of_k(check, k, changes):
    check(weight_only(EVEN)(6, 40, k), hint=replace(BASE, **changes))


@pytest.mark.parametrize("weights", [UNEVEN, replace(NF4, group_index=True)], ids=["uneven groups", "a table"])
def test_other_weights(check, weights):
    check(weight_only(weights)(3, 40, 512), hint=BASE)


def test_bfloat16_rows_with_a_margin(check):
    case = multiply(plain("bfloat16", margin=8), replace(EVEN, dtype="bfloat16"), 7, 40, 512)
    check(case, hint=replace(BASE, instruction="mma_m16n8k16_bf16"))


def test_a_symbolic_count(check):
    first, *others = (LAYER(Symbolic(m), 40, 512) for m in (1, 0, 8, 9, 21, 70))
    check(first, others=others)


def test_a_layer_that_sorts_only_one_tile_has_a_range_for_it():
    case = LAYER(Symbolic(1), 4096, 4096)
    few, more, *_ = carver.explain(case.func, "h100", constants=case.constants).split("\n\n")[1:]
    assert few.startswith("1 to 8 tokens:\nA is read whole by each block")
    assert more.startswith("9 to ")


def test_a_token_that_is_not_finite_spoils_no_other():
    case = weight_only(EVEN)(5, 40, 520)
    case.inputs[0][1::2] = np.nan
    out = np.zeros_like(case.expected)
    carver.compile(case.func, "h100", constants=case.constants, hint=BASE).emulate(*case.inputs, out)
    np.testing.assert_array_equal(out[::2], case.expected[::2])


@pytest.mark.parametrize(
    ("tokens", "k", "changes", "reason"),
    [
        ({}, 512, {"block_m": 16}, "only with block_m=8"),
        ({}, 512, {"instruction": "wgmma_m64n8k16_f16"}, "only NVIDIA's 16-bit mma"),
        ({"transposed": True}, 512, {}, "no plain matrix"),
        ({"margin": 4}, 516, {}, "no plain matrix"),
        ({}, 32768, {}, "registers"),
    ],
)
def test_it_is_refused_where_it_cannot_serve(tokens, k, changes, reason):
    case = multiply(plain("float16", **tokens), EVEN, 8, 40, k)
    with pytest.raises(carver.Unsupported, match=reason):
        carver.compile(case.func, "h100", constants=case.constants, hint=replace(BASE, **changes))


@pytest.mark.parametrize(
    ("m", "n", "k", "prepass"),
    [(8, 4096, 4096, False), (16, 4096, 4096, True), (1, 28672, 4096, True), (64, 512, 3584, False)],
)
def test_it_is_chosen_for_few_tokens_of_a_small_layer(m, n, k, prepass):
    case = LAYER(m, n, k)
    kernel = carver.compile(case.func, "h100", constants=case.constants)
    assert kernel.hint.prepass == prepass
    check_report(kernel)
