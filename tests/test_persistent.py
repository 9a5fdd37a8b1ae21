"""Blocks that take several tiles, and pairs that share one. The GPU is given four SMs, so that small problems do."""

from dataclasses import replace

import forms
import pytest
import shape_forms
from test_kernels import STAGINGS, TMA, hint
from workloads import FORMS

import carver
from carver._api import resolve_target
from carver._config import config_of

SMALL = replace(resolve_target("h100"), sms=4)
BOTH = {"persistent": True, "multicast": True, **TMA}
# Each has an odd count of tiles along the side that is paired, and steps that do not divide its ring.
STRUCTURES = {
    "persistent": hint("wgmma_m64n48k16_f16", 48, 128, 128, 288, persistent=True, raster=2, **TMA),
    "shared tokens": hint("wgmma_m64n80k16_f16", 80, 64, 64, 160, stages=3, multicast=True, **TMA),
    "shared weights, mma": hint("mma_m16n8k16_f16", 8, 64, 128, 160, multicast=True, pipeline="tma"),
    "both, two tiles a warpgroup": hint("wgmma_m64n32k16_f16", 32, 256, 64, 384, stages=3, **BOTH),
    "both, two teams along m": hint("wgmma_m64n32k16_f16", 64, 64, 64, 288, warps_m=2, stages=4, **BOTH),
}


@pytest.mark.parametrize("staging", STAGINGS)
@pytest.mark.parametrize("structure", STRUCTURES)
def test_each_structure_with_each_staging(check, structure, staging):
    weights, repack = STAGINGS[staging]
    m = 21 if "mma" in structure else 135
    check(forms.matmul(m, weights(264, 320)), SMALL, repack=repack, hint=STRUCTURES[structure])


@pytest.mark.parametrize(("m", "n", "shared"), [(120, 264, "a"), (135, 264, "b"), (250, 136, "b")])
def test_a_square_tile_shares_the_larger_matrix_if_that_leaves_no_twin_idle(check, m, n, shared):
    case, chosen = forms.matmul(m, forms.dense(n, 320)), hint("wgmma_m64n64k16_f16", 64, 64, 64, 160, stages=3, **BOTH)
    assert config_of(carver.analyze(case.func), chosen, SMALL).multicast == shared
    check(case, SMALL, repack=False, hint=chosen)


@pytest.mark.parametrize(("n", "out"), [(200, "float16"), (199, "float16"), (200, "float32")])
def test_the_epilogue_fuses_and_only_aligned_halves_leave_by_tma(check, n, out):
    case = forms.matmul((2, 50), forms.quantized(n, 128), out=out, epilogue=True, symbolic=True)
    kernel = check(case, SMALL, hint=STRUCTURES["both, two teams along m"])
    assert ("bulk_group" in kernel.assembly) == ((n, out) == (200, "float16"))


def test_a_full_ring_leaves_the_output_several_rounds(check):
    tight = replace(SMALL, shared_bytes=3 * 16 * 1024 + 20 * 1024)
    chosen = hint("wgmma_m64n64k16_f16", 64 * 3, 64, 64, 160, persistent=True, **TMA)
    kernel = check(forms.matmul(400, forms.dense(136, 128)), replace(tight, shared_bytes=82 * 1024), hint=chosen)
    assert kernel.assembly.count("cp.async.bulk.commit_group") == 2


@pytest.mark.parametrize(
    ("form", "instruction", "options"),
    [
        ("fp8 block-scaled", "wgmma_m64n48k32_e4m3_e4m3", {"transposed": True, "block_m": 128, "block_n": 48}),
        ("fp8 block-scaled", "wgmma_m64n48k32_e4m3_e4m3", {}),
        ("BitBLAS NF4", "wgmma_m64n48k16_f16", {}),
        ("GPTQ, group index", "wgmma_m64n48k16_f16", {"prepass": True}),
        ("float32 group scales and weights", "wgmma_m64n48k16_bf16", {}),
    ],
)
def test_scales_tables_and_a_prepass_carry_over_from_tile_to_tile(check, form, instruction, options):
    check(
        FORMS[form](150, 264, 640),
        SMALL,
        hint=replace(hint(instruction, 48, 128, 128, 384, stages=3, **BOTH), **options),
    )


@pytest.mark.parametrize(
    ("form", "instruction", "options"),
    [
        ("fp8 block-scaled", "wgmma_m64n48k32_e4m3_e4m3", {"block_n": 256, "block_k": 256, "stages": 2, **BOTH}),
        ("fp8 per tensor", "wgmma_m64n48k32_e4m3_e4m3", {"block_n": 64, "block_k": 512, "split_k": 2, "warps_k": 2}),
        ("W8A8", "wgmma_m64n48k32_s8_s8", {"block_n": 256}),
        ("dense", "wgmma_m64n48k16_f16", {"block_n": 256, "stages": 2, **BOTH}),
    ],
)
def test_weights_that_stay_in_shared_memory(check, form, instruction, options):
    case = forms.matmul(50, forms.dense(264, 640)) if form == "dense" else FORMS[form](50, 264, 640)
    chosen = replace(hint(instruction, 48, 128, 128, 384, stages=3, shared_weights=True, **TMA), **options)
    assert "ldmatrix" not in check(case, SMALL, hint=chosen).assembly


def test_a_batch_is_stored_matrix_by_matrix(check):
    check(shape_forms.batched((3,), (3,), 40, 72, 64), SMALL, repack=False, hint=STRUCTURES["both, two teams along m"])


@pytest.mark.parametrize(
    ("change", "target", "reason"),
    [
        ({"split_k": 2}, "h100", "sum all of k"),
        ({"block_m": 24, "instruction": "wgmma_m64n24k16_f16"}, "h100", "multiple of 16 tokens"),
        ({"shared_weights": True, "instruction": "mma_m16n8k16_f16"}, "h100", "shared_weights needs wgmma"),
        ({"pipeline": "cp.async"}, "h100", "persistent needs pipeline='tma'"),
        ({"persistent": False, "multicast": True, "instruction": "mma_m16n8k16_f16"}, "rtx5090", "cluster of two"),
    ],
)
def test_what_cannot_persist_or_pair_is_refused(change, target, reason):
    with pytest.raises(carver.Unsupported, match=reason):
        carver.compile(
            forms.matmul(64, forms.dense(128, 512)).func, target, hint=replace(STRUCTURES["persistent"], **change)
        )
