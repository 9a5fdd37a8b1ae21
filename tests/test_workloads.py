"""Every form that front ends emit reaches a matrix instruction and is exact."""

import re

import numpy as np
import pytest
from conftest import check_report
from operands import Symbolic
from workloads import FORMS, TYPICAL

import carver

ALIGNED = (48, 256)
RAGGED = (21, 50, 336)  # The last group of k is partial for groups of 32 to 128.


def assert_instruction(kernel, types=()):
    family, *parts = kernel.hint.instruction.split("_")
    assert family in ("mma", "wgmma", "tcgen05")
    assert set(types) <= set(parts)


@pytest.mark.parametrize("name", TYPICAL)
def test_1_16_and_512_tokens(check, name):
    """One function with a symbolic token count compiles in half the time of three static ones."""
    first, *others = (FORMS[name](Symbolic(m), *ALIGNED) for m in (1, 16, 512))
    assert_instruction(check(first, others=others), FORMS[name].types)


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["gpu"], indirect=True)
@pytest.mark.parametrize("name", [name for name in FORMS if name not in TYPICAL and "experts" not in name])
def test_1_16_and_512_tokens_of_each_variant(check, name):
    test_1_16_and_512_tokens(check, name)


@pytest.mark.parametrize("name", FORMS)
def test_a_ragged_shape(check, name):
    assert_instruction(kernel := check(FORMS[name](*RAGGED)), FORMS[name].types)
    assert "mma" in kernel.assembly


@pytest.mark.parametrize("name", ["fp8 block-scaled", "W8A8", "W @ x", "int4 experts, where", "int4 experts, selects"])
def test_one_static_token(check, name):
    """An axis of extent 1 may be simplified out of the indices."""
    assert_instruction(check(FORMS[name](1, *ALIGNED)), FORMS[name].types)


@pytest.mark.parametrize("m", [1, Symbolic(5)], ids=["one", "symbolic"])
@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("dense experts")])
def test_each_way_to_route_is_recognised_at_any_count(name, m):
    problem = carver.analyze(FORMS[name](m, *ALIGNED).func)
    assert (problem.experts, problem.a.layout, problem.b.layout) == (6, "k_major", "k_major")


@pytest.mark.parametrize(("m", "n"), [(1, 512), (16, 48), (1, 48)])
def test_a_scale_that_no_iterator_places_stays_with_its_operand(m, n):
    problem = carver.analyze(FORMS["fp8 block-scaled"](m, n, 256).func)
    assert (problem.a.buffers, problem.b.buffers) == (("A", "AScale"), ("B", "BScale"))


@pytest.mark.parametrize("name", ["BitBLAS NF4", "MXFP4 x bf16", "fp8 block-scaled", "int4 experts, bounds"])
def test_weights_that_are_not_constants(check, name):
    assert_instruction(check(FORMS[name](16, *ALIGNED), repack=False))


@pytest.mark.parametrize(
    ("target", "name", "types"),
    [
        ("a100", "W8A8", ["s8"]),
        ("a100", "BitBLAS 2-bit, (u - Z) * S", ["f16"]),
        ("a100", "fp8 block-scaled", []),  # It has no fp8 instruction.
        ("a100", "int4 experts, counted", ["f16"]),
        ("rtx4090", "fp8 block-scaled", ["e4m3"]),
        ("rtx4090", "int8 x int4 in groups", ["s8"]),
        ("rtx4090", "MXFP4 x bf16", ["bf16"]),
        ("b200", "fp8 per token and channel", []),
        ("b200", "NVFP4 x bf16", []),
        ("b200", "A-group fp8 RCR", []),
        ("b200", "dense experts, masked sum", []),
    ],
)
def test_other_gpus(check, target, name, types):
    assert_instruction(check(FORMS[name](*RAGGED), target), types)


def test_k_is_split_across_the_groups_of_a_and_a_partial_last_one(check):
    case = FORMS["A-group fp8 RCR"](5, 48, 1104)
    hints = carver.hints(case.func, "h100", constants=case.constants, top=999)
    split = next(hint for hint in hints if hint.split_k > hint.warps_k)
    assert check(case, hint=split).hint.split_k > 1


@pytest.mark.parametrize("experts", [7, 19, 20, 40])
def test_each_row_finds_its_expert_whether_or_not_the_tiles_are_sorted(check, experts):
    """Few experts have their tiles taken longest first. The counts have ties, whole tiles and empty groups."""
    counts = tuple((16, 3, 0, 35, 3, 32, 15, 1)[i % 8] if i < 10 else i % 3 for i in range(experts))
    case = FORMS["dense experts, where"].build(sum(counts), 72, 64, shares=counts)
    sizes = {"block_m": 16, "block_n": 64, "block_k": 64, "stages": 2, "split_k": 1, "threads": 128}
    check(case, "a100", hint=carver.Hint(instruction="mma_m16n8k16_f16", **sizes, raster=2))


def test_one_kernel_serves_any_routing_of_the_tokens(check):
    def routed(m, shares):
        return FORMS["int4 experts, difference"].build(Symbolic(m), *ALIGNED, shares=shares)

    routings = [(70, (1, 0, 0, 0, 0, 0)), (70, (0, 0, 0, 0, 0, 1)), (6, (1,) * 6), (300, (129, 1, 0, 64, 7, 99))]
    first, *others = (routed(*routing) for routing in routings)
    assert_instruction(check(first, others=others))


@pytest.mark.parametrize("name", [name for name in FORMS if name.startswith("R.dequantize")])
def test_the_clamp_of_a_dequantize_takes_effect_in_the_data(name):
    *_, codes, scales, zeros = FORMS[name](*RAGGED).inputs
    assert np.abs((codes.astype(float) - zeros[:, None]) * scales[:, None]).max() > np.finfo(np.float16).max


@pytest.mark.parametrize(
    ("name", "repack", "family"),
    [
        ("float32 group scales", True, "mma"),
        ("MXFP4 x f16", True, "mma"),
        ("MXFP4 x bf16", False, "wgmma"),
        ("NVFP4 x f16", False, "mma"),
        ("AWQ", True, "wgmma"),
        ("GPTQ, group index", True, "mma"),
    ],
)
def test_scales_that_wait_for_the_partial_sums(check, name, repack, family):
    case = FORMS[name](13, 50, 640)
    hints = carver.hints(case.func, "h100", constants=case.constants * repack, top=9999)
    check(case, repack=repack, hint=next(h for h in hints if h.late_scales and h.instruction.startswith(family)))


@pytest.mark.parametrize(
    ("target", "instruction", "block_m", "threads", "split_k"),
    [("h100", "wgmma_m64n256k16_f16", 256, 384, 2), ("a100", "mma_m16n8k16_f16", 96, 256, 1)],
)
def test_an_experts_last_tile_is_multiplied_at_a_narrower_width(check, target, instruction, block_m, threads, split_k):
    counts = (1, 64, 65, 0, 130, 200, 256 + 33)
    case = FORMS["int4 experts, where"].build(sum(counts), 48, 256, shares=counts)
    sizes = {"block_m": block_m, "block_n": 128, "block_k": 64, "stages": 3, "split_k": split_k, "threads": threads}
    hint = carver.Hint(instruction=instruction, **sizes, pipeline="tma" if target == "h100" else "cp.async")
    kernel = check(case, target, hint=hint)
    if target == "h100":
        check_report(kernel)
        assert set(re.findall(r"m64n(\d+)k16", kernel.assembly)) == {str(width) for width in range(32, 257, 32)}
