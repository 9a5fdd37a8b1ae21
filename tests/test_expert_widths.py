"""A block of a grouped product narrows a small tile to the rows that its expert has."""

import pytest
from expert_forms import experts
from test_kernels import hint
from workloads import INT4

COUNTS = (3, 8, 9, 0, 17, 24, 29)  # each width, full and not, and an expert with a second tile


@pytest.mark.parametrize("instruction", ["mma_m16n8k16_f16", "wgmma_m64n24k16_f16"])
def test_each_width_is_exact(check, instruction):
    chosen = hint(instruction, 24, 64, 128, 160, stages=3, pipeline="tma", late_scales=True)
    source = check(experts("counted", INT4, sum(COUNTS), 72, 384, shares=COUNTS), hint=chosen).source
    if instruction.startswith("wgmma"):
        assert all(f"m64n{width}k16" in source for width in (8, 16, 24))
