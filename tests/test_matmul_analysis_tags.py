"""The tags of carver.matmul_analysis state the policy's choice, and its function keeps the values."""

import forms
import pytest
import tvm
from analysis_forms import check, convolution, einsum, function, inlined, mixed_index_types, shapes_of, statement
from narrow_forms import E4M3, E5M2
from tvm import te

import carver
from carver import matmul_analysis as ma


def tags_of(func, target="h100", **options):
    return ma.get_tensorized_func_and_tags(func, target, **options)[1]


def cuda(arch):
    return tvm.target.Target({"kind": "cuda", "arch": arch})


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_90a", "sm_100a", "nvidia/nvidia-h100"])
def test_tags_state_the_policys_choice(target):
    target = tvm.target.Target(target) if "/" in target else cuda(target)
    func = forms.matmul(256, forms.dense(256, 1024)).func.with_attr("weight_transform_kind", 2)
    assert tags_of(func, target) == {
        "tensorcore_config": [1, 2],
        "pipeline_stage": carver.hints(func, target, top=1)[0].stages,
        "use_async_copy": True,
        "intrin_info": {"in_dtype": "float16", "out_dtype": "float32", "trans_b": True, "weight_transform_kind": 2},
    }


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [*((m, 256, 256) for m in (2, 8, 15, 17, 48, 64, 100, 1009, 4095)), (16, 50257, 64), (1000, 1000, 1000)],
)
def test_small_and_ragged_shapes_get_tags(m, n, k):
    r = te.reduce_axis((0, k))
    operands = {"A": ((m, k), "bfloat16"), "B": ((n, k), "bfloat16")}
    func = function((m, n), lambda a, b, i, j: te.sum(a[i, r] * b[j, r], r), "sums", **operands)
    normalized, tags = ma.get_tensorized_func_and_tags(func, cuda("sm_90a"))
    assert tags["intrin_info"]["in_dtype"] == "bfloat16"
    assert shapes_of(statement(normalized)) == [[1, m, k], [1, n, k], [1, m, n]]


def product_in_its_own_block():
    case = einsum("ik,jk->ij", ("float16", "float16"), i=16, j=16, k=32)
    (a, b), r = forms.placeholders(A=case.inputs[0], B=case.inputs[1]), te.reduce_axis((0, 32))
    terms = te.compute((16, 16, 32), lambda i, j, k: a[i, k].astype("float32") * b[j, k].astype("float32"))
    case.func = te.create_prim_func([a, b, te.compute((16, 16), lambda i, j: te.sum(terms[i, j, r], r), "sums")])
    return case


@pytest.mark.parametrize(
    ("case", "options", "trans_b"),
    [
        (lambda: forms.matmul(17, forms.dense(32, 64), epilogue=True), {}, True),
        (lambda: forms.matmul((2, 5), forms.dense(32, 64, transposed=True), symbolic=True), {}, False),
        (lambda: forms.matmul(4, forms.dense(32, 64, transposed=True)), {"layout": ["n", "t", "n"]}, True),
        (lambda: forms.matmul(1, forms.quantized(32, 128)), {"allow_gemv": True}, True),
        (lambda: inlined(forms.matmul(4, forms.quantized(32, 256))), {}, True),
        (lambda: convolution(1, "float16"), {}, False),
        (lambda: einsum("ik,jk->ij", ("float16", "int8"), i=16, j=32, k=64), {}, True),
        (lambda: einsum("ik,jk->ij", ("int8", "float16"), i=16, j=32, k=64), {}, True),
        (product_in_its_own_block, {}, True),
        (mixed_index_types, {}, True),
        (lambda: inlined(mixed_index_types()), {}, False),
    ],
)
def test_the_tensorized_function_keeps_the_values(case, options, trans_b):
    case = case()
    func, tags = ma.get_tensorized_func_and_tags(case.func, cuda("sm_90a"), **options)
    assert (tags["intrin_info"]["in_dtype"], tags["intrin_info"]["trans_b"]) == ("float16", trans_b)
    assert len(statement(func).iter_vars) == 4
    check(func, case)


def test_skipping_normalization_tags_the_function_as_it_is():
    func = forms.matmul((2, 3, 8), forms.dense(64, 64, transposed=True)).func
    same, tags = ma.get_tensorized_func_and_tags(func, "a100", skip_normalize=True)
    assert same is func
    assert (tags["tensorcore_config"], tags["intrin_info"]["trans_b"]) == ([2, 3], False)


def test_a_normalized_function_gets_the_same_tags_again():
    func, tags = ma.get_tensorized_func_and_tags(forms.matmul((2, 16), forms.dense(32, 64)).func, "h100")
    assert tags is not None
    assert tags_of(func, skip_normalize=True) == tags


def test_quantized_weights_state_the_split_of_k_within_a_block():
    func = forms.matmul(16, forms.quantized(256, 4096)).func
    assert tags_of(func, "a100")["block_reduction_depth"] == carver.hints(func, "a100", top=1)[0].warps_k > 1


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize(("a", "b"), [(E4M3, E4M3), (E4M3, E5M2), ("int8", "int8"), ("int8", "uint8")])
def test_eight_bit_operands_keep_their_own_types(target, a, b):
    out = "int32" if "int" in a else "float32"
    for spec in ("ik,jk->ij", "jk,ik->ij"):
        tags = tags_of(einsum(spec, (a, b), out, i=32, j=128, k=256).func, cuda(target))
        assert tags["intrin_info"] == {"in_dtype": a, "out_dtype": out, "trans_b": True}
        assert tags.get("operand_dtypes", [a, a]) == [a, b]


def test_a_float32_operand_is_not_tagged_as_a_half():
    tags = tags_of(einsum("ik,jk->ij", ("float16", "float32"), i=64, j=64, k=64).func)
    assert tags is None or tags["intrin_info"]["in_dtype"] not in ("float16", "bfloat16")


def test_a_target_with_no_instruction_gives_no_tags_and_says_why(caplog):
    assert tags_of(forms.matmul(64, forms.dense(64, 64)).func, tvm.target.Target("llvm")) is None
    assert "llvm" in caplog.text
