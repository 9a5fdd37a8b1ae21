"""What `carver.relax.compile` leaves to dlight's rules, where TVM alone would get it wrong."""

import numpy as np
import pytest
import tvm
from forms import field, integers, pack
from graphs import module_of, run, scheduled
from random_functions import UNWRITTEN, invent
from tvm import relax, s_tir, te, tirx
from tvm.relax import op

import carver
from carver._api import resolve_target
from carver._building import tvm_target
from carver._tir import rewrite
from carver.emulator import host
from carver.relax._stock import schedule_the_rest

CODES = integers((4, 64), "uint8", 0, 0, 4)
WORDS = pack(CODES, "uint32", 2)


@pytest.fixture
def sums_in_shared_memory(monkeypatch):
    """TVM's sum by shuffles reads registers that it then discards, which the emulator reports. It needs warps."""
    lower, no_warps = host._lower, tvm.target.Target({"kind": "cuda", "arch": "sm_90a", "thread_warp_size": 1})
    monkeypatch.setattr(host, "_lower", lambda func, _: lower(func, str(no_warps)))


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


def by_dlight(func):
    """Schedule a function whole. In `compile`, carver would first split up those whose matmul it recognises."""
    with tvm_target(row := resolve_target("h100")):
        return schedule_the_rest(row)(tvm.IRModule({"f": func.without_attr("global_symbol")}))["f"]


def check(func, inputs, *expected):
    func, results = by_dlight(func), [np.full(x.shape, UNWRITTEN, x.dtype) for x in expected]
    carver.emulate(func, "h100", *inputs, *results)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.astype(float), wanted.astype(float), strict=True)
    return func


def products(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[0]), lambda i, j: te.sum(a[i, k] * b[j, k], k))


def check_read(m, n, shape, index):
    """Check a function that multiplies, and then reads the product at `index`."""
    a, b = integers((m, 16), "float32", 0), integers((n, 16), "float32", 1)
    sums = products(*(operands := [te.placeholder(a.shape), te.placeholder(b.shape)]))
    func = te.create_prim_func([*operands, te.compute(shape, lambda *i: sums[index(*i)])])
    return check(func, [a, b], (a @ b.T)[index(*np.indices(shape))])


READS = {
    "a vector, reversed": (1, 40, (1, 40), lambda i, j: (i, 39 - j)),
    "a vector, rolled": (1, 20, (1, 20), lambda i, j: (i, (j + 1) % 20)),
    "a matrix, rolled": (5, 16, (5, 16), lambda i, j: (i, (j + 1) % 16)),
    "a matrix, repeated": (5, 16, (5, 32), lambda i, j: (i, j // 2)),
}


@pytest.mark.usefixtures("sums_in_shared_memory")
@pytest.mark.parametrize("name", READS)
def test_a_product_that_is_read_at_other_indices(name):
    check_read(*READS[name])


@pytest.mark.usefixtures("sums_in_shared_memory")
def test_row_sums_of_which_only_the_first_is_read():
    def first(x):
        k = te.reduce_axis((0, 64))
        sums = te.compute((2,), lambda i: te.sum(x[i, k], k))
        return te.compute((1,), lambda i: sums[2 * i])

    x = integers((2, 64), "float32", 0)
    np.testing.assert_array_equal(result_of(lambda builder, x: builder.emit_te(first, x), x), x.sum(1)[:1])


@pytest.mark.parametrize(
    ("size", "shape", "index"),
    [(16, (16, 13), lambda i, j: (15 - i, j + 3)), (128, (128 * 128,), lambda i: (i // 128, i % 128))],
    ids=["flipped and cut", "whole tiles, flattened"],
)
def test_a_product_keeps_its_tiles_where_they_are_right(size, shape, index):
    assert "vthread.x" in check_read(size, size, shape, index).script()  # Only dlight's `Matmul` has those.


@pytest.mark.usefixtures("sums_in_shared_memory")
@pytest.mark.parametrize("operands", ["jk,ijk", "k,jik", "ik,ijk"])
def test_a_vector_times_rows_that_have_two_axes(operands):
    names, k = operands.split(","), te.reduce_axis((0, 32))

    def contracted(*tensors):
        def element(i, j):
            a, b = (x(*map({"i": i, "j": j, "k": k}.get, name)) for x, name in zip(tensors, names, strict=True))
            return te.sum(a * b, k)

        return te.compute((5, 3), element)

    arrays = [integers([{"i": 5, "j": 3, "k": 32}[axis] for axis in name], "float32", len(name)) for name in names]
    result = result_of(lambda builder, *x: builder.emit_te(contracted, *x), *arrays)
    np.testing.assert_array_equal(result, np.einsum(f"{operands}->ij", *arrays))


@pytest.mark.parametrize(
    ("shape", "index"),
    [((128,), lambda k: (k % 64 + 1) // 8), ((4, 64), lambda _, k: (k + 1) // 8)],
    ids=["a remainder", "the last axis"],
)
def test_an_index_that_is_offset_and_then_divided(shape, index):
    x = np.arange(9, dtype=np.float32)
    result = result_of(lambda builder, x: builder.emit_te(lambda x: te.compute(shape, lambda *i: x[index(*i)]), x), x)
    np.testing.assert_array_equal(result, x[index(*np.indices(shape))])


def test_a_sum_that_starts_from_one():
    x, k = te.placeholder((3, 40)), te.reduce_axis((0, 40))
    from_one = te.comm_reducer(lambda a, b: a + b, lambda _: tirx.const(1, "float32"))
    sums = te.compute((3,), lambda i: from_one(x[i, k], k))
    func = te.create_prim_func([x, te.compute((3,), lambda i: sums[i] * 2)])
    array = integers((3, 40), "float32", 0)
    check(func, [array], 2 * (array.sum(1) + 1))


def test_maxima_that_shared_memory_cannot_hold():
    def mirrored(x):
        k = te.reduce_axis((0, 2))
        most = te.compute((128, 128), lambda i, j: te.max(x[i, j, k], k))
        return te.compute((1,), lambda i: most[127 * i, 0] + most[127, 127])

    x = integers((128, 128, 2), "float32", 0)
    mod = module_of(lambda builder, x: builder.emit_te(mirrored, x), [x], [])
    carver.relax.compile(mod, "h100")
    np.testing.assert_array_equal(run(scheduled(mod), [x], []), [x[0, 0].max() + x[127, 127].max()])


def test_a_second_result_beside_a_product_is_computed_on_the_gpu():
    a, b = te.placeholder((5, 16)), te.placeholder((6, 16))
    func = te.create_prim_func([a, b, te.compute(a.shape, lambda i, k: a[i, k] + 1), products(a, b)])
    a, b = integers((5, 16), "float32", 0), integers((6, 16), "float32", 1)
    nests = check(func, [a, b], a + 1, a @ b.T).body.block.body.seq
    assert [loop.thread_binding is not None for loop in nests] == [True, True]


def test_a_function_of_any_size_that_is_split_at_a_call_of_one_size():
    n = tirx.Var("n", "int32")
    a, b = te.placeholder((4, 16)), te.placeholder((n, 16))
    sums = products(a, b)
    flat = te.compute((4 * n,), lambda i: sums[i // n, i % n])
    func = te.create_prim_func([a, b, te.compute(flat.shape, lambda i: flat[i] + flat[0])]).without_attr(
        "global_symbol"
    )
    a, b, ty = integers((4, 16), "float32", 0), integers((5, 16), "float32", 1), relax.TensorType((20,), "float32")
    result = result_of(lambda builder, *x: relax.call_tir(builder.add_func(func, "flat"), x, ty), a, b)
    np.testing.assert_array_equal(result, (a @ b.T).ravel() + a[0] @ b[0])


X = integers((4, 8), "float32", 0)


def row_sums(kind, change):
    """Return the row sums of `X`, in a function whose nodes of one `kind` are changed as only a hand can write them."""
    x, k = te.placeholder(X.shape), te.reduce_axis((0, 8), "k")
    func = te.create_prim_func([x, te.compute((4,), lambda i: te.sum(x[i, k], k), "sums")])
    nest = func.body.block.body
    func = func.with_body(rewrite(func.body, tirx.For, lambda x: rewrite(x, kind, change) if x.same_as(nest) else x))
    func, result = func.without_attr("global_symbol"), relax.TensorType((4,), "float32")
    return result_of(lambda builder, x: relax.call_tir(builder.add_func(func, "odd"), [x], result), X)


@pytest.mark.usefixtures("sums_in_shared_memory")
def test_a_loop_that_is_shorter_than_its_axis():
    result = row_sums(tirx.For, lambda x: tirx.For(x.loop_var, 0, x.extent - 1, x.kind, x.body))
    np.testing.assert_array_equal(result, [*X[:3, :7].sum(1), UNWRITTEN])


def test_a_block_with_a_predicate():
    result = row_sums(s_tir.SBlockRealize, lambda x: type(x)(x.iter_values, x.iter_values[0] % 2 == 0, x.block))
    np.testing.assert_array_equal(result, np.where(np.arange(4) % 2, UNWRITTEN, X.sum(1)))


def test_a_block_that_skips_values_of_an_axis_is_refused():
    with pytest.raises(carver.Unsupported, match="loops of block 'sums' do not visit each value"):
        row_sums(s_tir.SBlockRealize, lambda x: type(x)([i // 2 for i in x.iter_values], True, x.block))


def test_a_block_whose_threads_would_race_is_refused():
    with pytest.raises(carver.Unsupported, match="block 'sums' writes one element from several"):
        row_sums(tirx.BufferStore, lambda x: type(x)(x.buffer, x.value, [x.indices[0] // 2]))


def test_a_producer_that_is_computed_inside_another_loop():
    a, b = te.placeholder((5, 16)), te.placeholder((6, 16))
    doubled = te.compute(a.shape, lambda i, k: a[i, k] * 2, "doubled")
    schedule = s_tir.Schedule(te.create_prim_func([a, b, products(doubled, b)]))
    schedule.compute_at("doubled", schedule.get_loops("compute")[0])
    a, b = integers((5, 16), "float32", 0), integers((6, 16), "float32", 1)
    check(schedule.mod["main"], [a, b], 2 * a @ b.T)


@pytest.mark.usefixtures("sums_in_shared_memory")
@pytest.mark.parametrize("seed", [3, 21, 31, 94, 203, 268, 310, 431])
def test_what_random_functions_found(seed):
    func, inputs, expected = invent(seed)
    check(func, inputs, *expected)
