"""Hints for tilelang and Triton, with neither installed. tests/tilelang gives them to the real compilers."""

import subprocess
import sys

import numpy as np
import pytest

import carver
import carver.tilelang
import carver.triton
from carver._examples import Example
from carver.targets import _TARGETS

SHAPES = [(1, 4096, 14336), (17, 50257, 1000), (4095, 4304, 10944), (None, 8, 24), (64, 1001, 1001), (0, 64, 64)]
TYPES = [("float16", "float16"), ("bfloat16", "uint4"), ("int8", "int8"), ("float8_e4m3fn", "float8_e4m3fn")]


def problem(m, n, k, a="float16", b=None):
    return Example(m=m, n=n, k=k, a=a, b=b or a).problem()


@pytest.mark.parametrize("compiler", ["tilelang", "triton"])
@pytest.mark.parametrize("target", [row.name for row in _TARGETS])
def test_every_target_gives_matrix_instructions_within_the_compilers_limits(target, compiler):
    if (target, compiler) == ("mi455x", "tilelang"):
        with pytest.raises(carver.Unsupported, match=r"tilelang has no matrix instruction .* on mi455x"):
            carver.hints(problem(16, 64, 64), target, compiler=compiler)
        return
    for each in (problem(*shape, *types) for shape in SHAPES for types in TYPES):
        hints = carver.hints(each, target, compiler=compiler)
        assert 0 < len(set(hints)) == len(hints)
        assert [hint.predicted_us for hint in hints] == sorted(hint.predicted_us for hint in hints)
        for hint in hints:
            assert hint.instruction.startswith(("mma", "wgmma", "tcgen05", "mfma", "wmma"))
            assert (hint.split_k, hint.block_m % 16, hint.block_n % 16, hint.block_k % 16) == (1, 0, 0, 0)
            if compiler == "triton":
                assert (hint.block_m * hint.block_n * hint.block_k * hint.threads).bit_count() == 1
            assert carver.Hint.from_json(hint.to_json()) == hint


@pytest.mark.parametrize("compiler", ["tilelang", "triton"])
def test_few_tokens_fill_the_sms_and_many_take_the_wide_instruction(compiler):
    def first(m, target):
        return carver.hints(problem(m, 4096, 4096), target, top=1, compiler=compiler)[0]

    assert 4096 // first(16, "h100").block_n >= 132 // 2 - 2
    for target, family in (("h100", "wgmma"), ("b200", "tcgen05"), ("mi300x", "mfma"), ("rx9070xt", "wmma")):
        assert first(4096, target).instruction.startswith(family)


@pytest.mark.parametrize("compiler", ["tilelang", "triton"])
@pytest.mark.parametrize("types", TYPES, ids=str)
def test_a_large_problem_has_as_many_hints_as_were_asked_for_and_they_differ_in_their_tiles(compiler, types):
    for top in (1, 8, 20):
        hints = carver.hints(problem(1009, 12280, 4096, *types), "h100", top=top, compiler=compiler)
        assert len(hints) == top <= 2 * len({(hint.block_m, hint.block_n, hint.threads) for hint in hints})


def test_float32_needs_leave_to_be_cut():
    with pytest.raises(carver.Unsupported, match="tf32"):
        carver.hints(problem(64, 64, 64, "float32"), "h100", compiler="triton")
    assert "tf32" in carver.hints(problem(64, 64, 64, "float32"), "h100", compiler="triton", tf32=True)[0].instruction


def test_an_unknown_compiler_is_refused():
    with pytest.raises(carver.InvalidArgument, match="Did you mean 'triton'"):
        carver.hints(problem(64, 64, 64), "h100", compiler="tritn")


def test_configs_are_the_hints_under_the_users_names():
    each = problem(100, 4096, 4096)
    configs = carver.tilelang.configs(each, "h100", top=3, rename={"threads": "thread_num"})
    assert configs == [
        {
            "block_M": h.block_m,
            "block_N": h.block_n,
            "block_K": h.block_k,
            "num_stages": h.stages,
            "thread_num": h.threads,
        }
        for h in carver.hints(each, "h100", top=3, compiler="tilelang")
    ]
    for rename, message in (({"thread": "x"}, "Did you mean 'threads'"), ({"block_M": "block_N"}, "the same name")):
        with pytest.raises(carver.InvalidArgument, match=message):
            carver.tilelang.configs(each, "h100", rename=rename)


def test_top_may_be_numpys_or_more_than_there_are():
    each = problem(16, 16, 64)
    assert len(carver.tilelang.configs(each, "a100", top=np.int64(2))) == 2
    assert carver.tilelang.configs(each, "a100", top=10**30) == carver.tilelang.configs(each, "a100", top=10**4)
    assert carver.hints(each, "a100", top=10**30) == carver.hints(each, "a100", top=10**4)


@pytest.mark.parametrize("auto", ["auto", "AUTO"])
def test_prune_looks_for_the_gpu_only_when_it_prunes(auto, monkeypatch):
    asked = []
    monkeypatch.setattr(carver._device, "describe", lambda: asked.append(0) or ("H100", "sm_90", 132))
    prune = carver.triton.prune(problem(64, 64, 64), auto)
    assert asked == []
    assert (prune([], {}), asked) == ([], [0])


def test_a_ready_kernel_says_that_it_needs_tilelang():
    with pytest.raises(carver.Unavailable, match=r"\[tilelang\]"):
        carver.tilelang.program(problem(64, 64, 64), "h100")


def test_planning_imports_no_compiler():
    script = (
        "import sys, carver, carver.tilelang, carver.triton; x = carver.Operand(dtype='float16');"
        "carver.tilelang.configs(carver.Problem(m=1, n=64, k=64, a=x, b=x, out_dtype='float16'), 'b200');"
        "print(*{'tvm', 'tilelang', 'triton', 'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"
