"""Copies, inlining, and following an operand and its layout back through its producers."""

import forms
import numpy as np
import pytest
from analysis_forms import (
    FULL,
    GROUPS,
    blocks_of,
    check,
    function,
    gathered_rows,
    half,
    indexed_gptq,
    moved,
    names,
    of,
    operand,
    statement,
    tiles,
    weights,
)
from tvm import te
from tvm.s_tir import Schedule
from tvm.tirx import IndexMap

import carver
from carver import matmul_analysis as ma


@pytest.mark.parametrize(
    ("source", "shape", "formula", "expected"),
    [
        ((4, 6), (4, 6), lambda a, i, j: a[i, j], (True, False)),
        ((4, 6), (1, 4, 6), lambda a, b, i, j: a[i, j], (True, False)),
        ((24,), (4, 6), lambda a, i, j: a[i * 6 + j], (True, False)),
        ((6, 4), (4, 6), lambda a, i, j: a[j, i], (False, True)),
        ((2, 6, 4, 1), (2, 4, 6, 1), lambda a, b, i, j, u: a[b, j, i, u], (False, True)),
        ((4, 6), (4, 6), lambda a, i, j: a[i, 5 - j], (False, False)),
        ((6, 4), (4, 6), lambda a, i, j: a[5 - j, i], (False, False)),
        ((4, 6), (4, 6), lambda a, i, j: a[i, (j + 1) % 6], (False, False)),
        ((4, 12), (4, 6), lambda a, i, j: a[i, 2 * j], (False, False)),
        ((4, 6), (2, 4, 6), lambda a, b, i, j: a[i, j], (False, False)),
        ((2, 2, 4, 6), (2, 2, 4, 6), lambda a, b, h, i, j: a[h, b, i, j], (False, False)),
        ((4, 6), (4, 6), lambda a, i, j: half(a[i, j]), (False, False)),
    ],
)
def test_copies(source, shape, formula, expected):
    block = statement(function(shape, formula, A=(source, "float32")), "out")
    assert ma.is_identity_or_transpose_block(block) == expected
    assert (ma.is_identity_block(block), ma.is_transpose_block(block)) == expected


def pipeline():
    """out = ((2 * A) @ B + (Bias + 1)).T + 0, with B transposed twice on its way."""
    arrays = {"A": (4, 8), "B": (8, 6), "Bias": (6,)}
    arrays = {name: forms.integers(shape, "float32", len(name) + shape[0]) for name, shape in arrays.items()}
    (a, b, bias), r = forms.placeholders(**arrays), te.reduce_axis((0, 8))
    doubled = te.compute((4, 8), lambda i, k: a[i, k] * 2, "doubled")
    turned = te.compute((6, 8), lambda j, k: b[k, j], "turned")
    negated = te.compute((6, 8), lambda j, k: -turned[j, k], "negated")
    sums = te.compute((4, 6), lambda i, j: te.sum(doubled[i, r] * negated[j, r], r), "sums")
    shifted = te.compute((6,), lambda j: bias[j] + 1, "shifted")
    biased = te.compute((4, 6), lambda i, j: sums[i, j] + shifted[j], "biased")
    func = te.create_prim_func([a, b, bias, te.compute((6, 4), lambda j, i: biased[i, j], "out")])
    case = forms.Case(func, list(arrays.values()), (2 * arrays["A"] @ -arrays["B"] + arrays["Bias"] + 1).T)
    sch = Schedule(func)
    return case, sch, sch.get_sblock("sums")


def test_inlining_producers_spares_the_skipped():
    case, sch, sums = pipeline()
    ma.auto_inline_producers(sch, sums, [sch.get_sblock("negated")])
    assert names(sch) == ["negated", "sums", "shifted", "biased", "out"]
    ma.auto_inline_producers(sch, sums)
    assert names(sch) == ["sums", "shifted", "biased", "out"]
    check(sch.mod["main"], case)


def test_inlining_consumers_and_then_their_other_producers():
    case, sch, sums = pipeline()
    stage = sch.cache_write(sums, 0, "global")
    ma.auto_inline_consumers(sch, stage)
    assert names(sch)[3:] == ["sums", "shifted", "sums_global", "out"]
    ma.auto_inline_consumer_chain(sch, stage)
    assert names(sch)[3:] == ["sums", "sums_global"]
    check(sch.mod["main"], case)


def test_inlining_transposes_both_ways():
    case, sch, _ = pipeline()
    remaining = ma.inline_transpose_block(sch, blocks_of(sch))
    assert names(sch, remaining) == names(sch) == ["doubled", "negated", "sums", "shifted", "biased"]
    check(sch.mod["main"], case)
    alone = Schedule(function((4, 6), lambda a, i, j: a[j, i], A=((6, 4), "float32")))
    assert names(alone, ma.inline_transpose_block(alone, blocks_of(alone))) == ["out"]


def test_similar_means_as_many_axes():
    func = pipeline()[0].func
    reads, (matrix, _, vector, _) = statement(func, "biased").reads, func.params
    assert ma.find_first_similar_region(reads, vector).same_as(reads[1])
    assert ma.find_first_similar_buffer(reads, matrix).name == "sums"
    assert ma.find_first_similar_region(reads[:1], vector) is None
    assert ma.find_first_similar_buffer(reads[:1], vector) is None


@pytest.mark.parametrize(
    ("func", "producer", "position"),
    [
        (of(forms.dense, 16, 128), "sums", 1),
        (lambda: pipeline()[0].func, "turned", 1),
        (of(forms.quantized, 16, 128), "unpacked", 1),
        (of(forms.lookup, 16, 128), "weight", 1),
        (indexed_gptq, "weight", 1),
        (lambda: weights(lambda s, x, j, r: s[j, r // 32] * x[j, r], s=GROUPS, x=FULL), "weight", 2),
        (lambda: weights(lambda x, y, j, r: x[j, r] + y[j, r], x=FULL, y=FULL), "weight", None),
    ],
)
def test_the_chain_follows_the_data(func, producer, position):
    sch, block, buffer = operand(func())
    assert names(sch, [ma.find_last_producer_from_buffer(sch, block, buffer)]) == [producer]
    assert ma.find_arg_idx_from_buffer_chain(sch, block, buffer) == position


@pytest.mark.parametrize(
    ("shape", "formula", "view"),
    [
        ((48, 32), lambda x, j, r: x[r, j], lambda x: x.T),
        ((32, 3, 16), lambda x, j, r: x[j, r // 16, r % 16], lambda x: x.reshape(32, 48)),
        ((1, 48, 32), lambda x, j, r: x[0, r, j], lambda x: x[0].T),
        ((32, 48), lambda x, j, r: x[j, 47 - r], lambda x: x[:, ::-1]),
    ],
    ids=["transpose", "reshape", "unit axis", "flip"],
)
def test_a_propagated_layout_puts_the_source_where_the_operand_would_go(shape, formula, view):
    sch, block, buffer = operand(weights(formula, 32, 48, x=(shape, "float16")))
    source, layout = np.arange(32 * 48).reshape(shape), IndexMap.from_func(tiles)
    propagated = ma.layout_propagate_chain(sch, block, buffer, block, layout)
    np.testing.assert_array_equal(moved(source, propagated), view(source).reshape(2, 16, 3, 16).swapaxes(1, 2))
    assert ma.layout_propagate_chain(sch, block, buffer, sch.get_sblock("weight"), layout) is layout


@pytest.mark.parametrize(("storage", "transposed"), [("uint32", False), ("int8", False), ("uint32", True)])
def test_a_layout_of_codes_becomes_one_of_words(storage, transposed):
    sch, block, buffer = operand(of(forms.quantized, 16, 16, storage=storage, transposed=transposed)())
    end = sch.cache_read(sch.get_sblock("unpacked"), 0, "global")
    codes = forms.integers((16, 16), "uint8", 0, 0, 16)
    words = forms.pack(codes, storage)
    for layout in (IndexMap.from_func(lambda i, j: (j // 8, i, j % 8)), *ma.get_propagate_map()):
        expected = moved(codes, layout)
        found = moved(words.T if transposed else words, ma.layout_propagate_chain(sch, block, buffer, end, layout))
        np.testing.assert_array_equal(found.ravel(), forms.pack(expected.reshape(1, -1), storage).ravel())


def test_a_layout_of_the_last_axes_passes_a_normalized_operand():
    sch, block, _ = operand(of(forms.dense, 16, 16, transposed=True)())
    ma.normalize_to_matmul(sch, block)
    buffer, layout = sch.get(block).reads[1].source, ma.get_propagate_map()[0]
    source = np.arange(256).reshape(16, 16)
    propagated = ma.layout_propagate_chain(sch, block, buffer, block, layout)
    np.testing.assert_array_equal(moved(source, propagated), moved(source.T, layout))
    assert ma.find_arg_idx_from_buffer_chain(sch, block, buffer) == 1


@pytest.mark.parametrize(
    ("func", "message"),
    [
        (of(forms.quantized, 16, 16), "8 codes from each word"),
        (gathered_rows, "no fixed place"),
        (lambda: weights(lambda x, j, r: x[r], x=((128,), "float16")), "each element once"),
        (lambda: weights(lambda x, j, r: x[j + r], x=((144,), "float16")), "each element once"),
    ],
)
def test_a_layout_that_cannot_pass_a_block_is_refused(func, message):
    sch, block, buffer = operand(func())
    with pytest.raises(carver.Unsupported, match=message):
        ma.layout_propagate_chain(sch, block, buffer, block, ma.get_ladder_stage3_map()[0])
