"""Relax graphs. With no GPU, the scheduled graph runs in the VM on the CPU and each of its kernels is emulated."""

import ctypes
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import forms
import graphs
import numpy as np
import pytest
import tvm
from graphs import add_function, calls, global_allocations, machine_for, scheduled, tensors, variables_for
from tvm import relax, te, tirx

import carver
from carver import _nvrtc

TUTORIAL = runpy.run_path(str(Path(__file__).parents[1] / "tutorials" / "02_llama_mlp.py"))
K, N = 128, 64
WEIGHTS = forms.quantized(N, K, group=32, offset=7)
X = forms.integers((1, 5, K), "float16", 0)
PRODUCT = X.astype(float) @ WEIGHTS.values.T


def graph(body, arrays=WEIGHTS.arrays, weights="parameters", tokens=5):
    x = relax.Var("x", relax.TensorType((1, tokens, K), "float16"))
    return graphs.module_of(body, [x], arrays, weights)


def dequantized(builder, words, scales):
    return builder.emit_te(TUTORIAL["dequantize"], words, scales)


def linear(builder, x, words, scales):
    return relax.op.matmul(x, relax.op.permute_dims(dequantized(builder, words, scales)))


def run(mod, arrays=WEIGHTS.arrays, inputs=(X,)):
    return graphs.run(mod, inputs, arrays)


def assert_no_weight_is_written(mod):
    results = [call.ty for name in ("main", "main_transform_params") for call in calls(mod, name)]
    for ty in (field for result in results for field in getattr(result, "fields", [result])):
        sizes = [carver._tir.constant(size) or N for size in ty.shape]
        assert str(ty.dtype) == "uint32" or np.prod(sizes) < N * K // 2
    assert global_allocations(mod) == []


@pytest.mark.parametrize("tokens", [5, tirx.Var("tokens", "int64")], ids=["static", "symbolic"])
@pytest.mark.parametrize(("weights", "repacked"), [("parameters", True), ("constants", True), ("inputs", False)])
def test_a_call_is_one_kernel_wherever_the_weights_come_from(weights, repacked, tokens):
    mod = scheduled(graph(linear, weights=weights, tokens=tokens))
    (call,) = calls(mod)
    assert (str(call.args[1].fields[2].ty.dtype) == "uint32") == repacked  # the scales
    assert ("main_transform_params" in mod) == (weights == "parameters")
    np.testing.assert_array_equal(run(mod), PRODUCT.astype(np.float16))


def test_a_weight_with_two_consumers_is_repacked_once():
    def twice(builder, x, words, scales):
        weight = builder.emit(relax.op.permute_dims(dequantized(builder, words, scales)))
        return relax.op.matmul(x, weight) - relax.op.matmul(relax.op.abs(x), weight)

    mod = scheduled(graph(twice))
    assert len(calls(mod, "main_transform_params")) == 1
    np.testing.assert_array_equal(run(mod), (PRODUCT - np.abs(X).astype(float) @ WEIGHTS.values.T).astype(np.float16))


def test_a_dequantize_made_of_relax_operators_and_reshapes():
    def body(builder, x, words, scales, shifts):
        op = relax.op
        codes = op.bitwise_and(op.right_shift(op.expand_dims(words, 2), shifts), relax.const(15, "uint32"))
        grouped = op.reshape(codes.astype("float16") - relax.const(7, "float16"), (N, K // 32, 32))
        return op.matmul(x, op.permute_dims(op.reshape(grouped * op.expand_dims(scales, 2), (N, K))))

    arrays = [*WEIGHTS.arrays, np.arange(0, 32, 4, dtype=np.uint32)]
    mod = scheduled(graph(body, arrays, "inputs"))
    assert len(calls(mod)) == 1
    np.testing.assert_array_equal(run(mod, arrays), PRODUCT.astype(np.float16))


@pytest.mark.parametrize("shifts", ["constant", "arange", "shuffled"])
def test_constant_shifts_get_the_fast_decoder(shifts):
    order = np.array([0, 4, 1, 5, 2, 6, 3, 7]) if shifts == "shuffled" else np.arange(8)

    def body(builder, x, words, scales):
        op = relax.op
        by = relax.const((4 * order).astype(np.uint32))
        if shifts == "arange":
            by = builder.emit_te(lambda: te.compute((8,), lambda i: (i * 4).astype("uint32")))
        codes = op.bitwise_and(op.right_shift(op.expand_dims(words, 2), by), relax.const(15, "uint32"))
        grouped = op.reshape(codes.astype("float16") - relax.const([7], "float16"), (N, K // 32, 32))
        return op.linear(x, op.reshape(grouped * op.expand_dims(scales, 2), (N, K)))

    mod = scheduled(graph(body))
    assert len(calls(mod)) == len(calls(mod, "main_transform_params")) == 1  # Only decoded codes are repacked.
    values = WEIGHTS.values.reshape(N, -1, 8)[..., order].reshape(N, K)
    np.testing.assert_array_equal(run(mod), (X.astype(float) @ values.T).astype(np.float16))


def test_a_dense_weight_is_not_called_dequantized():
    mod = scheduled(graph(lambda _, x, weight: relax.op.linear(x, weight), [WEIGHTS.values.astype(np.float16)]))
    assert [call.args[0].name_hint for call in calls(mod)] == ["carver_fused_matmul"]


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
def test_functions_with_the_same_weights_share_one_layout(packed):
    words, scales = WEIGHTS.arrays
    bias = forms.integers((N,), "float16", 2)
    arrays = [words, scales, bias, words[::-1].copy(), scales[::-1].copy()]
    first, second = PRODUCT.astype(np.float16), PRODUCT[..., ::-1].astype(np.float16)
    bodies = {
        "forward": (lambda b, x, *w: b.emit(linear(b, x, *w[:2])) - linear(b, x, *w[3:]), first - second),
        "backward": (lambda b, x, *w: b.emit(linear(b, x, *w[3:])) - linear(b, x, *w[:2]), second - first),
        "partial": (lambda b, x, *w: linear(b, x, *w[3:]) + w[2], second + bias),
    }
    builder = relax.BlockBuilder()
    for (name, (body, _)), tokens in zip(bodies.items(), [tirx.Var("tokens", "int64"), 5, 5], strict=True):
        x = relax.Var("x", relax.TensorType((1, tokens, K), "float16"))
        add_function(builder, name, body, [x], variables_for(arrays), packed)
    machine = machine_for(scheduled(builder.get()))
    weights = machine["backward_transform_params"](tensors(arrays))
    assert [str(weight.dtype) for weight in weights] == ["uint32", "uint32", "float16", "uint32", "uint32"]
    for name, (_, expected) in bodies.items():
        result = machine[name](*tensors([X]), *([weights] if packed else weights))
        np.testing.assert_array_equal(result.numpy(), expected)


def test_an_embedding_tied_to_the_head_is_never_dequantized_whole():
    def body(builder, ids, words, scales):
        table = dequantized(builder, words, scales)
        return relax.op.linear(relax.op.take(table, ids, axis=0), table, out_dtype="float32")

    ids = np.array([3, 63, 0], np.int32)
    mod = scheduled(
        add_function(relax.BlockBuilder(), "main", body, variables_for([ids]), variables_for(WEIGHTS.arrays))
    )
    assert_no_weight_is_written(mod)
    np.testing.assert_array_equal(run(mod, inputs=[ids]), WEIGHTS.values[ids] @ WEIGHTS.values.T)


def test_a_split_weight_is_never_dequantized_whole():
    def body(builder, x, words, scales):
        halves = builder.emit(relax.op.split(dequantized(builder, words, scales), 2))
        return relax.op.linear(x, halves[0]) - relax.op.linear(x, halves[1])

    mod = scheduled(graph(body))
    assert_no_weight_is_written(mod)
    np.testing.assert_array_equal(run(mod), np.subtract(*np.split(PRODUCT.astype(np.float16), 2, 2)))


@pytest.mark.parametrize("tokens", [1, 5, tirx.Var("tokens", "int64")], ids=["one", "static", "symbolic"])
def test_a_weight_of_a_symbolic_size_is_read_in_place(tokens):
    def wide(builder, x, words, scales):
        return relax.op.linear(x, dequantized(builder, words, scales), out_dtype="float32")

    rows = tirx.Var("rows", "int64")
    x = relax.Var("x", relax.TensorType((1, tokens, K), "float16"))
    weights = [relax.Var("w", relax.TensorType((rows, a.shape[1]), a.dtype.name)) for a in WEIGHTS.arrays]
    mod = scheduled(add_function(relax.BlockBuilder(), "main", wide, [x], weights))
    assert graphs.instruction_types(mod) == ["f16"]
    assert global_allocations(mod) == []
    count = carver._tir.constant(tokens)
    np.testing.assert_array_equal(run(mod, inputs=[X[:, :count]]), PRODUCT[:, :count])


def test_a_weight_on_the_left_is_repacked():
    def body(builder, x, words, scales):
        return relax.op.matmul(dequantized(builder, words, scales), relax.op.permute_dims(x, [0, 2, 1]))

    mod = scheduled(graph(body))
    assert graphs.instruction_types(mod) == ["f16"]
    assert len(calls(mod, "main_transform_params")) == 1
    np.testing.assert_array_equal(run(mod), PRODUCT.swapaxes(1, 2).astype(np.float16))


def test_a_repack_in_a_branch_is_lifted():
    def body(builder, condition, x, words, scales):
        def branch(value):
            return relax.op.linear(value, builder.call_te(TUTORIAL["dequantize"], words, scales))

        return relax.If(condition, branch(x), branch(-x))

    inputs = variables_for([np.array(True), X])
    mod = scheduled(add_function(relax.BlockBuilder(), "main", body, inputs, variables_for(WEIGHTS.arrays)))
    assert "carver_repack" not in mod["main"].script()
    assert len(calls(mod, "main_transform_params")) == 1
    for condition, expected in [(True, PRODUCT), (False, -PRODUCT)]:
        np.testing.assert_array_equal(run(mod, inputs=[np.array(condition), X]), expected.astype(np.float16))


def test_a_function_that_the_module_calls_keeps_its_signature():
    builder = relax.BlockBuilder()
    inner = add_function(builder, "inner", linear, variables_for([X]), variables_for(WEIGHTS.arrays)).get_global_var(
        "inner"
    )
    mod = add_function(
        builder, "main", lambda _, *values: relax.Call(inner, values), variables_for([X]), variables_for(WEIGHTS.arrays)
    )
    mod = scheduled(mod)
    assert len(calls(mod, "inner")) == 1
    np.testing.assert_array_equal(run(mod), PRODUCT.astype(np.float16))


@pytest.mark.parametrize("tokens", [5, tirx.Var("tokens", "int64")], ids=["static", "symbolic"])
@pytest.mark.parametrize("consumer", ["broadcast", "first columns", "last columns"])
def test_a_consumer_is_split_off_unless_it_is_an_epilogue(consumer, tokens):
    other, start = forms.integers((3, 1, N), "float16", 3), 32 * (consumer == "last columns")

    def body(builder, x, words, scales, other):
        result = relax.op.abs(linear(builder, x, words, scales))
        return result + other if consumer == "broadcast" else relax.op.strided_slice(result, [2], [start], [start + 32])

    arrays = [*WEIGHTS.arrays, other]
    mod = scheduled(graph(body, arrays, tokens=tokens))
    ours = [call.args[0].name_hint.startswith("carver") for call in calls(mod)]
    assert ours == ([True] if consumer == "first columns" else [True, False])
    result = np.abs(PRODUCT.astype(np.float16))
    expected = result + other if consumer == "broadcast" else result[..., start : start + 32]
    np.testing.assert_array_equal(run(mod, arrays), expected)


def test_other_functions_are_left_to_dlight():
    def body(builder, x, words, scales, dense):
        halves = builder.emit(relax.op.split(linear(builder, x, words, scales), 2, axis=2))
        first, second = halves[0], halves[1]
        return relax.op.matmul(relax.op.maximum(first, second).astype("float32"), dense)

    arrays = [*WEIGHTS.arrays, forms.integers((N // 2, 8), "float32", 1)]
    mod = scheduled(graph(body, arrays))
    assert [call.args[0].name_hint.startswith("carver") for call in calls(mod)] == [True, False, False]
    expected = np.maximum(*np.split(PRODUCT.astype(np.float16).astype(float), 2, 2)) @ arrays[2]
    np.testing.assert_array_equal(run(mod, arrays), expected)


def test_the_llama_block_never_writes_a_dequantized_weight():
    mod = scheduled(TUTORIAL["mlp"]())
    assert [int(call.ty.shape[2]) for call in calls(mod)] == [14336, 14336, 4096]  # activations, and nothing else
    repacked = mod["main"].params[1:]
    assert {str(parameter.ty.dtype) for parameter in repacked} == {"uint32"}
    assert sum(4 * np.prod([int(size) for size in p.ty.shape]) for p in repacked) == 3 * 4096 * 14336 * 4.5 / 8
    assert global_allocations(mod) == []


LOAD_WITHOUT_CARVER = """
import sys
sys.modules["carver"] = None
import numpy as np, tvm
from tvm import relax
device = tvm.cuda(0)
machine = relax.VirtualMachine(tvm.runtime.load_module("model.so"), device)
x, *weights = (tvm.runtime.tensor(array, device) for array in np.load("inputs.npz").values())
np.save("result.npy", machine["main"](x, *machine["main_transform_params"](weights)).numpy())
"""


def export(folder, target):
    mod = graph(linear, tokens=tirx.Var("tokens", "int64"))
    before = mod.script()
    carver.relax.compile(mod, target).export_library(str(folder / "model.so"))
    assert mod.script() == before


def stored_cuda_module(path):
    """Return the format, the kernels' names and the code, read field by field as TVM's loader reads them."""
    address = ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "__tvm_ffi__library_bin"))

    def number():
        nonlocal address
        address += 8
        return struct.unpack("<Q", ctypes.string_at(address - 8, 8))[0]

    def array(item_bytes=1):
        nonlocal address
        size = number() * item_bytes
        address += size
        return ctypes.string_at(address - size, size)

    end = number() + address
    array(8), array(8)  # the import tree
    while (kind := array()) != b"cuda":
        if kind != b"_lib":
            array()
    assert number() + address == end
    format, names = array(), []
    for _ in range(number()):
        names.append(array())
        array(), array(4)  # its name again, and its parameters' types
        for _ in range(number()):
            array()  # a launch parameter
        array(4)
    code = array()
    assert address == end
    return format, names, code


def test_the_export_needs_no_gpu(tmp_path):
    export(tmp_path, "h100")
    format, names, code = stored_cuda_module(tmp_path / "model.so")
    assert (format, code[:4]) == (b"cubin", b"\x7fELF")
    assert any(b"repack" in name for name in names) and all(b".text." + name in code for name in names)
    assert b"__global__" not in (tmp_path / "model.so").read_bytes()


def test_an_error_in_the_device_code_surfaces_while_building(monkeypatch):
    compile_source = _nvrtc.compile_source
    monkeypatch.setattr(_nvrtc, "compile_source", lambda source, arch: compile_source(f"#error spoilt\n{source}", arch))
    with pytest.raises(RuntimeError, match="spoilt"):
        carver.relax.compile(graph(linear), "h100")


@pytest.mark.gpu
def test_the_library_loads_without_carver(tmp_path):
    export(tmp_path, "auto")
    np.savez(tmp_path / "inputs.npz", X, *WEIGHTS.arrays)
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_CARVER], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), PRODUCT.astype(np.float16))


@pytest.mark.gpu
@pytest.mark.parametrize("repack", [True, False])
def test_the_llama_block_matches_pytorch(repack):
    import torch

    mod, device = TUTORIAL["mlp"](), tvm.cuda(0)
    if not repack:
        mod["main"] = mod["main"].without_attr("num_input")
    machine = relax.VirtualMachine(carver.relax.compile(mod, "auto"), device)
    arrays = list(TUTORIAL["random_weights"](np.random.default_rng(0)))
    weights = [tvm.runtime.tensor(array, device) for array in arrays]
    weights = machine["main_transform_params"](weights) if repack else weights

    def dequantize(words, scales):
        codes = torch.from_numpy(words.view(np.int32)).cuda()[..., None] >> torch.arange(0, 32, 4).cuda() & 15
        return (codes.flatten(1).half() - 7) * torch.from_numpy(scales).cuda().repeat_interleave(32, 1)

    gate, up, down = map(dequantize, arrays[0::2], arrays[1::2])
    for tokens in (1, 10, 128, 2048):
        x = torch.randn(1, tokens, 4096, device="cuda", dtype=torch.half)
        expected = x + (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
        result = torch.from_numpy(machine["main"](tvm.runtime.tensor(x.cpu().numpy(), device), *weights).numpy()).cuda()
        torch.testing.assert_close(result, expected, rtol=4e-3, atol=4e-3)


def test_only_a_relax_module_is_taken():
    with pytest.raises(carver.InvalidArgument, match=r"use carver\.compile"):
        carver.relax.compile(forms.matmul(1, WEIGHTS).func, "h100")
