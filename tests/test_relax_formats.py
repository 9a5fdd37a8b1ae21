"""Each way of quantizing, from a Relax graph to a matrix instruction. NumPy gives the values, in float64."""

import expert_forms
import forms
import graphs
import numpy as np
import operands
import pytest
import tvm
from forms import integers, powers_of_two
from graphs import calls, check, everywhere, is_repacked, module_of
from narrow_forms import E4M3
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax, te, tirx
from tvm.relax import op

import carver
from carver import _tir

N, K = 64, 128
X = integers((5, K), "float16", 0)
CODES, SCALES = integers((N, K), "int8", 1, -8, 9), powers_of_two((N,), "float32", 2)
WEIGHT = CODES * SCALES[:, None].astype(float)


def wide(array):
    return array.astype(float)


def elements(shape, dtype, seed):
    """Floats get fractions, which a detour through integers would lose."""
    codes = integers(shape, "int8", seed, 0 if dtype == "uint8" else -8, 9)
    return (codes / 4 if dtype == E4M3 else codes).astype(forms.numpy_type(dtype))


def symmetric(codes, scales, dtype="float16"):
    """Return `R.dequantize` with a scale for each row and no zero point."""
    zero = relax.const(0, "int8" if str(codes.ty.dtype) == "int8" else "float16")
    return op.dequantize(codes, scales, zero, 0, dtype)


def linear(_, x, codes, scales):
    return op.linear(x, symmetric(codes, scales))


def symbolic(shape, dtype, name="x"):
    return relax.Var(name, relax.TensorType(shape, dtype))


@everywhere
@pytest.mark.parametrize(
    ("dtype", "channels", "stored", "weights", "repacked"),
    [
        ("int8", "n", "nk", "parameters", True),
        ("int8", "k", "kn", "parameters", False),
        ("int8", None, "kn", "constants", True),
        ("uint8", "n", "kn", "constants", True),
        ("uint8", None, "nk", "inputs", False),
        (E4M3, "n", "nk", "inputs", False),
        (E4M3, "n", "kn", "constants", True),
        (E4M3, None, "nk", "parameters", True),
    ],
)
def test_dequantize(dtype, channels, stored, weights, repacked, where):
    codes, shape = elements((N, K), dtype, 1), {"n": (N, 1), "k": (K,), None: ()}[channels]
    scales, zeros = powers_of_two(shape, "float32", 2), integers(shape, "float16" if dtype == E4M3 else dtype, 3, 1, 4)
    arrays = [codes if stored == "nk" else codes.T.copy(), *(np.asarray(a).squeeze() for a in (scales, zeros))]

    def body(_, x, *parts):
        weight = op.dequantize(*parts, axis=stored.index(channels) if channels else -1, out_dtype="float16")
        return op.linear(x, weight) if stored == "nk" else op.matmul(x, weight)

    expected = wide(X) @ ((wide(codes) - zeros) * scales).T
    mod = check(module_of(body, [X], arrays, weights), [X], arrays, expected, where, kernels=["f16"])
    assert is_repacked(mod) == repacked


@everywhere
@pytest.mark.parametrize("dtype", ["int8", E4M3])
def test_dequantize_clamps_to_float16(dtype, where):
    arrays, x = [elements((N, K), dtype, 1), SCALES * 2**18], np.eye(5, K, dtype=np.float16)
    unclamped = (wide(arrays[0]) * arrays[1][:, None]).T[:5]
    assert np.abs(unclamped).max() > 65504
    check(module_of(linear, [x], arrays), [x], arrays, unclamped.clip(-65504, 65504), where, kernels=["f16"])


@everywhere
@pytest.mark.parametrize(("dtype", "instruction"), [("int8", "s8"), (E4M3, "e4m3")])
def test_both_operands_dequantized_meet_in_8_bits(dtype, instruction, where):
    inputs, arrays = [elements((5, K), dtype, 0), SCALES[:5]], [elements((N, K), dtype, 1), SCALES]

    def body(_, a, a_scales, b, b_scales):
        return op.linear(symmetric(a, a_scales, "float32"), symmetric(b, b_scales, "float32"))

    a, b = (wide(codes) * scales[:, None] for codes, scales in (inputs, arrays))
    check(module_of(body, inputs, arrays), inputs, arrays, a @ b.T, where, kernels=[instruction])


@everywhere
def test_a_quantize_stays_outside_and_constant_zero_points_vanish(where):
    def body(_, x, codes, scales, zeros):
        half, zero = relax.const(0.5, "float32"), relax.const(0, "int8")
        return op.linear(op.dequantize(op.quantize(x, half, zero), half, zero), op.dequantize(codes, scales, zeros, 0))

    x, arrays = X.astype(np.float32), [CODES, SCALES, np.zeros(N, np.int8)]
    check(module_of(body, [x], arrays, "constants"), [x], arrays, x @ WEIGHT.T, where, kernels=[None, "s8"])


@everywhere
def test_an_activation_that_would_be_decoded_for_each_tile_is_decoded_once(where):
    inputs, arrays = [X.astype(np.int8), SCALES[:5]], [CODES, SCALES]
    source = module_of(lambda b, a, scales, *weight: linear(b, symmetric(a, scales), *weight), inputs, arrays)
    check(source, inputs, arrays, (X * SCALES[:5, None]) @ WEIGHT.T, where, kernels=[None, "f16"])


@everywhere
def test_block_scaled_fp8(where):
    inputs = [elements((5, 256), E4M3, 0), powers_of_two((5, 2), "float32", 1)]
    arrays = [elements((256, 256), E4M3, 2), powers_of_two((2, 2), "float32", 3)]
    tokens = tirx.Var("tokens", "int64")

    def body(_, a, a_scales, b, b_scales):
        groups = op.reshape(a.astype("float32"), (tokens, 2, 128)) * op.expand_dims(a_scales, 2)
        weight = b.astype("float32") * op.repeat(op.repeat(b_scales, 128, 0), 128, 1)
        return op.linear(op.reshape(groups, (tokens, 256)), weight)

    a, b = wide(inputs[0]) * inputs[1].repeat(128, 1), wide(arrays[0]) * arrays[1].repeat(128, 0).repeat(128, 1)
    source = module_of(body, [symbolic((tokens, 256), E4M3), symbolic((tokens, 2), "float32", "scales")], arrays)
    mod = check(source, inputs, arrays, a @ b.T, where, kernels=["e4m3"])
    assert "ptx.cp_async(" not in mod[calls(mod)[0].args[0]].script()  # The reshapes do not keep TMA from the tokens.


@pytest.mark.parametrize("weights", ["parameters", "constants"])
def test_blackwell_repacks_the_scales_and_keeps_the_elements(weights):
    inputs, arrays = ([elements((n, K), E4M3, n), integers((n, K // 32), "uint8", n, 125, 128)] for n in (5, 128))

    def microscaled(values, scales):
        def element(i, k):
            bits = scales[i, k // 32].astype("uint32") << tirx.const(23, "uint32")
            return values[i, k].astype("float32") * tirx.reinterpret("float32", bits)

        return te.compute(values.shape, element)

    def body(builder, *parts):
        return op.linear(builder.emit_te(microscaled, *parts[:2]), builder.emit_te(microscaled, *parts[2:]))

    a, b = (wide(values) * 2 ** (wide(scales) - 127).repeat(32, 1) for values, scales in (inputs, arrays))
    source = module_of(body, inputs, arrays, weights)
    mod = check(source, inputs, arrays, a @ b.T, "emulator", kernels=["kind::mxf8f6f4"], target="b200")
    assert [str(argument.ty.dtype) for argument in calls(mod)[0].args[1].fields[2:]] == [E4M3, "uint32"]


@everywhere
def test_a_lookup_table(where):
    def body(_, x, codes, table):
        return op.linear(x, op.take(table, op.bitwise_and(codes, relax.const(15, "int8")).astype("int32"), 0, "clip"))

    arrays = [CODES, integers((16,), "float16", 3, -7, 8)]
    expected = wide(X) @ wide(arrays[1])[CODES & 15].T
    assert is_repacked(check(module_of(body, [X], arrays, "constants"), [X], arrays, expected, where, kernels=["f16"]))


@everywhere
def test_a_scale_that_moves_to_the_epilogue_stays_beside_the_repacked_codes(where):
    def body(_, x, codes, scales):
        return op.linear(x.astype("float32"), symmetric(codes, scales, "float32"))

    arrays = [CODES, SCALES]
    mod = check(module_of(body, [X], arrays), [X], arrays, X @ WEIGHT.T, where, kernels=["f16"])
    assert [str(weight.ty.dtype) for weight in mod["main"].params[1:]] == ["uint32", "float32"]


def by_group_index(_, x, codes, scales, groups):
    return op.linear(x, codes.astype("float16") * op.take(scales, groups, 1, "fast"))


@everywhere
def test_a_group_index_gets_its_workspace_from_relax(where):
    groups = np.random.default_rng(0).permutation(K).astype(np.int32) // 32
    arrays = [CODES, powers_of_two((N, K // 32), "float16", 1), groups]
    source = module_of(by_group_index, [symbolic((tirx.Var("tokens", "int64"), K), "float16")], arrays)
    mod = check(source, [X], arrays, X @ (wide(CODES) * arrays[1][:, groups]).T, where, kernels=["f16"])
    # The output, and one workspace for all the counts of tokens that the blocks do not sort themselves.
    assert [str(ty.dtype) for ty in calls(mod)[0].ty.fields] == ["float16", "uint32"]


def test_each_layout_of_sorted_tokens_has_a_workspace():
    """This layer has 16 tokens side by side, and more as rows."""
    shape, groups = (2048, 8192), np.random.default_rng(0).permutation(8192).astype(np.int32) // 128
    arrays = [integers(shape, "int8", 1, -8, 8), powers_of_two((2048, 64), "float16", 1), groups]
    source = module_of(by_group_index, [symbolic((tirx.Var("tokens", "int64"), 8192), "float16")], arrays)
    mod = graphs.scheduled(source)
    assert [str(ty.dtype) for ty in calls(mod)[0].ty.fields] == ["float16", "uint32", "uint32"]


@everywhere
def test_a_batch_of_weights(where):
    x, arrays = np.stack([X, -X[::-1]]), [CODES.reshape(2, -1, K), SCALES.reshape(2, -1, 1).astype(np.float16)]
    source = module_of(
        lambda _, x, w, s: op.matmul(x, op.permute_dims(w.astype("float16") * s, [0, 2, 1])), [x], arrays
    )
    assert is_repacked(check(source, [x], arrays, x @ WEIGHT.reshape(2, -1, K).mT, where, kernels=["f16"]))


@everywhere
def test_experts(where):
    grouped = expert_forms.in_tir("bounds", operands.plain("float16"), 5, (2, N // 2, K), "float32")
    inputs = [X, np.array([0, 2, 5], np.int32)]
    arrays = [CODES.reshape(2, -1, K), SCALES.reshape(2, -1, 1).astype(np.float16)]

    def body(builder, x, indptr, codes, scales):
        callee = builder.add_func(grouped.without_attr("global_symbol"), "grouped")
        weight = builder.emit(codes.astype("float16") * scales)
        return relax.call_tir(callee, [x, indptr, weight], relax.TensorType((5, N // 2), "float32"))

    expected = np.concatenate([X[:2] @ WEIGHT[: N // 2].T, X[2:] @ WEIGHT[N // 2 :].T])
    assert is_repacked(check(module_of(body, inputs, arrays), inputs, arrays, expected, where, kernels=["f16"]))


@everywhere
@pytest.mark.parametrize(("image_layout", "kernel_layout"), [("NCHW", "OIHW"), ("NHWC", "OHWI")])
def test_a_convolution(image_layout, kernel_layout, where):
    image, codes = integers((1, 16, 4, 4), "float16", 0), integers((N, 16, 3, 3), "int8", 1)
    windows = sliding_window_view(np.pad(wide(image), [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    order = ["NCHW".index(axis) for axis in image_layout]
    expected = np.einsum("nchwrs,ocrs,o->nohw", windows, wide(codes), wide(SCALES)).transpose(order)
    inputs, arrays = [image.transpose(order).copy()], [codes.transpose(order).copy(), SCALES]

    def body(_, x, *weight):
        return op.nn.conv2d(x, symmetric(*weight), padding=1, data_layout=image_layout, kernel_layout=kernel_layout)

    assert is_repacked(check(module_of(body, inputs, arrays), inputs, arrays, expected, where, kernels=["f16"]))


@everywhere
@pytest.mark.parametrize("tf32", [False, True])
def test_float32_reaches_the_tensor_cores_only_if_tf32_is_allowed(tf32, where):
    """The weight is on the left, and is never written out either way."""
    x, arrays = X.astype(np.float32), [CODES, SCALES]
    source = module_of(lambda _, x, *weight: op.linear(symmetric(*weight, "float32"), x), [x], arrays)
    check(source, [x], arrays, WEIGHT @ x.T, where, kernels=["tf32" if tf32 else None], tf32=tf32)


def test_tf32_is_a_flag():
    with pytest.raises(carver.InvalidArgument, match="tf32 must be True or False, got 'no'"):
        carver.relax.compile(module_of(linear, [X], [CODES, SCALES]), "h100", tf32="no")


@everywhere
@pytest.mark.parametrize("form", ["any k", "any number of groups"])
def test_a_symbolic_k(form, where):
    size = tirx.Var("size", "int64")
    k = size if form == "any k" else 32 * size
    scales = SCALES[:, None, None].repeat(1 if form == "any k" else K // 32, 1).astype(np.float16)
    groups = (N, 1, k) if form == "any k" else (N, size, 32)

    def body(_, x, codes, scales):
        return op.linear(x, op.reshape(op.reshape(codes.astype("float16"), groups) * scales, (N, k)))

    inputs = [symbolic((5, k), "float16"), symbolic((N, k), "int8", "w"), symbolic((*groups[:2], 1), "float16", "s")]
    check(module_of(body, inputs, [], "inputs"), [X, CODES, scales], [], X @ WEIGHT.T, where, kernels=["f16"])


@everywhere
@pytest.mark.parametrize("weights", ["parameters", "constants"])
def test_two_matmuls_share_the_repack_of_a_dequantize_that_is_a_call_tir(weights, where):
    awq, inputs = forms.awq(N, K), [X, integers((80, K), "float16", 4)]
    dequantize = te.create_prim_func([*awq.placeholders, awq.tensor]).without_attr("global_symbol")

    def body(builder, x, y, *parts):
        callee = builder.add_func(dequantize, "unpack")
        weight = builder.emit(relax.call_tir(callee, parts, relax.TensorType((N, K), "float16")))
        return relax.Tuple([op.linear(x, weight), op.linear(y, weight)])

    source, expected = module_of(body, inputs, awq.arrays, weights), [x @ awq.values.T for x in inputs]
    mod = check(source, inputs, awq.arrays, expected, where, kernels=["f16", "f16"])
    assert is_repacked(mod)
    if weights == "parameters":
        assert len(calls(mod, "main_transform_params")) == 1
    else:
        first, second = (call.args[1].fields[1:] for call in calls(mod))
        assert all(a.same_as(b) for a, b in zip(first, second, strict=True))


@everywhere
@pytest.mark.parametrize(("dtype", "weights"), [("int8", "parameters"), (E4M3, "constants")])
def test_the_other_readers_of_a_weight_decode_it_themselves(dtype, weights, where):
    def body(builder, x, row, *parts):
        weight = builder.emit(symmetric(*parts))
        return relax.Tuple([op.linear(x, weight), op.maximum(op.abs(weight), row), op.minimum(weight, row)])

    inputs, arrays = [X, X[0]], [elements((N, K), dtype, 1), SCALES]
    weight = wide(arrays[0]) * SCALES[:, None]
    expected = [X @ weight.T, np.maximum(np.abs(weight), X[0]), np.minimum(weight, X[0])]
    mod = check(module_of(body, inputs, arrays, weights), inputs, arrays, expected, where, kernels=["f16", None, None])
    arguments = (argument.ty for call in calls(mod) for argument in call.args[1].fields)
    assert not [ty for ty in arguments if str(ty.dtype) == "float16" and list(map(int, ty.shape)) == [N, K]]


def test_the_row_sums_of_a_weight_are_scheduled():
    """dlight takes them for a product with a vector, and fails."""

    def body(builder, x, *parts):
        weight = builder.emit(symmetric(*parts))
        return op.linear(x, weight) + op.sum(weight, axis=1)

    mod = graphs.scheduled(module_of(body, [X], [CODES, SCALES]))
    assert [list(map(int, call.ty.shape)) for call in calls(mod)] == [[N], [5, N]]
    assert graphs.global_allocations(mod) == []


def test_constant_8_bit_floats_keep_their_values_on_a_gpu_without_them():
    """TVM's software cast, which both folding and such a GPU would use, misreads zero and the subnormals."""
    codes = np.arange(127, dtype=np.uint8).view(forms.numpy_type(E4M3))
    x = np.zeros(127, np.float32)
    source = module_of(lambda _, x, codes: x + codes.astype("float32"), [x], [codes], "constants")
    mod = check(source, [x], [codes], wide(codes), "emulator", kernels=[None], target="a100")
    casts = _tir.find(mod[calls(mod)[0].args[0]].body, tirx.Cast)
    assert E4M3 not in [_tir.dtype_of(cast.value) for cast in casts]


def test_names_that_are_no_identifiers_compile():
    def body(builder, x):
        return builder.emit_te(lambda a: te.compute(a.shape, lambda i, j: a[i, j] * 2), x, primfunc_name_hint="2 x")

    x = symbolic((tirx.Var("batch size", "int64"), K), "float16", "input.0")
    executable = carver.relax.compile(module_of(body, [x], [], "inputs"), "h100")  # This runs NVRTC.
    (source,) = (module.inspect_source("cuda") for module in cuda_modules(executable.mod))
    assert "_2_x_kernel(" in source and "batch_size" in source


def cuda_modules(root: tvm.runtime.Module):
    return [root] if root.kind == "cuda" else [found for module in root.imports for found in cuda_modules(module)]
