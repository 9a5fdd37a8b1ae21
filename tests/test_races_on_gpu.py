"""Many launches of kernels that keep an SM's loads busy. A race that one launch survives shows in some of them."""

import pytest
from conftest import to_torch
from test_shifted_tokens import int4
from workloads import FORMS

import carver

CASES = {
    "shifted tokens": lambda: int4(16, 14339, n=4096),
    "shifted tokens of 8 bits": lambda: FORMS["W8A8"](16, 4096, 14339),
    "shifted tokens and staged scales": lambda: FORMS["fp8 block-scaled"](16, 4096, 4099),
    "tokens that begin within a sector": lambda: int4(16, 14344, n=4096),
    "a prepass beside the ring": lambda: int4(24, 4099, n=4096),
    "tokens sorted in the block": lambda: FORMS["GPTQ, group index"](24, 1024, 4096),
    "staged scales": lambda: FORMS["fp8 block-scaled"](16, 4096, 4096),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_launch_is_exact(name):
    import torch

    case = CASES[name]()
    inputs = {parameter.name: to_torch(array) for parameter, array in zip(case.func.params, case.inputs, strict=False)}
    run = carver.compile(case.func, "auto", constants=case.constants).bind(*map(inputs.pop, case.constants))
    expected = to_torch(case.expected)
    outputs = torch.zeros_like(expected).repeat(500, 1, 1)
    flush = torch.zeros(1 << 27, dtype=torch.uint8, device="cuda")
    for output in outputs:
        flush.zero_()  # The loads then miss the L2, and wait longest.
        run(*inputs.values(), output)
    assert int((outputs != expected).flatten(1).any(1).sum()) == 0
