"""Graphs whose dequantize or product lies in an unusual place. Expected values are NumPy's or PyTorch's."""

import numpy as np
import pytest
import tvm_ffi
from forms import integers, powers_of_two
from graphs import check, is_repacked, module_of, run, scheduled, variables_for
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.relax.frontend import detach_params

import carver
from carver.emulator.registers import Registers

torch = pytest.importorskip("torch")
from_exported_program = pytest.importorskip("tvm.relax.frontend.torch").from_exported_program

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # within `torch.export`

N = K = 32
X, CODES, SCALES = integers((5, K), "float16", 0), integers((N, K), "int8", 1), powers_of_two((N, 1), "float16", 2)
WEIGHT = CODES * SCALES.astype(float)


def test_a_cast_of_any_number_of_tokens_that_is_also_the_residual():
    def body(builder, x, codes, scales):
        wide = builder.emit(x.astype("float32"))
        return wide + op.linear(wide, (codes.astype("float16") * scales).astype("float32"))

    x = relax.Var("x", relax.TensorType((tirx.Var("tokens", "int64"), K), "float16"))
    check(module_of(body, [x], [CODES, SCALES]), [X], [CODES, SCALES], X + X @ WEIGHT.T, "emulator", kernels=["f16"])


def test_a_dequantize_is_not_moved_past_a_call_that_overwrites_its_scales():
    tvm_ffi.register_global_func("graphs.clear", lambda x: x.copyfrom(np.zeros_like(SCALES)), override=True)
    builder, (x, codes, scales) = relax.BlockBuilder(), variables_for([X, CODES, SCALES])
    with builder.function("main", [x, codes, scales], pure=False):
        weight = builder.emit(codes.astype("float16") * scales)
        builder.emit(relax.Call(relax.ExternFunc("graphs.clear"), [scales], None, [relax.TupleType([])]))
        builder.emit_func_output(builder.emit(op.linear(x, weight)))
    np.testing.assert_array_equal(run(scheduled(builder.get()), [X, CODES, SCALES], []), X @ WEIGHT.T)


def test_a_dequantize_in_an_earlier_dataflow_block():
    builder, (x, codes, scales) = relax.BlockBuilder(), variables_for([X, CODES, SCALES])
    with builder.function("main", [x, codes, scales]):
        with builder.dataflow():
            weight = builder.emit_output(codes.astype("float16") * op.max(scales))
        builder.emit_func_output(builder.emit(op.linear(x, weight)))
    mod = carver.relax.FuseDequantize()(relax.transform.LegalizeOps()(builder.get()))
    relax.analysis.well_formed(mod)
    assert any(name.name_hint.startswith("dequantize") for name in mod.get_global_vars())


@pytest.mark.parametrize("tokens", [5, tirx.Var("tokens", "int32")], ids=["static", "symbolic"])
def test_a_matmul_with_int32_sizes_beside_relaxs_operators(tokens):
    a, b, r = te.placeholder((tokens, K), "float16"), te.placeholder((N, K), "float16"), te.reduce_axis((0, K))
    matmul = te.create_prim_func([a, b, te.compute((tokens, N), lambda i, j: te.sum(a[i, r] * b[j, r], r))])

    def body(builder, x, codes, scales):
        callee = builder.add_func(matmul.without_attr("global_symbol"), "matmul")
        return x + builder.emit(relax.call_tir(callee, [x, builder.emit(codes.astype("float16") * scales)], x.ty))

    x = relax.Var("x", relax.TensorType((5 if isinstance(tokens, int) else tirx.Var("n", "int64"), K), "float16"))
    mod = scheduled(module_of(body, [x], [CODES, SCALES]))
    assert is_repacked(mod)
    np.testing.assert_array_equal(run(mod, [X], [CODES, SCALES]), X + X @ WEIGHT.T)


def test_a_weight_of_no_shape_is_refused():
    builder, weight = relax.BlockBuilder(), relax.Var("w", relax.TensorType(ndim=2, dtype="int8"))
    with builder.function("main", [weight], attrs={"num_input": 0}):
        builder.emit_func_output(weight)
    with pytest.raises(carver.Unsupported, match="the weight w of 'main' has a tensor of no shape"):
        carver.relax.compile(builder.get(), "h100")


class Layer(torch.nn.Module):
    def __init__(self, function, arrays):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(torch.from_numpy(a), False) for a in arrays)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def imported(function, inputs, arrays=(), **options):
    """Return the scheduled module, and PyTorch's result."""
    layer, inputs = Layer(function, arrays), tuple(map(torch.from_numpy, inputs))
    options = {"custom_convert_map": carver.relax.torch_converters(), "run_ep_decomposition": False, **options}
    source = from_exported_program(torch.export.export(layer, inputs), keep_params_as_input=True, **options)
    return scheduled(detach_params(source)[0]), layer(*inputs).numpy()


def check_import(function, inputs, arrays=(), **options):
    mod, expected = imported(function, inputs, arrays, **options)
    np.testing.assert_array_equal(*run(mod, inputs, arrays), expected, strict=True)


def test_the_last_token_needs_only_the_stock_importer():
    check_import(lambda x: x[:, -1], [X[None]], custom_convert_map=None)


@pytest.mark.parametrize(
    "index",
    [lambda x, i: x[:, i], lambda x, i: x[i, i], torch.take, lambda x, i: x.index_put((i, i), x[0, :3])],
    ids=["one axis", "two axes", "take", "put"],
)
def test_negative_indices_count_from_the_end(index):
    check_import(index, [np.arange(40, dtype=np.float32).reshape(5, 8), np.array([-1, 0, -3])])


def test_a_group_index_among_the_parameters_is_still_repacked():
    def layer(x, codes, scales, groups):
        return torch.nn.functional.linear(x, codes.half() * scales[:, groups.long()])

    arrays = [CODES, powers_of_two((N, 2), "float16", 3), np.arange(K, dtype=np.int32) % 2]
    assert is_repacked(imported(layer, [X], arrays)[0])


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_product_keeps_the_digits_that_float32_lacks(dtype):
    x = X.astype(dtype) + 2**30
    check_import(lambda x, w: torch.addmm(w[0], x @ w, w, alpha=2, beta=3), [x], [CODES.astype(dtype)])


def test_a_transposed_convolution_with_a_16_bit_bias():
    arrays = [CODES[:2, :6].reshape(2, 2, 3).astype(np.float16), X[0, :2].copy()]
    check_import(torch.nn.functional.conv_transpose1d, [X[None, :2, :4].copy()], arrays)


def test_the_converters_serve_the_branches_of_a_cond():
    def layer(x):
        return torch.cond(x[0, 0] > 9, lambda x: x << 1, lambda x: x >> 1, (x,))

    check_import(layer, [CODES.astype(np.int32)])


def test_what_the_importer_would_get_wrong_is_refused():
    with pytest.raises(carver.Unsupported, match="several indices and a slice"):
        imported(lambda x, i: x[:, i, i], [X[None], np.array([0, 1])])
    with pytest.raises(carver.Unsupported, match="convolution of float64"):
        imported(torch.nn.functional.conv1d, [np.ones((1, 2, 4)), np.ones((2, 2, 3))])


def test_an_attention_keeps_its_scale(monkeypatch):
    monkeypatch.setattr(Registers, "_require_written", lambda *_: None)  # TVM's softmax shuffles unwritten registers.
    q = X[None, None, :2, :4].astype(np.float32)
    mod, expected = imported(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.05), [q])
    np.testing.assert_allclose(*run(mod, [q], []), expected, atol=1e-5)
