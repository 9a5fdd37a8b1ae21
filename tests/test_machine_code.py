"""Full-size kernels become cubins with the instructions that they are meant to have, and no spills."""

import re

import pytest
from conftest import check_report, disassemble
from workloads import FORMS

import carver
from carver._examples import Example


@pytest.mark.parametrize(
    ("target", "m", "a", "b", "repack", "expected"),
    [
        ("h100", 1, "float16", "uint4b8", True, ["MMA", "UTMALDG", "LOP3"]),
        ("h100", 128, "bfloat16", "uint4b8", True, ["HGMMA.*BF16", "UTMALDG"]),
        ("h100", 4096, "float16", "uint4", True, ["HGMMA", "UTMALDG"]),
        ("h100", 4096, "bfloat16", "int4", False, ["HGMMA.*BF16", "PRMT"]),
        ("h200", 4096, "bfloat16", "bfloat16", False, ["HGMMA.*BF16", "LDSM"]),
        ("sm_80", 16, "bfloat16", "uint4b8", True, ["HMMA.16816.F32.BF16", "LDGSTS.*128"]),
        ("sm_80", 4096, "float16", "float16", False, ["HMMA.16816.F32", "LDGSTS.*128", "LDSM"]),
        ("sm_89", 512, "float16", "uint4b8", True, ["HMMA.16816.F32", "LDGSTS.*128"]),
        ("sm_86", 16, "float16", "uint4b8", False, ["HMMA.16816.F32", "LDGSTS.*128"]),
    ],
)
def test_the_first_choice(tmp_path, target, m, a, b, repack, expected):
    example = Example(m=m, n=4096, k=14336, a=a, b=b)
    kernel = carver.compile(example.function(), target, constants=example.constants if repack else ())
    check_report(kernel)
    code = disassemble(kernel, tmp_path)
    assert [pattern for pattern in expected if not re.search(pattern, code)] == []
    # No conversion to decode, and no atomics to sum. One that rounds up is part of an integer division.
    assert not re.search(r"\bI2F\b(?!\S*\.RP)|\bATOM| RED\b", code)


@pytest.mark.parametrize("form", ["fp8 per token and channel", "fp8 block-scaled"])
def test_the_largest_tiles_have_room_for_their_partial_sums(form):
    kernel = carver.compile(FORMS[form](2048, 16384, 2048).func, "h100")
    assert kernel.hint.shared_weights
    check_report(kernel)


@pytest.mark.parametrize(
    ("target", "m", "n", "k"),
    [("h100", 17, 50257, 768), ("h100", 200, 11008, 4096), ("h100", 1009, 4304, 10944), ("a100", 48, 1000, 1000)],
)
def test_every_hint_for_an_awkward_shape_compiles(target, m, n, k):
    example = Example(m=m, n=n, k=k, a="float16", b="uint4b8", group_size=64)
    hints = carver.hints(example.function(), target, constants=example.constants)
    assert len(set(hints)) == 8
    for hint in hints:
        kernel = carver.compile(example.function(), target, constants=example.constants, hint=hint)
        assert "mma" in kernel.assembly
        check_report(kernel)
