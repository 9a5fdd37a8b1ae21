"""Dense and 8-bit constants in long rows that begin no line, which are repacked into rows that do."""

import numpy as np
import pytest
from graphs import machine_for, module_of, scheduled, tensors
from narrow_forms import E4M3
from operands import Symbolic, multiply, plain
from test_released import checksums
from tvm import relax
from workloads import FORMS

import carver
from carver import _api
from carver.analysis.match import match


def dense(dtype, k, m=9, n=24, **layout):
    return multiply(plain(dtype), plain(dtype, **layout), m, n, k, out="float64" if dtype == "float64" else "float32")


def repacked_shapes(kernel):
    return list(kernel._signature.repacked.values())


@pytest.mark.parametrize(
    ("target", "case", "shape"),
    [
        ("h100", lambda: dense("float16", 515), (24, 288)),
        ("h100", lambda: dense("float16", 520), (24, 288)),
        ("h100", lambda: dense("bfloat16", 528, m=70), (24, 288)),
        ("h100", lambda: dense("float16", 512, margin=8), (24, 256)),
        ("h100", lambda: dense("float16", 512, n=520, transposed=True), (520, 256)),
        ("h100", lambda: dense("float64", 130), (24, 288)),
        ("h100", lambda: FORMS["W8A8"](9, 24, 1056), (24, 288)),
        ("h100", lambda: FORMS["fp8 block-scaled"](9, 24, 1040), (24, 288)),
        ("h100", lambda: FORMS["dense experts, counted"](37, 16, 520), (6 * 16, 288)),
        ("a100", lambda: dense("float16", 520), (24, 288)),
        ("b200", lambda: dense("bfloat16", 520), (24, 288)),
        ("b200", lambda: dense(E4M3, 1040), (24, 288)),
        ("mi300x", lambda: dense("float16", 515), (24, 288)),
    ],
)
def test_each_row_begins_a_line(check, target, case, shape):
    assert repacked_shapes(check(case(), target)) == [shape]


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("h100", lambda: dense("float16", 504)),
        ("h100", lambda: dense("float16", 544)),
        ("h100", lambda: dense("float16", 520, margin=56)),
        ("h100", lambda: dense("float16", 512, n=576, transposed=True)),
        ("h100", lambda: dense("float16", 8, n=520, transposed=True)),
        ("mi300x", lambda: dense("float16", 520)),
    ],
    ids=["short", "half lines", "lines with gaps", "lines along n", "short k", "AMD"],
)
def test_others_are_read_in_place(target, case):
    assert not repacked_shapes(carver.compile(case().func, target, constants=case().constants))


def test_weights_that_are_no_constants_are_read_in_place(check):
    assert not repacked_shapes(check(dense("float16", 520), repack=False))


def first_hints(case):
    """Return the best for each choice of `transposed` and `prepass`."""
    hints = carver.hints(case.func, "h100", constants=case.constants, top=2000)
    return {(hint.transposed, hint.prepass): hint for hint in reversed(hints)}


@pytest.mark.parametrize("prepass", [False, True])
@pytest.mark.parametrize(
    ("form", "k"), [("fp8 block-scaled", 1040), ("fp8 block-scaled", 1027), ("A-group fp8 CRR", 384)]
)
def test_scaled_tokens_may_take_either_place(check, form, k, prepass):
    case = FORMS[form](130, 104, k)
    kernels = [check(case, hint=first_hints(case)[transposed, prepass]) for transposed in (False, True)]
    assert repacked_shapes(kernels[0]) == repacked_shapes(kernels[1]) == [(104, -(-k // 128) * 32)]


def test_one_function_may_have_them_in_both_places():
    few, many = (FORMS["fp8 block-scaled"](Symbolic(m), 104, 1040) for m in (5, 140))
    found, hints = match(few.func).with_constants(few.constants), first_hints(few)
    for first in (False, True):
        dispatch = [(16, hints[first, True]), (None, hints[not first, True])]
        kernel = _api.build(found, dispatch, _api.resolve_target("h100"), tuple(few.constants))
        assert len(kernel._signature.workspaces) == 1
        for case in (few, many):
            kernel.emulate(*case.inputs, out := case.poisoned())
            case.check(out)


def test_many_scaled_tokens_take_the_first_place():
    """On an H100 the other way is a quarter slower."""
    case = FORMS["fp8 block-scaled"](2048, 4096, 4112)
    assert carver.hints(case.func, "h100", constants=case.constants, top=1)[0].transposed


def graph_of(case):
    def body(builder, x, weights):
        callee = builder.add_func(case.func.without_attr("global_symbol"), "layer")
        return builder.emit(relax.call_tir(callee, [x, weights], relax.TensorType(case.expected.shape)))

    return module_of(body, case.inputs[:1], case.inputs[1:])


def in_rows(weights, multiple):
    as_bytes = weights.view(np.uint8)
    return np.pad(as_bytes, [(0, 0), (0, -as_bytes.shape[1] % multiple)]).view(np.uint32)


@pytest.mark.parametrize(("dtype", "k"), [("float16", 515), ("bfloat16", 520), (E4M3, 1030), (E4M3, 1040)])
def test_what_version_1_stored_is_upgraded(dtype, k):
    """It filled rows up to 16 bytes, and kept those that were so already as they lay."""
    case = dense(dtype, k)
    (x, weights), source = case.inputs, graph_of(case)
    stored = [in_rows(weights, 16) if weights[0].nbytes % 16 else weights]
    expected = checksums([in_rows(weights, 128)])
    assert checksums(carver.relax.upgrade_params(source, "h100", stored)) == expected

    upgraded = carver.relax.upgrade_params(source, "h100", tensors(stored))
    machine = machine_for(scheduled(source, "h100"), "h100")
    assert checksums(array.numpy() for array in upgraded) == expected
    assert checksums(array.numpy() for array in machine["main_transform_params"](tensors([weights]))) == expected
    case.check(machine["main"](*tensors([x]), *upgraded).numpy())
    assert carver.relax.upgrade_params(source, "h100", upgraded)[0] is upgraded[0]
