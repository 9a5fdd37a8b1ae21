"""Tokens that no copy can bring are written to a workspace once, by a kernel of their own."""

from dataclasses import replace

import forms
import numpy as np
import pytest
import tvm
from conftest import disassemble, to_torch
from narrow_forms import E2M3
from operands import Stored, Symbolic, multiply, plain
from shape_forms import conv2d, finish
from test_kernels import TMA, hint
from tvm import te
from workloads import AWQ, FORMS

import carver
from carver import _stage


def with_prepass(case, target="h100"):
    hints = carver.hints(case.func, target, constants=case.constants, top=9999)
    return next(each for each in hints if each.prepass)


@pytest.mark.parametrize(
    ("target", "name", "k"),
    [
        ("h100", "W @ x", 336),
        ("h100", "two's complement", 333),
        ("h100", "MXFP4 x MXFP4", 336),
        ("h100", "A-group fp8 CCR", 336),
        ("h100", "A-group fp8 CCC", 336),
        ("h100", "dense experts, where", 100),
        ("a100", "W8A8", 333),
        ("b200", "MXFP4 x MXFP4", 336),
    ],
)
def test_it_is_exact(check, target, name, k):
    case = FORMS[name](37, 50, k)
    assert check(case, target, hint=with_prepass(case, target)).source.count("__global__") == 2 * 2  # declared, defined


def test_six_bit_tokens_get_the_padding_that_tcgen05_reads(check):
    case = multiply(plain(E2M3), plain(E2M3), 21, 50, 200, out="float32")
    check(case, "b200", hint=with_prepass(case, "b200"))


def test_the_workspace_follows_a_symbolic_count(check):
    first, *others = (FORMS["two's complement"](Symbolic(m), 24, 77) for m in (1, 0, 70))
    check(first, hint=with_prepass(first), others=others)


INTERLEAVED = hint("mma_m16n8k16_f16", 16, 64, 256, 288, warps_k=2, split_k=4, prepass=True, **TMA)


@pytest.fixture
def short_rows_interleave(monkeypatch):
    """The emulator would take minutes to sort a row as long as those that do."""
    monkeypatch.setattr(_stage, "_SHORTEST_INTERLEAVED", 0)


@pytest.mark.usefixtures("short_rows_interleave")
@pytest.mark.parametrize(("m", "block_m"), [(1, 8), (7, 8), (16, 16), (21, 24), (30, 32), (37, 16)])
def test_few_tokens_are_sorted_side_by_side(check, m, block_m):
    kernel = check(FORMS["GPTQ, group index"](m, 72, 1152), hint=replace(INTERLEAVED, block_m=block_m))
    assert "x4.trans" in kernel.source


@pytest.mark.usefixtures("short_rows_interleave")
def test_a_symbolic_count_of_tokens_is_sorted_side_by_side(check):
    first, *others = (FORMS["GPTQ, group index"](Symbolic(m), 24, 384) for m in (3, 0, 16, 70))
    assert "x4.trans" in check(first, others=others).source


@pytest.mark.usefixtures("short_rows_interleave")
@pytest.mark.parametrize("shares_tokens", [False, True])
@pytest.mark.parametrize("changes", [{}, {"block_m": 8, "prepass": False}], ids=["by a prepass", "by each block"])
def test_a_batch_with_one_index_is_sorted_side_by_side(check, shares_tokens, changes):
    m, n, k = 19, 24, 640
    tokens = forms.integers((1 if shares_tokens else 3, m, k), "float16", 0)
    codes, scales = forms.integers((3, n, k), "uint8", 1, 0, 16), forms.powers_of_two((3, n, k // 128), "float16", 2)
    index = (np.random.default_rng(0).permutation(k) // 128).astype(np.int32)
    arrays = {"A": tokens, "Q": np.stack(list(map(forms.pack, codes))), "S": scales, "G": index}
    (a, q, s, g), r = forms.placeholders(**arrays), te.reduce_axis((0, k))

    def total(b, i, j):
        weight = forms.field(q[b, j, r // 8], r % 8).astype("float16") * s[b, j, g[r]]
        return te.sum(a[0 if shares_tokens else b, i, r].astype("float32") * weight.astype("float32"), r)

    expected = tokens.astype(float) @ (codes * scales[..., index].astype(float)).swapaxes(1, 2)
    case = finish([a, q, s, g], [*arrays.values()], te.compute((3, m, n), total), expected, constants=("Q", "S", "G"))
    assert "x4.trans" in check(case, hint=replace(INTERLEAVED, **changes)).source


@pytest.mark.usefixtures("short_rows_interleave")
@pytest.mark.parametrize(
    "tokens",
    [plain("float16", transposed=True), plain("float16", margin=1), replace(plain("float16", scale="same"), group=32)],
    ids=["transposed", "unaligned", "scaled"],
)
@pytest.mark.parametrize("target", ["h100", "a100"])
def test_any_tokens_are_sorted_side_by_side(check, tokens, target):
    on_ampere = {"pipeline": "cp.async", "dependent_launch": False, "threads": 256, "split_k": 2}
    chosen = replace(INTERLEAVED, **on_ampere) if target == "a100" else INTERLEAVED
    check(multiply(tokens, Stored(group=32, group_index="uneven"), 19, 72, 601), target, hint=chosen)


@pytest.mark.parametrize("name", ["W @ x", "A-group fp8 CCR", "A-group fp8 CCC"])
def test_it_is_chosen_when_many_tiles_would_each_compute_the_tokens(name):
    """A column-major output makes the tokens the product's second operand."""
    case = FORMS[name](512, 4096, 1024)
    assert "workspace" in carver.explain(case.func, "h100", constants=case.constants)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (lambda: FORMS["two's complement"](16, 48, 256), "copied as they lie"),
        (lambda: conv2d("NHWC"), "overlapping windows"),
        (lambda: multiply(AWQ, plain("float16"), 16, 48, 256, out="float16"), "may be the weights"),
    ],
)
def test_it_never_copies_what_would_grow_or_need_not_move(case, reason):
    func = case().func
    hints = carver.hints(func, "h100", top=9999)
    assert not any(hint.prepass for hint in hints)
    with pytest.raises(carver.Unsupported, match=reason):
        carver.compile(func, "h100", hint=replace(hints[0], prepass=True))


def test_the_rule_keeps_the_signature():
    func = FORMS["W @ x"](512, 4096, 1024).func
    schedule = carver.dlight.Matmul().apply(func, tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}))
    assert [p.name for p in schedule.mod["main"].params] == [p.name for p in func.params]


@pytest.mark.parametrize(("name", "k", "load"), [("W @ x", 256, "LDG"), ("GPTQ, group index", 8192, "LDG.E.U16")])
def test_no_token_is_read_before_the_previous_kernel_has_ended(tmp_path, name, k, load):
    case = FORMS[name](16, 48, k)
    kernel = carver.compile(case.func, "h100", constants=case.constants, hint=with_prepass(case))
    assert kernel.hint.dependent_launch
    (code,) = (part for part in disassemble(kernel, tmp_path).split(".section") if "LDG" in part and "MMA" not in part)
    assert code.index("ACQBULK") < code.index(load)


@pytest.mark.gpu
@pytest.mark.parametrize("framework", ["torch", "tvm"])
@pytest.mark.parametrize("way", ["prepass", "shifted_tokens"])
def test_a_chain_of_launches_sees_no_stale_tokens_or_workspace(framework, way):
    import torch

    n = 1001
    rotation = np.roll(np.eye(n, dtype=np.float16), 1, axis=1)
    (b,) = forms.placeholders(B=rotation)
    a, r = te.placeholder((16, n), "float16", "A"), te.reduce_axis((0, n))
    func = te.create_prim_func([a, b, te.compute((16, n), lambda i, j: te.sum(a[i, r] * b[j, r], r))])
    chosen = next(each for each in carver.hints(func, "auto", constants="B", top=9999) if getattr(each, way))
    run = carver.compile(func, "auto", constants="B", hint=chosen).bind(to_torch(rotation))
    start = torch.randint(-9, 9, (16, n), device="cuda").half()
    pair = [start.clone(), torch.empty_like(start)]
    given = pair if framework == "torch" else [tvm.runtime.from_dlpack(x) for x in pair]
    for i in range(50):
        run(given[i % 2], given[1 - i % 2])
    torch.cuda.synchronize()
    assert torch.equal(pair[0], start.roll(-50, 1))
