"""Tokens whose rows are aligned to 16 bytes but not to a line, which TMA copies slowly."""

import re
from dataclasses import replace

import pytest
from operands import Stored, Symbolic, multiply, plain
from shape_forms import batched
from test_prepass import with_prepass
from test_shifted_tokens import BASE as SHIFTED
from test_shifted_tokens import int4
from workloads import FORMS

import carver


def first_choice(case):
    return carver.hints(case.func, "h100", constants=case.constants, top=1)[0]


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("h100", lambda: int4(37, 328)),
        ("h100", lambda: int4(37, 256, margin=8)),
        ("h100", lambda: int4(37, 259, margin=5)),
        ("h100", lambda: FORMS["W8A8"](37, 50, 336)),
        ("h100", lambda: FORMS["fp8 per token and channel"](37, 50, 352)),
        ("h100", lambda: FORMS["dense experts, counted"](37, 50, 200)),
        ("a100", lambda: int4(37, 328)),
        ("b200", lambda: multiply(plain("bfloat16"), plain("bfloat16"), 37, 50, 328)),
    ],
)
def test_a_prepass_may_align_them(check, target, case):
    check(case(), target, hint=with_prepass(case(), target))


@pytest.mark.parametrize("k", [72, 1096, 4099, 9000])
def test_large_blocks_copy_many_tokens(check, k):
    case = int4(131, k, n=16)
    check(case, hint=with_prepass(case))


@pytest.mark.parametrize("target", ["mi300x", "mi455x", "b200", "a100"])
def test_large_blocks_on_other_gpus(check, target):
    case = int4(131, 3001, n=16)
    check(case, target, hint=with_prepass(case, target))


def test_a_symbolic_count_and_a_batch(check):
    first, *others = (int4(Symbolic(m), 328) for m in (1, 0, 140))
    check(first, hint=with_prepass(first), others=others)
    check(case := batched((3,), (3,), 9, 24, 328), hint=with_prepass(case))


@pytest.mark.parametrize(("k", "margin"), [(1032, 0), (1024, 8), (1027, 5)])
def test_cp_async_may_bring_them(check, k, margin):
    check(int4(13, k, margin=margin), hint=SHIFTED)


@pytest.mark.parametrize(
    ("k", "margin", "prepass"), [(14336, 0, False), (14344, 0, True), (14336, 8, True), (14344, 56, False)]
)
def test_the_choice_follows_the_distance_between_rows(k, margin, prepass):
    """On an H100, rows of 14344 took 52 us in place and 28 us with a prepass."""
    assert first_choice(int4(128, k, n=4096, margin=margin)).prepass == prepass


def test_rows_that_begin_lines_have_no_prepass():
    case = multiply(plain("float16", margin=56), Stored(group=64), 16, 48, 264)
    with pytest.raises(carver.Unsupported, match="copied as they lie"):
        carver.compile(case.func, "h100", constants=case.constants, hint=replace(first_choice(case), prepass=True))


@pytest.mark.parametrize("k", [77, 328, 4099])
def test_the_rows_of_the_workspace_begin_lines(k):
    case = int4(20, k)
    kernel = carver.compile(case.func, "h100", constants=case.constants, hint=with_prepass(case))
    (workspace,) = kernel._compiled.program.workspaces
    assert 4 * int(workspace.shape[1]) == -(-2 * k // 128) * 128


@pytest.mark.parametrize(
    ("form", "shape"),
    [("W8A8", (512, 4096, 14352)), ("fp8 per token and channel", (24, 3584, 18945)), ("W8A8", (48, 4096, 14339))],
)
def test_the_screen_keeps_the_best_shape_with_a_prepass(form, shape):
    case = FORMS[form](*shape)
    first, many = (carver.hints(case.func, "h100", constants=case.constants, top=top) for top in (1, 400))
    assert first[0].predicted_us <= min(each.predicted_us for each in many if each.prepass)
    assert len(set(many)) == len(many)


@pytest.mark.parametrize(
    ("case", "repack", "reason"),
    [
        (lambda: int4(512, 4099, 4096), True, "A is .*: it does not lie along k in such rows\\.$"),
        (lambda: FORMS["W8A8"](512, 4096, 14352), True, "A is .*: its rows do not begin lines of 128 bytes"),
        (lambda: FORMS["GPTQ, group index"](512, 4096, 4096), True, "A is .*: it must follow the order of k"),
        (
            lambda: multiply(plain("int8"), plain("int8", transposed=True), 4096, 4096, 4096, out="int32"),
            False,
            "B is written .*: it does not lie along k .* name its buffers in `constants`",
        ),
    ],
)
def test_an_explanation_says_why_there_is_a_prepass(case, repack, reason):
    case = case()
    assert re.search(reason, carver.explain(case.func, "h100", constants=case.constants * repack), re.MULTILINE)
