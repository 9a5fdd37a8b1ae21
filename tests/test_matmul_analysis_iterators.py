"""Iterators, their maps and normalizing. Maps are applied to arrays, and schedules are built for the CPU."""

import forms
import numpy as np
import pytest
import tvm
from analysis_forms import check, convolution, einsum, function, inlined, mixed_index_types, moved, shapes_of, statement
from narrow_forms import E4M3
from tvm import te, tirx
from tvm.s_tir import Schedule

import carver
from carver import matmul_analysis as ma
from carver.matmul_analysis import IterKind, IterTrait

S, I, J, K, T = IterKind  # noqa: E741


def test_fusing_is_a_transpose_and_a_reshape():
    array = np.arange(120).reshape(2, 3, 1, 4, 5)
    traits = [IterTrait(kind, tirx.const(n, "int64")) for kind, n in zip((I, K, T, I, K), array.shape, strict=True)]
    result = moved(array, ma.make_iter_fusion_index_map(traits, [S, K, I]))
    np.testing.assert_array_equal(result, array.transpose(2, 1, 4, 0, 3).reshape(1, 15, 8))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (lambda: einsum("bik,bkj->bij", b=2, i=3, j=4, k=5), ["S2 I3 K5", "S2 J4 K5", "S2 I3 J4", "S2 I3 J4 K5"]),
        (lambda: einsum("bik,jk->bij", b=1, i=3, j=4, k=5), ["T1 I3 K5", "J4 K5", "T1 I3 J4", "T1 I3 J4 K5"]),
        (lambda: einsum("jk,ik->ij", i=3, j=4, k=5), ["I4 K5", "J3 K5", "J3 I4", "J3 I4 K5"]),
        (lambda: convolution(1), ["I2 I6 I6 K16", "J16 K1 K1 K16", "I2 I6 I6 J16", "I2 I6 I6 J16 K1 K1 K16"]),
        (lambda: inlined(forms.matmul(3, forms.quantized(8, 256))), ["I3 K256", "J8 K256", "I3 J8", "I3 J8 K256"]),
    ],
)
def test_traits(case, expected):
    found = ma.detect_iter_traits(statement(case().func))
    assert [" ".join(f"{t.kind.name[-1]}{int(t.extent)}" for t in traits) for traits in found] == expected


@pytest.mark.parametrize("layout", [None, "nnn", "ttt", "aaa"])
def test_index_maps_turn_a_contraction_into_numpys_matmul(layout):
    case = einsum("kbhil,bjlk->bhij", b=2, h=3, i=4, j=5, k=6, l=7)
    whole, *maps = ma.get_index_map(statement(case.func), layout and list(layout))
    # Each map takes its operand's iterators in the block's order, which is b, h, i, j, k, l.
    a, b = np.einsum("kbhil->bhikl", case.inputs[0]), np.einsum("bjlk->bjkl", case.inputs[1])
    found = [moved(array, index_map) for array, index_map in zip((a, b, case.expected), maps, strict=True)]
    plain = a.reshape(2, 12, 42), b.reshape(2, 5, 42).mT, a.reshape(2, 12, 42) @ b.reshape(2, 5, 42).mT
    for array, expected, letter in zip(found, plain, {None: "ntn", "aaa": "ntn"}.get(layout, layout), strict=True):
        np.testing.assert_array_equal(array, expected if letter == "n" else expected.mT)
    products = moved(np.einsum("bhikl,bjkl->bhijkl", a, b), whole)
    np.testing.assert_array_equal(products, np.einsum("sik,skj->sijk", *plain[:2]))


@pytest.mark.parametrize("size", [1, 3])
def test_index_maps_fit_the_buffers_that_reindex_makes(size):
    case = convolution(size, batch=1)
    sch = Schedule(case.func)
    block = sch.get_sblock("sums")
    whole, *maps = ma.get_index_map(sch.get(block))
    for access, index_map in zip([("read", 0), ("read", 1), ("write", 0)], maps, strict=True):
        sch.reindex(block, access)
        sch.transform_layout(block, access, index_map)
    sch.transform_block_layout(block, whole)
    check(sch.mod["main"], case)


@pytest.mark.parametrize(
    ("case", "layout", "shapes"),
    [
        (lambda: einsum("ki,kj->ij", i=3, j=4, k=5), None, [[1, 3, 5], [1, 4, 5], [1, 3, 4]]),
        (lambda: einsum("ki,kj->ij", i=3, j=4, k=5), "aaa", [[1, 5, 3], [1, 5, 4], [1, 3, 4]]),
        (lambda: einsum("jk,ik->ij", i=3, j=4, k=5), "tnt", [[1, 5, 4], [1, 5, 3], [1, 3, 4]]),
        (lambda: einsum("ik,jk->ij", i=3, j=4, k=1), None, [[1, 3, 1], [1, 4, 1], [1, 3, 4]]),
        (lambda: einsum("bik,bkj->bij", index="int64", b=2, i=3, j=4, k=5), None, [[2, 3, 5], [2, 4, 5], [2, 3, 4]]),
        (lambda: convolution(1), "aaa", [[1, 72, 16], [1, 16, 16], [1, 72, 16]]),
        (lambda: convolution(3), None, [[1, 32, 144], [1, 16, 144], [1, 32, 16]]),
        (lambda: forms.matmul(3, forms.awq(8, 64), epilogue=True), None, [[1, 3, 64], [1, 8, 64], [1, 3, 8]]),
        (lambda: inlined(forms.matmul(3, forms.lookup(8, 32))), None, [[1, 3, 32], [16], [1, 8, 32], [1, 3, 8]]),
    ],
)
def test_normalizing_keeps_the_values(case, layout, shapes):
    case = case()
    sch = Schedule(case.func)
    block = sch.get_sblock("sums")
    assert ma.normalize_to_matmul(sch, block, layout and list(layout)) is sch
    assert shapes_of(sch.get(block)) == shapes
    assert len(sch.get_loops(block)) == 4
    assert sch.mod["main"].attrs["dlight.tensorcore_prenormlized"]
    check(sch.mod["main"], case)


@pytest.mark.parametrize("case", [lambda: einsum("ik,jk->ij", i=8, j=8, k=8), mixed_index_types])
def test_a_tiled_block_is_refused_and_its_schedule_kept(case):
    sch = Schedule(case().func)
    block = sch.get_sblock("sums")
    sch.split(sch.get_loops(block)[1], [None, 4])
    before = sch.mod.script()
    with pytest.raises(carver.Unsupported, match="pass it unscheduled"):
        ma.normalize_to_matmul(sch, block)
    assert sch.mod.script() == before


def reduction(combine, term):
    r = te.reduce_axis((0, 32))
    square = ((32, 32), "float16")
    return function((32, 32), lambda a, b, i, j: combine(term(a[i, r], b[j, r]), r), "sums", A=square, B=square)


@pytest.mark.parametrize(
    "func",
    [
        lambda: reduction(te.max, lambda a, b: a + b),
        lambda: reduction(te.max, lambda a, b: a * b),
        lambda: reduction(te.sum, lambda a, b: a + b),
        lambda: function((32, 32), lambda a, i, j: a[i, j] * a[j, i], "sums", A=((32, 32), "float16")),
        lambda: forms.matmul(1, forms.dense(64, 64)).func,
    ],
    ids=["max of sums", "max of products", "sum of sums", "elementwise", "one row"],
)
def test_what_is_no_gemm_is_left_alone(func):
    sch = Schedule(func := func())
    block = sch.get_sblock("sums")
    assert ma.detect_iter_traits(sch.get(block)) is None
    assert ma.get_index_map(sch.get(block)) is None
    assert ma.normalize_to_matmul(sch, block) is None
    tvm.ir.assert_structural_equal(sch.mod["main"], func)
    same, tags = ma.get_tensorized_func_and_tags(func, "h100")
    assert same is func and tags is None


@pytest.mark.parametrize(
    ("a", "b", "out", "expected"),
    [
        ("float16", "float16", "float32", "float16"),
        (E4M3, E4M3, "float32", E4M3),
        ("float16", "int8", "float32", "float16"),
        ("int8", "float16", "float32", "float16"),
        ("float16", "float32", "float32", "float32"),
        ("int8", "uint8", "int32", "int32"),
    ],
)
def test_the_input_type_holds_both_operands(a, b, out, expected):
    assert ma.get_in_out_dtypes(statement(einsum("ik,jk->ij", (a, b), out, i=4, j=4, k=4).func)) == (expected, out)
