"""What is a matmul, and what its operands are."""

import forms
import numpy as np
import pytest
import tvm
from tvm import s_tir, te, tirx, topi

import carver
from carver import Format, _tir
from carver._examples import Example
from carver.analysis.match import match


def summed(term, shape=(8, 16), k=32, dtype="float16", reducer=te.sum):
    a, b = te.placeholder((shape[0], k), dtype, "A"), te.placeholder((shape[1], k), dtype, "B")
    r = te.reduce_axis((0, k))
    return a, b, te.compute(shape, lambda i, j: reducer(term(a, b, i, j, r), r), "C")


def product(a, b, i, j, r):
    return a[i, r] * b[j, r]


def of_weights(weights):
    return carver.analyze(forms.matmul(4, weights).func).b


def custom(formula, *, scale_type="float16", a_type="float16", word_type="uint32"):
    """Analyse weights that are `formula(Q, S, n, k)`."""
    q, s = te.placeholder((16, 16), word_type, "Q"), te.placeholder((16, 128), scale_type, "S")
    weight = te.compute((16, 128), lambda j, r: formula(q, s, j, r))
    weights = forms.Weights([q, s], [], weight, np.zeros((16, 128)))
    return carver.analyze(forms.matmul(4, weights, dtype=a_type).func).b


def nibble(q, j, r):
    return forms.field(q[j, r // 8], r % 8)


def test_extents_are_in_the_users_sense_whichever_factor_comes_first():
    for term in (product, lambda a, b, i, j, r: b[j, r] * a[i, r]):
        problem = carver.analyze(te.create_prim_func(summed(term)))
        assert (problem.batch, problem.m, problem.n, problem.k) == (1, 8, 16, 32)
        assert (problem.a.buffers, problem.b.buffers) == (("A",), ("B",))


def test_leading_axes_of_the_tokens_fold_into_m():
    problem = carver.analyze(forms.matmul((3, 5), forms.dense(16, 32)).func)
    assert (problem.batch, problem.m) == (1, 15)
    assert carver.analyze(forms.matmul((3, 5), forms.dense(16, 32), symbolic=True).func).m is None


def test_an_axis_of_both_operands_is_a_batch():
    a, b = te.placeholder((3, 8, 32), "float16"), te.placeholder((3, 16, 32), "float16")
    problem = carver.analyze(te.create_prim_func([a, b, topi.nn.batch_matmul(a, b)]))
    assert (problem.batch, problem.m, problem.n, problem.k) == (3, 8, 16, 32)


@pytest.mark.parametrize(
    "tensors",
    [
        summed(lambda a, b, i, j, r: a[i, r] + b[j, r], reducer=te.max),
        summed(product, reducer=te.max),
        summed(lambda a, b, i, j, r: a[i, r] + b[j, r]),
        summed(lambda a, b, i, j, r: a[i, r] * b[j, 0]),
        summed(lambda a, b, i, j, r: a[i, r] * tirx.const(2, "float16")),
        summed(lambda a, b, i, j, r: a[i, r] * a[i, r], shape=(8, 1)),
    ],
    ids=["max-plus", "max of products", "sum of sums", "a scaled sum", "a constant factor", "a norm"],
)
def test_other_reductions_are_no_matmul(tensors):
    assert carver.analyze(te.create_prim_func(tensors)) is None


def test_an_elementwise_function_is_no_matmul():
    a = te.placeholder((8, 8), "float16")
    func = te.create_prim_func([a, te.compute((8, 8), lambda i, j: a[i, j] * a[j, i])])
    assert carver.analyze(func) is None
    with pytest.raises(carver.Unsupported, match="holds no matmul"):
        carver.compile(func, "h100")


def test_work_that_cannot_fuse_is_refused_with_the_remedy():
    a, b, c = summed(product)
    for result in (topi.nn.softmax(c), te.compute((8, 8), lambda i, j: c[i, j] * c[i, j + 8]), topi.flip(c, 0)):
        with pytest.raises(carver.Unsupported, match="function of its own"):
            carver.analyze(te.create_prim_func([a, b, result]))


def test_a_function_that_is_already_tiled_is_refused():
    schedule = s_tir.Schedule(te.create_prim_func(summed(product)))
    schedule.split(schedule.get_loops(schedule.get_sblock("C"))[0], [None, 3])
    with pytest.raises(carver.Unsupported, match="unscheduled"):
        carver.analyze(schedule.mod)


@pytest.mark.parametrize(
    ("weights", "format", "layout"),
    [
        (forms.dense(16, 128), None, "k_major"),
        (forms.dense(16, 128, transposed=True), None, "mn_major"),
        (forms.dense(16, 100), None, "runs"),
        (forms.dense(16, 99), None, "scattered"),
        (forms.quantized(16, 256), Format(bits=4, group_size=128), "k_major"),
        (forms.quantized(16, 384, group=96), Format(bits=4, group_size=32), "k_major"),
        (forms.quantized(16, 256, twos=True), Format(bits=4, group_size=128), "k_major"),
        (forms.quantized(16, 256, storage="int8"), Format(bits=4, group_size=128), "k_major"),
        (forms.quantized(16, 256, transposed=True), Format(bits=4, group_size=128), "computed"),
        (forms.quantized(16, 400, group=40, bits=3, offset=3), Format(bits=3, group_size=8), "computed"),
        (forms.awq(16, 256), Format(bits=4, group_size=64, group_values=2), "computed"),
        (forms.gptq(16, 256), Format(bits=4, group_size=32, group_values=2), "computed"),
        (forms.lookup(16, 256), Format(bits=4, decoder="table", group_values=0), "k_major"),
    ],
)
def test_formats_and_layouts(weights, format, layout):
    operand = of_weights(weights)
    assert (operand.format, operand.layout) == (format, layout)


@pytest.mark.parametrize(
    "weights",
    [
        forms.quantized(16, 256, twos=True),
        forms.quantized(16, 256, offset=7.5),
        forms.awq(16, 256),
        forms.gptq(16, 256),
    ],
)
def test_the_recognised_steps_give_the_users_weights(weights):
    found = match(forms.matmul(4, weights).func)
    arrays = dict(zip(found.func.params[1:], weights.arrays, strict=False))
    indices = {found.n.index: np.arange(16)[:, None], found.k.index: np.arange(256)[None, :]}

    def leaf(node):
        if isinstance(node, tvm.ir.TensorLoad):
            return arrays[node.source][tuple(_tir.evaluate(index, leaf) for index in node.indices)]
        return indices[node]

    codes = found.b.codes
    value = _tir.evaluate(codes.field.code, leaf).astype(float) + codes.lowest
    for step in codes.steps:
        value = (np.multiply if step.operation == "multiply" else np.add)(value, _tir.evaluate(step.value, leaf))
    np.testing.assert_array_equal(value, weights.values)


@pytest.mark.parametrize(
    "formula",
    [
        lambda q, s, j, r: s[j, q[j, r // 8].astype("int32") % 128],
        lambda q, s, j, r: s[j, 127 - r],
        lambda q, s, j, r: nibble(q, j, r).astype("float16") * s[j, r],
        lambda q, s, j, r: (q[j, r // 8] >> (r % 8 * 4).astype("uint32")).astype("float16") * s[j, 0],
    ],
    ids=["gather", "flip", "no group", "no mask"],
)
def test_what_no_fast_decoder_matches_is_carried_as_written(formula):
    operand = custom(formula)
    assert operand.format is None
    assert operand.layout in ("scattered", "computed")


@pytest.mark.parametrize(
    ("formula", "decoder", "widened"),
    [
        (
            lambda q, s, j, r: (nibble(q, j, r) - tirx.const(8, "uint32")).astype("float16") * s[j, r // 64],
            "table",
            False,
        ),
        (lambda q, s, j, r: nibble(q, j, r).astype("float16") / s[j, r // 64], "integer", True),
        (
            lambda q, s, j, r: ((nibble(q, j, r).astype("float32") - s[j, 0]) * s[j, r // 64]).astype("float16"),
            "integer",
            True,
        ),
    ],
    ids=["unsigned wrap", "division", "two wide steps"],
)
def test_what_only_resembles_an_offset_and_a_scale_is_not_taken_for_them(formula, decoder, widened):
    format = custom(formula).format
    assert (format.decoder, format.widened) == (decoder, widened)


def test_division_and_remainder_unpack_as_well_as_shifts():
    def formula(q, s, j, r):
        power = tirx.const(1, "uint32") << (r % 8 * 4).astype("uint32")
        return (q[j, r // 8] // power % tirx.const(16, "uint32")).astype("float16") * s[j, r // 64]

    operand = custom(formula)
    assert (operand.format, operand.layout) == (Format(bits=4, group_size=64), "k_major")


def test_a_scale_is_never_rounded_for_the_user():
    def formula(q, s, j, r):
        return ((nibble(q, j, r).astype("float32") - 8) * s[j, r // 32].astype("float32")).astype("float16")

    assert custom(formula, scale_type="float16").format == Format(bits=4, group_size=32)
    assert custom(formula, scale_type="float32").format.widened


@pytest.mark.parametrize("k", [256, 200, 100])
@pytest.mark.parametrize("group", [32, 96, 20, 256])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("float16", "uint4"),
        ("bfloat16", "int4"),
        ("float32", "uint4b8"),
        ("float16", "int8"),
        ("int8", "int8"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("int8", "float8_e5m2"),
        ("float32", "int8"),
        ("float16", "int3"),
        ("bfloat16", "bfloat16"),
    ],
)
def test_the_command_line_describes_the_problem_that_it_compiles(a, b, group, k):
    example = Example(m=5, n=32, k=k, a=a, b=b, group_size=group)
    assert example.problem() == carver.analyze(example.function())
