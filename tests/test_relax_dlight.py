"""What `carver.relax.compile` leaves to dlight's rules, where TVM alone would get it wrong."""

import numpy as np
import pytest
from forms import field, integers, pack
from graphs import module_of, run, scheduled
from tvm import relax, te
from tvm.relax import op

import carver

CODES = integers((4, 64), "uint8", 0, 0, 4)
WORDS = pack(CODES, "uint32", 2)


def result_of(body, *inputs):
    return run(scheduled(module_of(body, inputs, [], "inputs")), inputs, [])


def test_codes_that_a_formula_reads_in_reverse():
    def unpacked(words):
        return te.compute(CODES.shape, lambda j, k: field(words[j, (63 - k) // 16], (63 - k) % 16, 2))

    np.testing.assert_array_equal(result_of(lambda builder, x: builder.emit_te(unpacked, x), WORDS), CODES[:, ::-1])


def test_codes_that_a_later_operator_reverses():
    def body(_, words):
        shifted = op.right_shift(op.expand_dims(words, 2), relax.const(np.arange(0, 32, 2, dtype=np.uint32)))
        return op.flip(op.reshape(op.bitwise_and(shifted, relax.const(3, "uint32")), CODES.shape), 1)

    np.testing.assert_array_equal(result_of(body, WORDS), CODES[:, ::-1])


@pytest.mark.parametrize("rows", [4, 40])
def test_a_vector_times_rows_that_do_not_fill_a_block_writes_only_those(rows):
    x, weights = integers((1, 64), "float32", 0), integers((rows, 64), "float32", 1)
    np.testing.assert_array_equal(result_of(lambda _, x, w: op.linear(x, w), x, weights), x @ weights.T)


def test_a_product_with_a_vector_whose_result_is_reversed():
    x, weights = integers((1, 32), "float32", 0), integers((40, 32), "float32", 1)
    result = result_of(lambda _, x, w: op.flip(op.linear(x, w), 1), x, weights)
    np.testing.assert_array_equal(result, (x @ weights.T)[:, ::-1])


def test_a_sum_of_one_term_with_an_epilogue():
    x, weights, bias = (integers(shape, "float32", seed) for seed, shape in enumerate([(5, 1), (7, 1), (7,)]))
    result = result_of(lambda _, x, w, bias: op.abs(op.linear(x, w)) + bias, x, weights, bias)
    np.testing.assert_array_equal(result, np.abs(x @ weights.T) + bias)


@pytest.mark.parametrize(("reduction", "shift"), [("sum", 1), ("max", 0)])
def test_a_reduction_that_padding_with_zeros_would_change(reduction, shift):
    a, b, k = integers((5, 3), "float32", 0, 1, 9), integers((6, 3), "float32", 1, -9, 0), te.reduce_axis((0, 3))

    def reduced(a, b):
        return te.compute((5, 6), lambda i, j: getattr(te, reduction)(a[i, k] * b[j, k] + shift, k))

    result = result_of(lambda builder, *x: builder.emit_te(reduced, *x), a, b)
    np.testing.assert_array_equal(result, getattr(np, reduction)(a[:, None] * b + shift, 2))


def test_a_function_that_every_rule_declines_is_refused():
    def tail(x):
        k = te.reduce_axis((2, 8))
        return te.compute((4,), lambda i: te.sum(x[i, k], k))

    with pytest.raises(carver.Unsupported, match="can schedule 'tail'"):
        result_of(lambda builder, x: builder.emit_te(tail, x), integers((4, 8), "float32", 0))
